"""The substitute attack: train a net on the model's answers, and transfer from that."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Meter, Model
from brinkline.core.rows import per_row, spread
from brinkline.core.threat import Threat
from brinkline.evaluation.asking.substitute_nets import Substitutes, warped
from brinkline.evaluation.asking.transfer import Search, transfer_from
from brinkline.evaluation.preparing.setting import Setting
from brinkline.inputs.data import read_data
from brinkline.inputs.tensors import as_tensor

_CRAFTED_TOGETHER = 128
_PUSHES, _PUSHED_SHARE = 2, (0.3, 1.2)  # steps, and the part of the change that is kept


def substitute(
    setting: Setting,
    *,
    seeds: Any = 150,
    training_queries: int = 6400,
    rounds: int = 7,
    step: float = 1.0,
    period: int = 1,
    fresh: float = 0.85,
    architecture: Literal["small", "medium", "large", "mlp"] | None = None,
    tries: int = 1,
    steps: int = 20,
) -> Search:
    """Papernot et al. 2017. `seeds` is a number of the data's rows, or other rows, unlabelled.

    Each round moves known points `step` radii along the substitute's gradient and asks about
    them. The step changes its sign every `period` rounds. A share `fresh` of the new points are
    instead attacks on warped seeds; the paper has none.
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
    net = Substitutes(x.cpu(), setting.whole.goal.wanted.shape[1], architecture).to(x)
    source, first = Model(net, Meter(_CRAFTED_TOGETHER)), x
    for turn in range(rounds):
        net.learn(x, answers, seed + turn)
        count = (limit - meter.forward) // (rounds - turn)
        pushed = round(count * min(fresh, 1))
        # Once doubling would cost too much, a uniform sample stands in: reservoir sampling.
        chosen = torch.randperm(len(x))[: count - pushed]
        length = step * (-1) ** (turn // period + 1)
        new = [
            _augmented(source, threat, length, x[part], answers[part]) for part in _parts(chosen)
        ] + [
            _pushed(source, threat, first[part])
            for part in _parts(torch.randint(len(first), [pushed]))
        ]
        if new:
            moved = torch.cat(new)
            x, answers = torch.cat([x, moved]), torch.cat([answers, model.scores(moved).argmax(1)])
    net.learn(x, answers, seed + rounds, times=6)
    setting.set_up_queries = meter.forward
    message = f"The substitute was trained on {len(x):,} of the model's answers."
    setting.findings.append(Finding("substitute", message))
    return partial(transfer_from, sources=[source], tries=tries, steps=steps)


def _parts(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(_CRAFTED_TOGETHER) if len(rows) else ()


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


def _augmented(source: Model, threat: Threat, length: float, x: Tensor, answers: Tensor) -> Tensor:
    _, _, gradient = source.gradient(x, lambda z: z.gather(1, answers[:, None]).squeeze(1))
    return replace(threat, eps=None).admit(x, x + length * threat.steepest(gradient))


def _pushed(source: Model, threat: Threat, seeds: Tensor) -> Tensor:
    """Warped seeds, attacked towards random classes: points like those that will be transferred."""
    origin = warped(seeds)
    logits, region = source.scores(origin), threat.around(origin)
    own = logits.argmax(1, keepdim=True)
    other = (own + torch.randint_like(own, 1, logits.shape[1])) % logits.shape[1]

    def lead(z: Tensor) -> Tensor:
        return (z.gather(1, other) - z.gather(1, own))[:, 0]

    point = origin
    for _ in range(_PUSHES):
        point = region.project(point + threat.steepest(source.gradient(point, lead)[2]))
    share = per_row(origin.new_empty(len(origin)).uniform_(*_PUSHED_SHARE), origin)
    return replace(threat, eps=None).admit(seeds, origin.lerp(point, share))
