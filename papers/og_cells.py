"""The table's cells for one defence. Each is worked out once and kept in a folder."""

import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from cw_trials import answers
from og_attacks import Attack, likelihood, to_the_end, until_fooled
from og_cases import Case
from og_networks import Size
from torch import Tensor

import brinkline as bl

Cell = dict[str, object]


@dataclass
class Cells:
    case: Case
    size: Size
    folder: Path

    def clean(self) -> Cell:
        return self._scored("clean", lambda x, y: x)

    def plain_pgd(self) -> Cell | None:
        """40 steps on the model's own cross-entropy; None if it has no gradient to follow."""
        case, steps = self.case, self.size.steps(40)
        x = case.data[0][:1].clone().requires_grad_()
        if torch.autograd.grad(case.model(x).sum(), x, allow_unused=True)[0] is None:
            return None
        if case.is_random:
            return self._scored("pgd", to_the_end(case.model, case.ball, steps, loss=likelihood))
        attack = until_fooled(case.model, case.ball, steps=steps, reject=case.reject)
        return self._scored("pgd", attack)

    def by_hand(self) -> dict[str, Cell]:
        return {name: self._scored(name, attack) for name, attack in self.case.by_hand.items()}

    def automatic(self) -> Cell:
        def work() -> Cell:
            case, ball = self.case, self.case.ball
            options = {"reject": case.reject, "effort": self.size.effort}
            result = bl.evaluate(case.model, case.data, norm=ball.norm, eps=ball.eps, **options)
            return {
                "accuracy": self._accuracy(result.adversarial),
                "reported": result.robust_accuracy,
                "trustworthy": result.trustworthy,
                "findings": [finding.message for finding in result.findings],
            }

        return self._kept("automatic", work)

    def _scored(self, name: str, attack: Attack) -> Cell:
        return self._kept(name, lambda: {"accuracy": self._accuracy(attack(*self.case.data))})

    def _accuracy(self, points: Tensor) -> float:
        """Every column is scored here, on draws that no attack has seen."""
        case, (x, y) = self.case, self.case.data
        if not torch.allclose(points, case.ball.project(x, points), atol=1e-5):
            raise RuntimeError("an attack left the ball")
        torch.manual_seed(1)
        if case.is_random:
            draws = [answers(case.model, points) == y for _ in range(self.size.draws)]
            return float(torch.stack(draws).double().mean())
        given = answers(case.model, points)
        unfooled = given == y if case.reject is None else (given == y) | (given == case.reject)
        return float((unfooled & (answers(case.model, x) == y)).double().mean())

    def _kept(self, name: str, work: Callable[[], Cell]) -> Cell:
        stem = "-".join([*re.findall(r"\w+", name.lower()), str(len(self.case.data[1])), "rows"])
        file = self.folder / f"{stem}.json"
        if not file.exists():
            torch.manual_seed(0)
            started = time.process_time()
            cell = work() | {"seconds": time.process_time() - started}
            self.folder.mkdir(exist_ok=True)
            file.write_text(json.dumps(cell, indent=1))
            print(f"{self.folder.name}, {name}: {cell['seconds']:.0f} s", file=sys.stderr)
        return json.loads(file.read_text())
