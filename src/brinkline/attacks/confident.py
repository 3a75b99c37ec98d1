"""Examples with a wide margin, which survive being rounded, saved and resized by other code."""

from dataclasses import dataclass

from torch import Tensor

from brinkline.attacks.descent import Descent
from brinkline.core.judge import Judge
from brinkline.search.loop import run
from brinkline.search.rule import Jobs

_LENGTHS, _MOMENTUM = (0.5, 0.5), 0.6
_REPAIR_STEPS, _REPAIR_LENGTHS = 30, (0.25, 0.25)


@dataclass
class _Confident(Descent):
    confidence: float = 0.0


def confident(judge: Judge, *, steps: int = 60, confidence: float = 5.0) -> None:
    """Until the goal leads by `confidence` in the logits; failing that, the best example seen."""
    problem, rows = judge.problem, judge.standing()
    rule = _Confident(steps, _LENGTHS, momentum=_MOMENTUM, confidence=confidence)
    run(rule, judge, Jobs.on(problem, rows, start=problem.x[rows]))


def repair(judge: Judge, rows: Tensor, start: Tensor) -> None:
    """Go on from examples that the judge's rounding undoes, until it accepts one."""
    rule = Descent(_REPAIR_STEPS, _REPAIR_LENGTHS, momentum=_MOMENTUM)
    run(rule, judge, Jobs.on(judge.problem, rows, start=start))
