"""The judge of a random model."""

import torch
from torch import Tensor

from brinkline.adapt.eot import FRESH_DRAWS, vote_shares
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices

# A point on the mean boundary fools half of the draws, so it may have to be pushed further out.
_STRETCHES = (1, 1.03, 1.1, 1.25, 1.5, 2, 4)
_MAJORITY = 0.56  # of the fresh draws; an even chance reaches it once in twenty


class WaryJudge(Judge):
    """A search tries many points, and some win a short vote by luck. So winners face a long one."""

    def __init__(self, problem: Problem, single: Model) -> None:
        super().__init__(problem)
        self.fresh = vote_shares(single, FRESH_DRAWS)

    def submit_clean(self) -> Tensor:
        scores, goal = super().submit_clean(), self.problem.goal
        rows = indices(self.distance == 0)
        if len(rows):
            scores[rows] = self.fresh.scores(self.problem.x[rows])
            self.clean_answer[rows] = self.answer[rows] = scores[rows].argmax(1)
            lucky = (scores[rows] * goal.wanted[rows]).sum(1) < _MAJORITY
            self.distance[rows[lucky]] = torch.inf
        return scores

    def submit(self, rows: Tensor, points: Tensor) -> Tensor:
        threat, origin = self.problem.threat, self.problem.x[rows]
        change = (points - origin).nan_to_num(0, 0, 0)
        fools = torch.zeros_like(rows, dtype=torch.bool)
        for stretch in _STRETCHES if threat.eps is None else _STRETCHES[:1]:
            left = indices(~fools)
            tried = threat.admit(origin[left], origin[left] + stretch * change[left])
            for model, least in ((self.problem.model, 0.5), (self.fresh, _MAJORITY)):
                if len(left):
                    wanted = self.problem.goal.wanted[rows[left]]
                    votes = model.scores(tried) * wanted
                    wins = votes.sum(1) >= least
                    left, tried, answer = left[wins], tried[wins], votes[wins].argmax(1)
            if len(left):
                fools[left] = True
                distance = threat.norm.size(tried - origin[left])
                closer = group_records(rows[left], distance, self.distance)
                self.adversarial[rows[left[closer]]] = tried[closer]
                self.distance[rows[left[closer]]] = distance[closer]
                self.answer[rows[left[closer]]] = answer[closer]
        return fools
