"""Square Attack (Andriushchenko et al. 2020): random search over windows, from scores alone."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from brinkline.attacks.queries.images import as_images, as_rows
from brinkline.core import randomness
from brinkline.core.norms import EUCLIDEAN, LINF, Norm
from brinkline.core.rows import indices
from brinkline.search.rule import Batch, Rule, Seen, State
from brinkline.search.trend import Trend

# The share of the image that a window covers halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass
class _Search(State):
    kept: Tensor
    kept_loss: Tensor
    trend: Trend


@dataclass
class _Window:
    """One rectangle per job. Coordinates count from its corner, shaped to broadcast on images."""

    down: Tensor
    across: Tensor
    height: Tensor
    width: Tensor

    @classmethod
    def placed(cls, height: Tensor, width: Tensor, draws: Tensor, images: Tensor) -> "_Window":
        rows, columns = (torch.arange(size, device=images.device) for size in images.shape[2:])
        top = (draws[:, 0] * (len(rows) - height + 1)).long()
        left = (draws[:, 1] * (len(columns) - width + 1)).long()
        down, across = rows - top[:, None], columns - left[:, None]
        sides = (side.view(-1, 1, 1, 1) for side in (height, width))
        return cls(down[:, None, :, None], across[:, None, None, :], *sides)

    def mask(self) -> Tensor:
        within_rows, within_columns = self.sides()
        return within_rows & within_columns

    def sides(self) -> tuple[Tensor, Tensor]:
        """The rows and the columns that the window covers."""
        within_rows = (self.down >= 0) & (self.down < self.height)
        return within_rows, (self.across >= 0) & (self.across < self.width)


@dataclass
class Square(Rule[_Search]):
    queries: int
    first_share: float = 0.8
    # Per row of the problem. If given, jobs end once their progress is far too slow.
    clean_gaps: Tensor | None = None
    uses_gradient = False

    @abstractmethod
    def _first_point(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _propose(self, kept: Tensor, batch: Batch, draws: Tensor) -> Tensor:
        """`draws` holds five uniform numbers per job, then one per channel."""

    def start(self, batch: Batch, given: Tensor | None) -> _Search:
        point = self._first_point(batch) if given is None else given
        unknown = point.new_full((len(point),), torch.inf)
        gap = unknown if self.clean_gaps is None else self.clean_gaps[batch.row]
        return _Search(point, point.clone(), unknown, Trend.starting_at(gap))

    def loss(self, state: _Search, batch: Batch, logits: Tensor) -> Tensor:
        if batch.goal.targeted:
            return batch.goal.cross_entropy(logits)
        return super().loss(state, batch, logits)

    def advance(self, state: _Search, batch: Batch, seen: Seen) -> Tensor:
        improved = seen.loss < state.kept_loss
        better = indices(improved)
        state.kept.index_copy_(0, better, state.point.index_select(0, better))
        state.kept_loss[better] = seen.loss[better].to(state.kept_loss)
        images = as_images(state.kept)
        draws = randomness.uniform(batch.step_key(), [5 + images.shape[1]])
        state.point = as_rows(self._propose(images, batch, draws), state.kept)
        finished = batch.step + 1 >= self.queries
        if self.clean_gaps is None:
            return finished
        state.trend.note(seen.gap, improved)
        return finished | state.trend.is_hopeless(batch.step + 1, self.queries)

    def _sides(self, batch: Batch, images: Tensor, smallest: int) -> tuple[Tensor, Tensor]:
        limits, sides = _schedule(images.shape[2:], self.first_share, smallest, images.device)
        height, width = sides[torch.bucketize(batch.step, limits)].unbind(1)
        return height, width


@lru_cache(maxsize=8)
def _schedule(
    size: torch.Size, first_share: float, smallest: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The queries after which the windows shrink, and each stage's height and width."""
    rows, columns = size
    area = first_share * rows * columns * 0.5 ** torch.arange(len(_HALVINGS) + 1, device=device)
    side = area.sqrt().round().clamp_min(smallest)
    # A strip too thin for the square, such as a table's row, gets a window of the same area.
    height = torch.where(side > columns, (area / columns).round(), side).clamp(1, rows)
    width = torch.where(side > rows, (area / rows).round(), side).clamp(1, columns)
    return torch.tensor(_HALVINGS, device=device), torch.stack([height, width], 1).long()


class SquareLinf(Square):
    def _first_point(self, batch: Batch) -> Tensor:
        region = batch.region
        lower, upper = as_images(region.lower), as_images(region.upper)
        stripes = randomness.uniform(batch.key, [lower.shape[1], 1, lower.shape[3]]) < 0.5
        return as_rows(torch.where(stripes, lower, upper), region.origin)

    def _propose(self, kept: Tensor, batch: Batch, draws: Tensor) -> Tensor:
        lower, upper = as_images(batch.region.lower), as_images(batch.region.upper)
        rows, columns = _Window.placed(*self._sides(batch, kept, 1), draws, kept).sides()
        window = rows.to(kept.dtype) * columns.to(kept.dtype)
        upwards = (draws[:, 5:, None, None] < 0.5).to(kept.dtype)
        # With weights of 0 and 1, lerp selects exactly, and is much faster than where.
        proposal = torch.lerp(kept, torch.lerp(lower, upper, upwards), window)
        wasted = indices(EUCLIDEAN.size(proposal - kept) == 0)
        if len(wasted):
            kept, lower, upper = (each.index_select(0, wasted) for each in (kept, lower, upper))
            opposite = torch.lerp(upper, lower, upwards[wasted])
            proposal.index_copy_(0, wasted, torch.lerp(kept, opposite, window[wasted]))
        return proposal


class SquareL2(Square):
    def _first_point(self, batch: Batch) -> Tensor:
        """A grid of five by five bumps with random signs."""
        images = as_images(batch.region.origin)
        channels, rows, columns = images.shape[1:]
        height, width = (
            torch.tensor(max(n // 5, 1), device=images.device) for n in (rows, columns)
        )
        down = torch.arange(rows, device=images.device)[:, None]
        across = torch.arange(columns, device=images.device)
        bumps = _two_bumps(_Window(down % height, across % width, height, width))
        signs = randomness.signs(batch.key, [channels, rows, columns])
        change = bumps * signs[:, :, down // height, across // width]
        return as_rows(self._on_sphere(change, batch), batch.region.origin)

    def _propose(self, kept: Tensor, batch: Batch, draws: Tensor) -> Tensor:
        """Move all the change in two windows, and any spare budget, into the first of them."""
        region = batch.region
        change = as_images(region.threat.relative(as_rows(kept, region.origin) - region.origin))
        height, width = self._sides(batch, kept, 3)
        height, width = (height | 1).clamp_max(kept.shape[2]), (width | 1).clamp_max(kept.shape[3])
        first = _Window.placed(height, width, draws[:, :2], kept)
        inside = first.mask()
        emptied = change * (inside | _Window.placed(height, width, draws[:, 2:4], kept).mask())
        turned = _Window(first.across, first.down, first.width, first.height)
        bumps = torch.where(
            draws[:, 4, None, None, None] < 0.5, _two_bumps(first), _two_bumps(turned)
        )
        signs = torch.where(draws[:, 5:, None, None] < 0.5, -1.0, 1.0)
        direction = _unit(signs * _unit(bumps * inside) + _unit(change * inside))
        spare = (1 - EUCLIDEAN.size(change).square()).clamp_min(0).view(-1, 1, 1, 1)
        length = (spare / kept.shape[1] + _channel_size(emptied).square()).sqrt()
        return self._on_sphere(torch.addcmul(change - emptied, direction, length), batch)

    @staticmethod
    def _on_sphere(change: Tensor, batch: Batch) -> Tensor:
        region = batch.region
        change = as_rows(EUCLIDEAN.steepest(change), region.origin).to(region.origin)
        return as_images(region.clip(torch.addcmul(region.origin, change, region.eps)))


def _two_bumps(window: _Window) -> Tensor:
    """The paper's pattern: a peak in the window's upper half and a dip in its lower half."""
    half = window.height // 2
    lower = window.down >= half
    height = torch.where(lower, window.height - half, half)
    ring = torch.maximum(
        (window.down - half * lower - height // 2).abs(), (window.across - window.width // 2).abs()
    )
    rings = torch.maximum(height, window.width) // 2 + 1
    # Ring r holds the sum of 1 / k**2 over r < k <= rings.
    counts = torch.arange(1, int(rings.max()) + 1, device=ring.device)
    sums = torch.cat([counts.new_zeros(1), counts**-2.0]).cumsum(0)
    return (sums[rings] - sums[torch.minimum(ring, rings)]) * (1 - 2 * lower.float())


def _channel_size(images: Tensor) -> Tensor:
    size: Tensor = torch.linalg.vector_norm(images, dim=(2, 3), keepdim=True)
    return size


def _unit(images: Tensor) -> Tensor:
    return images / _channel_size(images).clamp_min(1e-12)


SQUARE_RULES: dict[Norm, type[SquareLinf | SquareL2]] = {LINF: SquareLinf, EUCLIDEAN: SquareL2}
