"""Best-, average- and worst-case targets (Carlini and Wagner 2017), for any targeted method."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.preparing.setting import Setting

CASES = ("best", "average", "worst")
_GROUP_VALUES = 1 << 22  # rows times targets times values, attacked together
_DRAW = 0x7A46E7  # keeps the draw of a target apart from the methods' own


class TargetCase:
    """For an untargeted judge: runs the work on (row, target) pairs, and keeps one per row."""

    def __init__(self, case: str, setting: Setting) -> None:
        # A model that gives labels has one more column, for classes that the data never names.
        self.case, self.classes = case, setting.logits.reader.classes
        wrong = int(setting.whole.goal.wanted[0, : self.classes].sum())
        self.per_row = 1 if case == "average" else wrong

    def __call__(self, work: Callable[[Judge], None], judge: Judge) -> dict[str, Tensor]:
        problem = judge.problem
        candidates = self._candidates(problem.goal, problem.key)
        chosen, sign = candidates[:, 0].clone(), -1 if self.case == "best" else 1
        # A failure is infinitely far, so one failed target fails the worst case.
        worst = torch.full_like(judge.distance, -sign * torch.inf)
        examples, answers = judge.adversarial.clone(), judge.answer.clone()
        for group in candidates.split(max(_GROUP_VALUES // problem.x.numel(), 1), dim=1):
            paired = _paired(judge, group)
            work(paired)
            judge.stages += paired.stages
            judge.clean_answer = paired.clean_answer[: len(problem)]
            for turn, target in enumerate(group.T):
                first = turn * len(problem)
                distance = paired.distance[first : first + len(problem)]
                rows = indices(sign * distance > sign * worst)
                chosen[rows], worst[rows] = target[rows], distance[rows]
                examples[rows] = paired.adversarial[first + rows]
                answers[rows] = paired.answer[first + rows]
        judge.adversarial, judge.distance = examples, worst
        judge.answer = torch.where(judge.success, answers, judge.clean_answer)
        return {"targets": chosen}

    def _candidates(self, goal: Goal, key: Tensor) -> Tensor:
        """The classes to try, shaped (rows, targets)."""
        wrong = goal.wanted[:, : self.classes].nonzero()[:, 1].view(len(key), -1)
        if self.case != "average":
            return wrong
        draw = randomness.uniform(randomness.derive(key, _DRAW), [1])
        return wrong.gather(1, (draw * wrong.shape[1]).long().clamp_max(wrong.shape[1] - 1))


def _paired(judge: Judge, targets: Tensor) -> Judge:
    """A judge of each pair, targets first."""
    pairs = judge.problem.take(judge.problem.all_rows().repeat(targets.shape[1]))
    goal = Goal.reach(pairs.goal.label, targets.T.flatten(), pairs.goal.wanted.shape[1])
    return Judge(replace(pairs, goal=goal))
