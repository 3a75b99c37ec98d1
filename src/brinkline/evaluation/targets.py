"""Best-, average- and worst-case targets (Carlini and Wagner 2017), for any targeted method."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.rows import indices

CASES = ("best", "average", "worst")
_GROUP_VALUES = 1 << 22  # rows times targets times values, attacked together
_DRAW = 0x7A46E7  # keeps the draw of a target apart from the methods' own


@dataclass
class TargetCase:
    """Work for an untargeted judge: runs `work` on (row, target) pairs, and keeps one per row."""

    case: str
    work: Callable[[Judge], None]
    chosen: list[Tensor] = field(default_factory=list)  # the targets, a part at a time

    def __post_init__(self) -> None:
        if self.case not in CASES:
            raise InputError(f"targets must be classes or one of {', '.join(CASES)}: {self.case!r}")

    def __call__(self, judge: Judge) -> None:
        problem = judge.problem
        candidates = self._candidates(problem.goal, problem.key)
        chosen, sign = candidates[:, 0].clone(), -1 if self.case == "best" else 1
        # A failure is infinitely far, so one failed target fails the worst case.
        judge.distance.fill_(-sign * torch.inf)
        for group in candidates.split(max(_GROUP_VALUES // problem.x.numel(), 1), dim=1):
            for target, distance, examples in zip(
                group.T, *self._attack(judge, group), strict=True
            ):
                rows = indices(sign * distance > sign * judge.distance)
                chosen[rows], judge.distance[rows] = target[rows], distance[rows]
                judge.adversarial[rows] = examples[rows]
        self.chosen.append(chosen.cpu())

    def _candidates(self, goal: Goal, key: Tensor) -> Tensor:
        """The classes to try, shaped (rows, targets)."""
        wrong = goal.wanted.nonzero()[:, 1].view(len(key), -1)
        if self.case != "average":
            return wrong
        draw = randomness.uniform(randomness.derive(key, _DRAW), [1])
        return wrong.gather(1, (draw * wrong.shape[1]).long().clamp_max(wrong.shape[1] - 1))

    def _attack(self, judge: Judge, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Distances and examples as a judge of each pair found them, targets first."""
        pairs = judge.problem.take(judge.problem.all_rows().repeat(targets.shape[1]))
        goal = Goal.reach(pairs.goal.label, targets.T.flatten(), pairs.goal.wanted.shape[1])
        paired = Judge(replace(pairs, goal=goal))
        self.work(paired)
        shape = targets.T.shape
        return paired.distance.view(shape), paired.adversarial.unflatten(0, shape)

    def targets(self) -> Tensor:
        return torch.cat(self.chosen)
