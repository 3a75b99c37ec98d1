"""From a user's options to jobs: racing the classes, further starts, and rounding."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from brinkline.attacks.carlini_wagner.boxes import BoxName
from brinkline.attacks.carlini_wagner.descent import Descent, FastDescent, span
from brinkline.attacks.carlini_wagner.l0 import FastL0, PaperL0
from brinkline.attacks.carlini_wagner.l2 import FastL2, PaperL2
from brinkline.attacks.carlini_wagner.linf import FastLinf, PaperLinf
from brinkline.attacks.carlini_wagner.objectives import ObjectiveName
from brinkline.attacks.rounding import round_and_repair
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN, LINF
from brinkline.core.rows import indices, per_row
from brinkline.search.disputes import run_closest
from brinkline.search.heats import Heat, entrants
from brinkline.search.rule import Jobs
from brinkline.search.shortlist import nearest_classes

_FINALISTS = 3
_FINALIST_SLACK = 1.15  # a class races on if its scout came within this of the row's best
_RESCUES = 2


@dataclass(frozen=True)
class CarliniWagner:
    fast: type[FastDescent[Any]]
    paper: type[Descent[Any]]

    def __call__(
        self,
        judge: Judge,
        *,
        confidence: float = 0.0,
        objective: ObjectiveName = "f6",
        schedule: Literal["fast", "paper"] = "fast",
        box: BoxName | None = None,
        steps: int | None = None,
        searches: int | None = None,
        rate: float | None = None,
        first_c: float | None = None,
        soft: bool | None = None,
        starts: int = 1,
        candidates: int = 9,
    ) -> None:
        """An option left at None takes the schedule's own value."""
        choices: dict[str, Any] = {"box": box, "steps": steps, "searches": searches, "rate": rate}
        choices |= {"first_c": first_c, "soft": soft, "objective": objective}
        rule = self._rule(schedule, confidence=confidence, **choices)
        threat = judge.problem.threat
        if rule.box == "tanh" and (threat.upper - threat.lower).isinf().any():
            raise InputError("the tanh box needs finite bounds")
        # A ball that the rules do not see must not reshape their answers, so it is applied last.
        unbounded = threat if threat.norm is LINF else replace(threat, eps=None)
        repairs = threat.levels is not None and bool(threat.levels.all())
        searched = replace(unbounded, levels=None) if repairs else unbounded
        draft = Judge(replace(judge.problem, threat=searched))
        rows = _open_rows(judge, confidence)
        if len(rows) == 0:
            return
        jobs = _race(rule, draft, rows, candidates)
        run_closest(rule, draft, jobs)
        for attempt in range(1, starts):
            run_closest(rule, draft, _restarted(draft, jobs, attempt))
        if isinstance(rule, FastDescent) and steps is None:
            for attempt in range(starts, starts + _RESCUES):
                jobs, rule = jobs.take(indices(~draft.success[jobs.row])), _more_careful(rule)
                if len(jobs):
                    run_closest(rule, draft, _restarted(draft, jobs, attempt))
        if repairs:
            draft = round_and_repair(draft, unbounded, confidence)
        found = indices(draft.success & threat.allows(judge.problem.x, draft.adversarial))
        judge.submit(found, draft.adversarial[found])

    def _rule(self, schedule: str, **choices: Any) -> Descent[Any]:
        kind = self.fast if schedule == "fast" else self.paper
        given = {name: value for name, value in choices.items() if value is not None}
        for name, value in given.items():
            if name not in {field.name for field in fields(kind)}:
                raise InputError(f"{name} has no meaning in this attack's {schedule} schedule")
            if name in ("rate", "first_c") and value == 0:
                raise InputError(f"{name} must be above zero")
        return kind(**given)


cw_l2 = CarliniWagner(FastL2, PaperL2)
cw_l0 = CarliniWagner(FastL0, PaperL0)
cw_linf = CarliniWagner(FastLinf, PaperLinf)


def _open_rows(judge: Judge, confidence: float) -> Tensor:
    """The standing rows, and those that meet the goal as they are but lack the confidence."""
    problem, met = judge.problem, indices(judge.success)
    if confidence > 0 and len(met):
        margin = problem.goal.take(met).margin(problem.surrogate.scores(problem.x[met]))
        judge.distance[met[margin > -confidence]] = torch.inf
    return judge.standing()


def _race(rule: Descent[Any], judge: Judge, rows: Tensor, candidates: int) -> Jobs:
    """Jobs for the classes that short runs find nearest: the likeliest one is often not."""
    problem = judge.problem
    if problem.goal.targeted or candidates == 1 or not isinstance(rule, FastDescent):
        return Jobs.on(problem, rows)
    jobs = entrants(problem, rows, nearest_classes(problem, rows, candidates))
    return Heat(rule.scout(), places=_FINALISTS, within=_FINALIST_SLACK).run(judge, jobs)


def _restarted(judge: Judge, jobs: Jobs, attempt: int) -> Jobs:
    """From uniform points in the ball that reaches the best example, or else well away."""
    problem = judge.problem
    jobs = Jobs.on(problem, jobs.row, jobs.aim, attempt)
    region = problem.threat.around(problem.x[jobs.row])
    origin, norm = region.origin, LINF if problem.threat.norm is LINF else EUCLIDEAN
    radius = norm.size(judge.adversarial[jobs.row] - origin)
    near = norm.inside(jobs.key, origin) * per_row(radius, origin)
    far = LINF.inside(jobs.key, origin) * span(region) / 2
    change = torch.where(per_row(judge.success[jobs.row], origin), near, far)
    return replace(jobs, start=region.clip(origin + change))


def _more_careful(rule: FastDescent[Any]) -> FastDescent[Any]:
    """For a goal at the edge of what the model can output, which only true gradients reach."""
    return replace(rule, steps=2 * rule.steps, rate=rule.rate / 2, soft=False)
