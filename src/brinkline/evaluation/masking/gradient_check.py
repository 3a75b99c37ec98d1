"""Whether a model's gradients account for how its output moves."""

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import rounding_noise
from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN, LINF, dot
from brinkline.core.problem import Problem
from brinkline.core.rows import indices, per_row
from brinkline.search.batches import for_each_batch
from brinkline.search.softening import softened

_ROWS = 8
_MASKED = 0.3  # the share of the margin's change that sound gradients may leave unexplained
# A rugged margin needs many samples along a line, so a rough miss is looked at again.
_FEW_PIECES, _MANY_PIECES, _ROUGH_MISS = 8, 64, 0.2


def gradients_mislead(judge: Judge) -> bool:
    return _unexplained_share(judge) > _MASKED


@torch.no_grad()
def _unexplained_share(judge: Judge) -> float:
    """Along any line, the gradient must add up to the change in the margin. How far off is it?

    The lines lead to a few rows' examples, and as far again in a random direction: a search never
    moves values that have no gradient, so its own examples would not show them.
    """
    rows = indices(judge.success & (judge.distance > 0))[:_ROWS]
    if len(rows) == 0:
        return 0.0
    part, example = judge.problem.take(rows), judge.adversarial[rows]
    noise = EUCLIDEAN.steepest(randomness.signs(part.key, part.x.shape[1:]).to(part.x))
    aside = torch.addcmul(part.x, noise, per_row(EUCLIDEAN.size(example - part.x), noise))
    aim = part.surrogate.scores(example).masked_fill(~part.goal.wanted, -torch.inf).argmax(1)

    def mismatch(end: Tensor) -> float:
        rough = _mismatch(part, end, aim, _FEW_PIECES)
        return rough if rough < _ROUGH_MISS else _mismatch(part, end, aim, _MANY_PIECES)

    return max(mismatch(example), mismatch(part.threat.around(part.x).clip(aside)))


def _mismatch(problem: Problem, end: Tensor, aim: Tensor, pieces: int) -> float:
    model, goal, line = problem.surrogate, problem.goal, end - problem.x
    first, last = model.scores(problem.x), model.scores(end)
    actual = goal.margin(last, aim) - goal.margin(first, aim)
    rows = problem.all_rows().repeat(pieces)
    shares = (torch.arange(pieces).to(line).repeat_interleave(len(line)) + 0.5) / pieces

    def slopes(part: Tensor, share: Tensor) -> Tensor:
        point = torch.addcmul(problem.x[part], line[part], per_row(share, line))
        _, _, gradient = model.gradient(point, lambda z: goal.take(part).margin(z, aim[part]))
        return dot(gradient, line[part])

    def all_slopes() -> Tensor:
        size = model.meter.batch_size
        return torch.cat(list(map(slopes, rows.split(size), shares.split(size))))

    along = model.within_memory(all_slopes).view(pieces, -1)
    error = ((along.mean(0) - actual).abs() - rounding_noise(first)).clamp_min(0)
    # Slopes that are mostly noise can still add up, but they jump from one piece to the next.
    jumps = along.diff(dim=0).abs().sum() / (2 * along.abs().sum())
    return float(torch.fmax(error.nansum() / actual.abs().nansum(), jumps).nan_to_num())


def has_flat_rows(judge: Judge) -> bool:
    """Whether any standing row has no gradient at all, even with the activations smoothed."""
    problem, flat = judge.problem, list[bool]()

    def look(rows: Tensor) -> None:
        model = softened(problem.surrogate, problem.x.new_ones(len(rows)))
        _, _, gradient = model.gradient(problem.x[rows], problem.goal.take(rows).margin)
        flat.append(not LINF.size(gradient).all())

    for_each_batch(judge, look)
    return any(flat)
