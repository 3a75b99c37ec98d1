"""JSMA (Papernot et al. 2016): raise the most salient pair of values, and repeat.

A pair's saliency is how much it helps the target times how much it hurts the other classes, and
both must be positive. Variant "z" measures these on the logits, and "f" on the probabilities.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.rows import Rows, indices
from brinkline.search.batches import Linearised, for_each_batch, leading_classes

_PAIRS_AT_ONCE = 1 << 20
_FAVOURITES = 24


@dataclass
class _Walk(Rows):
    row: Tensor
    goal: Goal
    point: Tensor
    aim: Goal  # the target; with none given, the likeliest wrong class


def jsma(
    judge: Judge, *, variant: Literal["z", "f"] = "z", theta: float = 1.0, gamma: float = 0.1
) -> None:
    """`theta` is each rise, as a share of the value's range; `gamma` the share that may change."""
    problem, model = judge.problem, judge.problem.surrogate
    upper = problem.threat.upper.expand_as(problem.x[0]).flatten()
    rise = theta * (upper - problem.threat.lower.expand_as(problem.x[0]).flatten())
    if theta < 1e-3 or not rise.isfinite().all():
        raise InputError("jsma needs finite bounds, and a theta of at least 0.001")
    if len(upper) < 2:
        raise InputError("jsma changes values in pairs, and a row has only one; try swap")
    if problem.threat.frozen is not None:
        rise = rise * ~problem.threat.frozen.expand_as(problem.x[0]).flatten()
    most_changed = max(gamma * len(upper), 2)

    def attack(rows: Tensor) -> None:
        goal, point = problem.goal.take(rows), problem.x[rows].contiguous()
        here = Linearised(model, point)
        target = leading_classes(goal, here.logits, 1)[:, 0]
        walk = _Walk(rows, goal, point, Goal.reach(goal.label, target, here.logits.shape[1]))
        while True:
            fooled = walk.goal.is_clearly_met(here.logits)
            # Where the user's model disagrees, the walk goes on.
            fooled[fooled.clone()] = judge.submit(walk.row[fooled], walk.point[fooled])
            values = walk.point.flatten(1)
            pair, found = best_pair(*_effects(here, walk.aim, variant, rise), values < upper)
            values.scatter_(
                1, pair, torch.minimum(values.gather(1, pair) + rise[pair], upper[pair])
            )
            changed = problem.threat.norm.size(walk.point - problem.x[walk.row])
            walk = walk.take(indices(~fooled & found & (changed <= most_changed)))
            if len(walk.row) == 0:
                return
            here = Linearised(model, walk.point)

    for_each_batch(judge, attack)


def _effects(here: Linearised, aim: Goal, variant: str, rise: Tensor) -> tuple[Tensor, Tensor]:
    """Per value: what its rise gains the target, and what it costs the other classes together."""
    if variant == "f":
        # Probabilities sum to 1, so the two are equal. The odds give their direction, and
        # keep it when the softmax saturates.
        helps = here.gradient(lambda logits: -aim.log_odds(logits)).flatten(1) * rise
        return helps, helps
    helps = here.gradient(lambda logits: logits.masked_fill(~aim.wanted, 0).sum(1))
    hurts = here.gradient(lambda logits: -logits.masked_fill(aim.wanted, 0).sum(1))
    return helps.flatten(1) * rise, hurts.flatten(1) * rise


def best_pair(helps: Tensor, hurts: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """Per row, the two free places with the largest saliency, and whether it is above zero.

    There is no table of all pairs. Most rows are settled among a few favourites, and the rest
    among the places that `_unbeaten` leaves.
    """
    same = hurts is helps
    helps, hurts = (_scaled(effect).masked_fill_(~free, -2) for effect in (helps, hurts))
    sums, places = (helps + hurts).topk(2 if same else min(_FAVOURITES, helps.shape[1]))
    pair, saliency = _best_among(helps, hurts, places)
    # A product is at most the square of its factors' mean, which limits any pair left out.
    unsure = indices(((sums[:, 0] + sums[:, -1]).clamp_min(0) / 2).square() > saliency)
    if len(unsure) and not same:
        helps, hurts = helps[unsure], hurts[unsure]
        pair[unsure], saliency[unsure] = _best_among(helps, hurts, _unbeaten(helps, hurts))
    return pair, saliency > 0


def _best_among(helps: Tensor, hurts: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best pair of `places`, and its saliency."""
    helps, hurts = helps.gather(1, places), hurts.gather(1, places)
    rows, count = places.shape
    best, partner = torch.empty_like(helps), torch.empty_like(places)
    block = max(_PAIRS_AT_ONCE // (rows * count), 1)
    for first in range(0, count, block):
        part = slice(first, first + block)
        saliency = (helps[:, part, None] + helps[:, None]).clamp_min_(0)
        saliency *= (hurts[:, part, None] + hurts[:, None]).clamp_min_(0)
        saliency.diagonal(first, 1, 2).zero_()
        best[:, part], partner[:, part] = saliency.max(2)
    highest, place = best.max(1, keepdim=True)
    return places.gather(1, torch.cat([place, partner.gather(1, place)], 1)), highest[:, 0]


def _unbeaten(helps: Tensor, hurts: Tensor) -> Tensor:
    """Leaves out places that two others match in both effects: one of those could stand in."""
    order = helps.argsort(descending=True, stable=True)
    hurts = hurts.gather(1, order)

    def highest_before(values: Tensor) -> Tensor:
        return F.pad(values.cummax(1).values, (1, -1), value=-3)

    lead = hurts - highest_before(torch.minimum(hurts, highest_before(hurts)))
    return order.gather(1, lead.topk(int((lead > 0).sum(1).max())).indices)


def _scaled(effect: Tensor) -> Tensor:
    """Within -1..1, so that products stay in range and no pair with a -2 in it is positive."""
    return effect / effect.abs().amax(1, keepdim=True).clamp_min(torch.finfo(effect.dtype).tiny)
