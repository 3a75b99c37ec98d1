"""Make examples on models that give gradients, and spend queries only on trying them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.queries.directions import unit
from brinkline.attacks.queries.images import image_axes
from brinkline.attacks.queries.lines import cut_to, farthest
from brinkline.attacks.queries.oracle import Oracle
from brinkline.attacks.queries.starts import offer
from brinkline.core import randomness
from brinkline.core.goal import ANY_CLASS
from brinkline.core.model import Model
from brinkline.core.rows import indices
from brinkline.search.batches import leading_classes

_MOMENTUM = 0.9
_SHIFT = 16  # an image is moved by up to this part of its side


def transfer(oracle: Oracle, sources: Sequence[Model], tries: int, steps: int = 20) -> None:
    """Within the radius. After the first try, each heads for one class from a random start."""
    for turn in range(tries):
        rows = indices(~oracle.judge.success & (oracle.left >= oracle.judge.price))
        if len(rows):
            radius = oracle.origin.new_full((len(rows),), oracle.radius)
            changes = craft(oracle, sources, rows, radius, turn, steps)
            oracle.judge.submit(rows, oracle.points(rows, changes[:, None]))


def approach(oracle: Oracle, sources: Sequence[Model], tries: int, steps: int = 20) -> None:
    """At any distance: try to beat each row's smallest change so far."""
    for turn in range(tries):
        if len(rows := oracle.started()):
            changes = craft(oracle, sources, rows, 0.7 * oracle.size[rows], turn, steps)
            offer(oracle, rows, changes[:, None], stretch=True)


def craft(
    oracle: Oracle, sources: Sequence[Model], rows: Tensor, size: Tensor, turn: int, steps: int
) -> Tensor:
    """Changes of that size, by descent with momentum on slightly shifted images.

    Both keep an example from resting on a quirk of the source (Dong et al. 2018, 2019).
    """
    batch = min(source.meter.batch_size for source in sources)
    descend = partial(_descend, oracle, sources, turn=turn, steps=steps)
    return torch.cat(list(map(descend, rows.split(batch), size.split(batch))))


def _descend(
    oracle: Oracle, sources: Sequence[Model], rows: Tensor, size: Tensor, turn: int, steps: int
) -> Tensor:
    goal, aim = oracle.problem.goal.take(rows), torch.full_like(rows, ANY_CLASS)
    change, pull = torch.zeros_like(oracle.origin[rows]), torch.zeros_like(oracle.origin[rows])
    if turn:
        logits = sources[0].scores(oracle.problem.x[rows])
        likely = leading_classes(goal, logits, turn)
        aim = likely[:, (turn - 1) % likely.shape[1]]
        noise = randomness.signs(oracle.keys(rows), change.shape[1:]).to(change)
        change = farthest(oracle, rows, noise, size / 2)

    def loss(logits: Tensor) -> Tensor:
        return goal.margin(logits, aim) if turn else goal.log_odds(logits)

    axes = image_axes(oracle.shape) if steps > 1 and turn % 2 == 0 else None
    for step in range(steps):
        points = oracle.points(rows, change[:, None])
        draws = randomness.uniform(oracle.key(), [2])[0] - 0.5
        shifts = [
            round(2 * float(draw) * oracle.shape[axis] / _SHIFT)
            for draw, axis in zip(draws, axes or (), strict=False)
        ]
        pull *= _MOMENTUM
        for source in sources:
            gradient = source.gradient(points.roll(shifts, axes) if axes else points, loss)[2]
            gradient = gradient.roll([-shift for shift in shifts], axes) if axes else gradient
            pull -= unit(gradient.flatten(1) * oracle.unit)
        corner = farthest(oracle, rows, pull, size)
        if oracle.norm.sparse:
            change = corner
        else:
            change = cut_to(oracle, rows, change + corner * max(4 / steps, 1 / (step + 2)), size)
    return change
