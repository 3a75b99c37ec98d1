"""For methods with a short loop of their own: rows a batch at a time, and many gradients."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Model, is_out_of_memory


def for_each_batch(judge: Judge, work: Callable[[Tensor], None]) -> None:
    """Call `work` on the standing rows, with smaller batches if memory runs out."""
    model = judge.problem.surrogate

    def attempt() -> None:
        for rows in judge.standing().split(model.meter.batch_size):
            if len(rows):
                work(rows)

    with torch.no_grad():
        model.within_memory(attempt)


@torch.no_grad()
def in_batches(model: Model, rows: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    """The joined results of `work` on at least one row, with smaller batches if memory runs out."""
    return model.within_memory(
        lambda: torch.cat([work(part) for part in rows.split(model.meter.batch_size)])
    )


class Linearised:
    """One forward pass, kept so that many functions of the logits can be differentiated."""

    def __init__(self, model: Model, point: Tensor) -> None:
        self._model, self._point = model, point.detach().requires_grad_(model.differentiable)
        with torch.enable_grad():
            self._live_logits = model(self._point)
        self.logits, self._is_used = self._live_logits.detach(), False

    def gradient(self, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad():
            loss = loss_of(self._live_logits)
        was_used, self._is_used = self._is_used, True
        try:
            return self._model.backward(loss, self._point, keep_graph=True)
        except Exception as error:
            if not was_used or is_out_of_memory(error):
                raise
        # Layers that save memory free what they kept during their first backward pass.
        return self._model.gradient(self._point, loss_of)[2]

    def gradient_at(self, places: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """For some of the rows, at the cost of all."""
        return self.gradient(lambda logits: loss_of(logits[places])).index_select(0, places)

    def margin_gradients(self, goal: Goal, aims: Tensor) -> Iterator[Tensor]:
        """For each column of `aims`, the gradient of the margin to that class."""
        return (self.gradient(partial(goal.margin, aim=aim)) for aim in aims.unbind(1))


def leading_classes(goal: Goal, merit: Tensor, count: int) -> Tensor:
    """Per row, up to `count` wanted classes, in falling order of `merit`."""
    count = min(count, int(goal.wanted.sum(1).min()))
    lowest = torch.finfo(merit.dtype).min
    return merit.nan_to_num(lowest).masked_fill(~goal.wanted, -torch.inf).topk(count).indices
