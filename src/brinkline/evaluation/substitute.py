"""Attacks that transfer: from models that the user names, or from one trained on the answers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.attacks.queries import transfer as transferring
from brinkline.attacks.queries.directions import image_axes
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Meter, Model
from brinkline.core.threat import Threat
from brinkline.defences.fitting import adam, fit
from brinkline.evaluation.setting import Setting
from brinkline.evaluation.signs import spread
from brinkline.evaluation.surrogate import declared_twin, read_surrogate
from brinkline.inputs.borrowing import in_eval_mode, on_device
from brinkline.inputs.data import as_tensor, read_data
from brinkline.training.architectures import ARCHITECTURES
from brinkline.training.folder import load_model

Search = Callable[[Oracle], None]

_STEPS_A_ROUND, _BATCH_ROWS = 100, 64
_CRAFTED_TOGETHER = 128


def transfer(setting: Setting, *, sources: Any = None, tries: int = 1, steps: int = 20) -> Search:
    """`sources` is a model or a list of models, in any form. Their gradients are averaged."""
    if sources is None and setting.given is None:
        raise InputError("transfer needs models to make its examples on: give sources= (--sources)")
    named = sources.split(",") if isinstance(sources, str) else sources
    named = named if isinstance(named, list | tuple) else [named] * (named is not None)
    trust_code = setting.options.get("trust_code", False)
    networks = [on_device(load_model(one, trust_code=trust_code), setting.device) for one in named]

    def search(oracle: Oracle) -> None:
        with ExitStack() as borrowed:
            for network in networks:
                borrowed.enter_context(in_eval_mode(network))
            models = [_read_source(setting, network, oracle.problem.x[:4]) for network in networks]
            models += [] if setting.given is None else [setting.given.model]
            if not models or not all(model.differentiable for model in models):
                raise InputError("every source of a transfer must give gradients")
            _transfer(oracle, models, tries, steps)

    return search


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
    is_image = x.ndim == 4 and image_axes(x.shape[1:]) == (-2, -1)
    build = ARCHITECTURES[architecture or ("small" if is_image else "mlp")]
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
    return partial(_transfer, sources=[source], tries=tries, steps=steps)


def _transfer(oracle: Oracle, sources: list[Model], tries: int, steps: int) -> None:
    with oracle.stage("transfer"):
        transferring.transfer(oracle, sources, tries, steps)


def _read_source(setting: Setting, network: Any, rows: Tensor) -> Model:
    classifier = setting.classifier.with_network(network)
    classifier = declared_twin(classifier, setting.device) or classifier
    meter, reject = setting.single_draw.meter, setting.options.get("reject")
    return read_surrogate(classifier, setting.logits, meter, rows, reject, None, "labels").model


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
    fit(
        net.requires_grad_(),
        [x, answers],
        lambda batch, _: F.cross_entropy(net(batch[0]), batch[1]),
        epochs=max(times * _STEPS_A_ROUND * _BATCH_ROWS // max(len(x), _BATCH_ROWS), 1),
        batch_size=_BATCH_ROWS,
        optimiser=adam(3e-3),
        seed=seed,
    )
    net.requires_grad_(False)
