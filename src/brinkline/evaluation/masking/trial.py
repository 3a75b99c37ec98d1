"""Measure a gradient by how far a short search on it gets against the model itself."""

from dataclasses import replace

import torch
from torch import Tensor

from brinkline.adapt.probes import are_saturated
from brinkline.adapt.remedy import Remedy
from brinkline.attacks.descent import Descent
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.core.model import Forward, Model
from brinkline.core.norms import LINF, clip
from brinkline.core.problem import Problem
from brinkline.core.rows import per_row
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Logits
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs

_SEARCH = Descent(10, lengths=(1, 1), softnesses=(0.2, 0.2), momentum=0.5)
_HALVINGS = 7
_AGREES = 0.9  # of the points beside the boundary
_SCALES = (0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 8)


def with_ball(problem: Problem) -> Problem:
    """Whether a gradient is any good shows in Linf too, where the tests of it work."""
    if problem.threat.eps is not None and not problem.threat.norm.sparse:
        return problem
    eps = 0.03 * (problem.x.max() - problem.x.min()).double()
    return replace(problem, threat=replace(problem.threat, norm=LINF, eps=eps))


class Trial:
    def __init__(self, pilot: Problem, remedies: list[Remedy], logits: Logits) -> None:
        self.pilot, self.logits = pilot, logits
        # One member of an ensemble ranks most rows as the whole does, but not those that count.
        taps = self._faithful([remedy for remedy in remedies if remedy.tap])
        self.remedies = [r for r in remedies if r.tap is None or r in taps] or remedies[:1]
        # The innermost scores that are not saturated: later layers may distort the margin.
        views: list[Forward] = [*reversed(taps), logits]
        sound = (view for view in views if not are_saturated(self._scores(view, pilot.x)))
        self.yardstick = next(sound, None)
        # Then a gradient is not enough: a search needs the inner scores to see its progress.
        self.needs_tap = (
            isinstance(self.yardstick, Remedy)
            and self.yardstick.reject is None
            and are_saturated(self._scores(logits, pilot.x))
        )
        self.start = self._lead(pilot.x)

    def progress(self, surrogate: Model) -> float:
        problem = replace(self.pilot, surrogate=surrogate)
        jobs = Jobs.on(problem, problem.all_rows(), start=problem.x)
        try:
            with own_process_state(1):
                ends = run(_SEARCH, Judge(problem), jobs, Keep.LAST).point
        except (InputError, RuntimeError):
            return 0.0
        return max(float((self.start - self._lead(ends)).nan_to_num(0, 0, 0).mean()), 0.0)

    def _lead(self, points: Tensor) -> Tensor:
        """The margin; with only answers to go by, how many multiples of the change fail to fool."""
        x, goal, threat = self.pilot.x, self.pilot.goal, self.pilot.threat
        if self.yardstick is not None:
            return goal.margin(self._scores(self.yardstick, points))
        scaled = (clip(x.lerp(points, scale), threat.lower, threat.upper) for scale in _SCALES)
        fooled = [goal.is_met(self._scores(self.logits, point)) for point in scaled]
        return (~torch.stack(fooled)).sum(0).float()

    def _faithful(self, taps: list[Remedy]) -> list[Remedy]:
        if not taps:
            return []
        near, far = self.pilot.x, self.pilot.x.roll(1, 0)
        answer = self._scores(self.logits, near).argmax(1)
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            same = per_row(self._scores(self.logits, middle).argmax(1) == answer, middle)
            near, far = torch.where(same, middle, near), torch.where(same, far, middle)

        def answers(view: Forward) -> Tensor:
            return torch.cat([self._scores(view, side).argmax(1) for side in (near, far)])

        true, reject = answers(self.logits), taps[0].reject
        counts = true != (-1 if reject is None else reject % self.logits.reader.classes)

        def agrees(tap: Remedy) -> bool:
            try:
                return bool((answers(tap) == true)[counts].sum() >= _AGREES * counts.sum())
            except (InputError, RuntimeError):  # the model fails when it is watched this way
                return False

        return list(filter(agrees, taps))

    def _scores(self, view: Forward, x: Tensor) -> Tensor:
        # A random model makes the same draws every time.
        with own_process_state(0):
            return Model(view, self.pilot.model.meter).scores(x)
