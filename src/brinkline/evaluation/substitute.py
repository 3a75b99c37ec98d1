"""The substitute attack: train a net on the model's answers, and transfer from that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.attacks.queries.directions import image_axes
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Meter, Model
from brinkline.core.threat import Threat
from brinkline.defences.fitting import Step, fit
from brinkline.evaluation.setting import Setting
from brinkline.evaluation.signs import spread
from brinkline.evaluation.transfer import Search, transfer_from
from brinkline.inputs.data import as_tensor, read_data
from brinkline.training.architectures import ARCHITECTURES, Standardise

_STEPS_A_ROUND, _BATCH_ROWS = 100, 64
_CRAFTED_TOGETHER = 128
_SMALLEST_SIDE = 10  # that gets one more convolution


def substitute(
    setting: Setting,
    *,
    seeds: Any = 150,
    training_queries: int = 6400,
    rounds: int = 7,
    step: float = 1.0,
    period: int = 1,
    architecture: Literal["small", "medium", "large", "mlp"] | None = None,
    tries: int = 1,
    steps: int = 20,
) -> Search:
    """Papernot et al. 2017. `seeds` is a number of the data's rows, or other rows, unlabelled.

    Each round moves known points `step` radii along the substitute's gradient and asks about
    them. The step changes its sign every `period` rounds.
    """
    model, threat = setting.single_draw, setting.whole.threat.to(setting.device)
    meter, seed = model.meter, setting.options.get("seed", 0)
    assert meter.cap is not None
    # All rows pay for the training, but each keeps its clean pass and a try.
    limit = min(training_queries, meter.cap - 2 * len(setting.whole))
    x = _read_seeds(setting, seeds)[: max(limit - meter.forward, 0)]
    if len(x) == 0:
        raise InputError("the budget leaves no queries to train a substitute on; raise queries=")
    answers = model.scores(x).argmax(1)
    build = ARCHITECTURES[architecture or "mlp"]
    if architecture is None and image_axes(x.shape[1:]) is not None and x.ndim <= 4:
        build = _ConvNet
    net = build(x.cpu(), setting.whole.goal.wanted.shape[1]).to(x)
    source = Model(net, Meter(_CRAFTED_TOGETHER))
    for turn in range(rounds):
        _train(net, x, answers, seed + turn)
        # Once doubling would cost too much, a uniform sample stands in: reservoir sampling.
        count = min(len(x), (limit - meter.forward) // (rounds - turn))
        chosen = randomness.row_keys(seed + turn, len(x)).argsort()[:count].to(x.device)
        if count:
            length = step * (-1) ** (turn // period + 1)
            moved = _augmented(source, threat, x[chosen], answers[chosen], length)
            x, answers = torch.cat([x, moved]), torch.cat([answers, model.scores(moved).argmax(1)])
    _train(net, x, answers, seed + rounds, times=3)
    setting.set_up_queries = meter.forward
    message = f"The substitute was trained on {len(x):,} of the model's answers."
    setting.findings.append(Finding("substitute", message))
    return partial(transfer_from, sources=[source], tries=tries, steps=steps)


def _read_seeds(setting: Setting, seeds: Any) -> Tensor:
    whole = setting.whole
    if isinstance(seeds, int):
        if seeds < 1:
            raise InputError(f"seeds must be a number of rows, or the rows, not {seeds}")
        return setting.part(spread(whole.all_rows(), seeds)).x
    if not isinstance(seeds, str | tuple):
        rows = torch.atleast_1d(as_tensor(seeds, "seeds"))
        seeds = rows, torch.zeros(len(rows))
    x, _ = read_data(seeds, None, whole.x.dtype, [])
    expected = setting.layout.restore(whole.x[:1]).shape[1:]
    if x.shape[1:] != expected:
        raise InputError(f"seeds have rows of shape {tuple(x.shape[1:])}, not {tuple(expected)}")
    return setting.layout.apply(x).to(setting.device)


def _augmented(source: Model, threat: Threat, x: Tensor, answers: Tensor, length: float) -> Tensor:
    def moved(x: Tensor, answers: Tensor) -> Tensor:
        _, _, gradient = source.gradient(x, lambda z: z.gather(1, answers[:, None]).squeeze(1))
        return replace(threat, eps=None).admit(x, x + length * threat.steepest(gradient))

    return torch.cat(list(map(moved, x.split(_CRAFTED_TOGETHER), answers.split(_CRAFTED_TOGETHER))))


def _train(net: nn.Module, x: Tensor, answers: Tensor, seed: int, times: int = 1) -> None:
    axes = image_axes(x.shape[1:])

    def loss(batch: Sequence[Tensor], _: Step) -> Tensor:
        # An image that is moved by a pixel most likely keeps its answer, and costs no query.
        rows = batch[0].roll(torch.randint(-1, 2, [2]).tolist(), axes) if axes else batch[0]
        return F.cross_entropy(net(rows), batch[1])

    epochs = max(times * _STEPS_A_ROUND * _BATCH_ROWS // max(len(x), _BATCH_ROWS), 1)
    fit(net.requires_grad_(), [x, answers], loss, epochs=epochs, batch_size=_BATCH_ROWS, seed=seed)
    net.requires_grad_(False)


class _ConvNet(nn.Module):
    """It pools, as most image classifiers do; examples transfer less well from strides."""

    def __init__(self, x: Tensor, classes: int) -> None:
        super().__init__()
        hidden = self._channels_first(x)
        layers, hidden = nn.Sequential(Standardise.of(hidden)), hidden[:1]
        while len(layers) == 1 or min(hidden.shape[2:]) >= _SMALLEST_SIDE:
            width = min(12 << len(layers) // 3, 48)
            kernel, padding = (5, 1) if len(layers) == 1 else (3, 0)
            convolution = nn.Conv2d(hidden.shape[1], width, kernel, padding=padding)
            layers.extend([convolution, nn.MaxPool2d(2), nn.ReLU()])
            hidden = layers[-3:](hidden)
        dense = nn.Linear(hidden.numel(), 100), nn.ReLU(), nn.Linear(100, classes)
        self.layers = layers.extend([nn.Flatten(), *dense])
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.layers(self._channels_first(x))
        return logits

    @staticmethod
    def _channels_first(x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x[:, None]
        return x.movedim(-1, 1) if image_axes(x.shape[1:]) == (-3, -2) else x
