"""The one batched loop. It owns best-so-far, early exit and keeping the batch full."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic

import torch
from torch import Tensor

from brinkline.core.goal import ANY_CLASS, rounding_noise
from brinkline.core.judge import Judge
from brinkline.core.rows import Rows, indices
from brinkline.search.rough import Rough
from brinkline.search.rule import Batch, Jobs, Rule, S, Seen
from brinkline.search.softening import softened


class Keep(Enum):
    FIRST_BREAK = auto()  # end all of a row's jobs once it is broken; score by the gap
    CLOSEST = auto()  # run on; score fooling points by distance, and submit the closest
    LOWEST_GAP = auto()  # run on; score by the gap, and submit nothing
    LAST = auto()  # run on; keep the point that the rule ends on, and submit nothing


@dataclass
class Outcome(Rows):
    """Per job, the best point and its score. The score is inf if no point counted."""

    point: Tensor
    score: Tensor


@dataclass
class _Running(Rows, Generic[S]):
    batch: Batch
    state: S
    best: Outcome


def run(
    rule: Rule[S],
    judge: Judge,
    jobs: Jobs,
    keep: Keep = Keep.FIRST_BREAK,
    rough: Rough | None = None,
) -> Outcome:
    """Run every job on the judge's problem. No job's course depends on the batch size."""
    with torch.no_grad():
        model = judge.problem.surrogate
        return model.within_memory(lambda: _Loop(rule, judge, jobs, keep, rough).run())


class _Loop(Generic[S]):
    def __init__(
        self, rule: Rule[S], judge: Judge, jobs: Jobs, keep: Keep, rough: Rough | None
    ) -> None:
        self.rule, self.judge, self.jobs, self.keep = rule, judge, jobs, keep
        self.problem = judge.problem
        self.model = self.problem.surrogate if rough is None else rough.model
        # Rough margins are taken at their worst, so that a point which counts will pass the judge.
        self.error = 0.0 if rough is None else rough.error
        self.has_aims = bool((jobs.aim != ANY_CLASS).any())
        x = self.problem.x
        self.outcome = Outcome(x.index_select(0, jobs.row), x.new_full((len(jobs),), torch.inf))
        self.waiting = torch.arange(len(jobs), device=x.device)

    def run(self) -> Outcome:
        running = self._start(self._next_jobs(self.model.meter.batch_size))
        while running is not None:
            finished = indices(self._step(running))
            if len(finished):
                self._retire(running, finished)
                running = self._refill(running, finished)
        if self.keep is Keep.CLOSEST:
            self._submit(self.outcome.score < torch.inf)
        elif self.keep is Keep.FIRST_BREAK:
            # Ties, and wins within rounding noise, are for the judge to settle.
            self._submit((self.outcome.score <= 0) & ~self.judge.success[self.jobs.row])
        return self.outcome

    def _next_jobs(self, count: int) -> Tensor:
        if self.keep is Keep.FIRST_BREAK:
            self.waiting = self.waiting[~self.judge.success[self.jobs.row[self.waiting]]]
        chosen, self.waiting = self.waiting[:count], self.waiting[count:]
        return chosen

    def _start(self, chosen: Tensor) -> _Running[S] | None:
        if len(chosen) == 0:
            return None
        jobs, problem = self.jobs.take(chosen), self.problem
        region = problem.threat.around(problem.x.index_select(0, jobs.row))
        goal, step = problem.goal.take(jobs.row), torch.zeros_like(chosen)
        batch = Batch(chosen.clone(), jobs.row, jobs.aim, jobs.key, goal, region, step)
        return _Running(batch, self.rule.start(batch, jobs.start), self.outcome.take(chosen))

    def _step(self, running: _Running[S]) -> Tensor:
        batch, state, best = running.batch, running.state, running.best
        seen = self._observe(batch, state)
        if self.keep is not Keep.LAST:
            score = seen.gap
            if self.keep is Keep.CLOSEST:
                score = batch.region.distance(state.point).masked_fill_(~seen.fooled, torch.inf)
            if len(better := indices(score < best.score)):
                best.point.index_copy_(0, better, state.point.index_select(0, better))
                best.score = best.score.fmin(score)
        # The judge must hear of NaN outputs too, or they would pass for robustness.
        if self.keep is Keep.FIRST_BREAK and len(fooled := indices(seen.fooled | seen.gap.isnan())):
            self.judge.submit(batch.row[fooled], state.point.index_select(0, fooled))
        finished = self.rule.advance(state, batch, seen)
        batch.step = batch.step + 1
        if self.keep is Keep.FIRST_BREAK:
            return finished | self.judge.success[batch.row]
        return finished

    def _observe(self, batch: Batch, state: S) -> Seen:
        rule, model = self.rule, self.model
        if rule.uses_gradient:
            softness = rule.softness(state, batch)
            if softness is not None:
                model = softened(model, softness)
            logits, loss, gradient = model.gradient(
                state.point, lambda logits: rule.loss(state, batch, logits)
            )
        else:
            logits = model(state.point)
            loss, gradient = rule.loss(state, batch, logits), logits.new_empty(0)
        margin = batch.goal.margin(logits)
        fooled = margin < -(rounding_noise(logits) + (rule.confidence + self.error))
        gap = batch.goal.margin(logits, batch.aim) if self.has_aims else margin
        gap = gap.to(state.point.dtype) + self.error
        strays = rule.strays(state, batch)
        if strays is not None:
            gap, fooled = gap.masked_fill(strays, torch.inf), fooled & ~strays
        return Seen(logits, loss, gradient, gap, fooled)

    def _retire(self, running: _Running[S], finished: Tensor) -> None:
        batch, best = running.batch, running.best.take(finished)
        if self.keep is Keep.LAST:
            best.point = running.state.point.index_select(0, finished)
        elif self.rule.ends_on_fresh_point and self.keep is Keep.FIRST_BREAK:
            unbroken = finished[~self.judge.success[batch.row[finished]]]
            self.judge.submit(batch.row[unbroken], running.state.point.index_select(0, unbroken))
        self.outcome.put(batch.job[finished], best)

    def _refill(self, running: _Running[S], finished: Tensor) -> _Running[S] | None:
        chosen = self._next_jobs(len(finished))
        fresh = self._start(chosen)
        if fresh is None and len(finished) == len(running.batch.job):
            return None
        if fresh is not None:
            if len(finished) == len(running.batch.job):
                return fresh
            running.put(finished[: len(chosen)], fresh)
        if len(chosen) == len(finished):
            return running
        stays = torch.ones_like(running.batch.job, dtype=torch.bool)
        stays[finished[len(chosen) :]] = False
        return running.take(indices(stays))

    def _submit(self, mask: Tensor) -> None:
        self.judge.submit(self.jobs.row[mask], self.outcome.point[mask])
