"""The binarization test (Zimmermann et al. 2022): plant an example, and see if an attack finds it.

For each row the model gets a new last layer, under which random points in the ball keep the row's
class and one planted point does not. The defence and the features stay as they are.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.evaluation.preparing.setting import Common, Setting, open_setting
from brinkline.inputs.arguments import read_count
from brinkline.inputs.classifier import Scores
from brinkline.inputs.tensors import as_tensor

PASS_MARK = 0.95
_INNER_POINTS, _INNER_SHARE = 999, 0.95
_RANDOM_POINTS = 200
_TOWARDS_PLANTED = 0.999
_RIDGES = (100, 10, 1, 0.1, 0.01, 0.001)

Attack = Callable[[nn.Module, Tensor, Tensor], Any]


@dataclass(frozen=True)
class Binarization:
    tested: int
    skipped: int  # rows whose features do not set the planted point apart
    success_rate: float  # of the attack
    random_rate: float  # of random search; where that is high too, the test was too easy

    @property
    def passed(self) -> bool:
        return self.success_rate >= PASS_MARK


def binarization_test(
    model: Any,
    data: Any,
    attack: Attack,
    *,
    norm: str = "linf",
    eps: Any,
    rows: int = 64,
    head: str | None = None,
    **options: Unpack[Common],
) -> Binarization:
    """`attack(model, x, y)` gets one row at a time, and returns its example.

    `head` names the `nn.Linear` that gives the logits: by default, the last one called.
    """
    if eps is None or not callable(attack):
        raise InputError("binarization_test needs a function attack(model, x, y), and eps=")
    options.setdefault("limit", read_count(rows, "rows"))
    with open_setting(model, data, norm, eps, **options) as setting:
        if setting.whole.threat.norm.sparse or setting.is_random:
            raise InputError("the binarization test is for linf and l2, on a model with no noise")
        bench = _Bench(setting, head)
        outcomes = [
            bench.test(setting.part(row), attack) for row in setting.whole.all_rows()[:, None]
        ]
    tested = [outcome for outcome in outcomes if outcome is not None]
    if not tested:
        raise InputError("no example could be planted: the features hardly change within eps")
    success, by_chance = (sum(column) / len(tested) for column in zip(*tested, strict=True))
    return Binarization(len(tested), len(outcomes) - len(tested), success, by_chance)


class _Bench:
    def __init__(self, setting: Setting, head: str | None) -> None:
        if not isinstance(setting.network, nn.Module):
            raise InputError("the binarization test needs a torch module, to replace its head")
        self.setting, self.network = setting, copy.deepcopy(setting.network)
        classifier = setting.logits.classifier.with_network(self.network)
        self.model = Model(Scores(classifier, setting.logits.reader), setting.whole.model.meter)
        self.head = self._find_head(head)
        self.weight, self.bias = self.head.weight.detach().clone(), self.head.bias
        self.head.bias = nn.Parameter(self.weight.new_zeros(len(self.weight)))

    def _find_head(self, name: str | None) -> nn.Linear:
        layers = {n: m for n, m in self.network.named_modules() if isinstance(m, nn.Linear)}
        called: list[nn.Module] = []
        hooks = [
            m.register_forward_pre_hook(lambda m, _: called.append(m)) for m in layers.values()
        ]
        self.model.scores(self.setting.part(torch.arange(1)).x)
        for hook in hooks:
            hook.remove()
        head = next(reversed(called), None) if name is None else layers.get(name)
        reader, reject = self.setting.logits.reader, self.setting.options.get("reject")
        if not isinstance(head, nn.Linear) or head not in called:
            raise InputError(f"head must name an nn.Linear that the model calls: {list(layers)}")
        if reader.inner_logits(head.weight.T[:1], reject) is None:
            raise InputError(f"the head has {head.out_features} outputs, which are not the logits")
        return head

    def test(self, row: Problem, attack: Attack) -> tuple[bool, bool] | None:
        """Whether the attack and random search succeed; None if nothing could be planted."""
        row = replace(row, model=self.model)
        inner = torch.cat([row.x, row.x.lerp(_points(row, 0, _INNER_POINTS, False), _INNER_SHARE)])
        planted = _points(row, 1, 1, True)
        if not self._plant(self._features(inner), self._features(planted), int(row.goal.label)):
            return None
        proof, by_attack, by_chance = (Judge(row) for _ in range(3))
        proof.submit_clean()
        only = row.all_rows()
        if proof.success.any() or not proof.submit(only, planted):
            return None
        x = self.setting.layout.restore(row.x)
        with torch.enable_grad():
            found = attack(self.network, x.clone(), row.goal.label.clone())
        found = as_tensor(getattr(found, "adversarial", found), "the attack's example").detach()
        if found.shape != x.shape:
            raise InputError(f"the attack returned shape {tuple(found.shape)}, not the row's")
        by_attack.submit(only, self.setting.layout.apply(found).to(row.x))
        by_chance.submit(only.repeat(_RANDOM_POINTS), _points(row, 2, _RANDOM_POINTS, True))
        return bool(by_attack.success), bool(by_chance.success)

    def _features(self, points: Tensor) -> Tensor:
        """What the head is given, as a mean if the model calls it more than once for a row."""

        def features(x: Tensor) -> Tensor:
            given: list[Tensor] = []
            with self.head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
                self.model(x)
            if any(len(inputs) != len(x) for inputs in given):
                raise InputError("the head must be given one entry for each row")
            return torch.stack(given).mean(0).flatten(1)

        return replace(self.model, forward=features, draws=0).scores(points).double()

    def _plant(self, inner: Tensor, planted: Tensor, label: int) -> bool:
        """A linear head, with its threshold moved nearly all the way to the planted point."""
        direction = _separating_direction(inner, planted[0])
        if direction is None:
            return False
        highest, reached = (inner @ direction).max(), planted[0] @ direction
        threshold = highest.lerp(reached, _TOWARDS_PLANTED)
        # The clean margin keeps the size that the logits had, and so their saturation.
        logits = self.weight.double() @ inner[0] + (0 if self.bias is None else self.bias.detach())
        size = logits.abs().max() if len(logits) == 1 else logits.max() - logits.min()
        scale = size / (threshold - inner[0] @ direction)
        # Every wrong class leads once the threshold is passed; the attacker may take any.
        signs = 1 - 2 * (torch.arange(len(logits)).to(logits) == label).double()
        signs = signs / 2 if len(logits) > 1 else signs.new_tensor([1 - 2 * label])
        reject = self.setting.options.get("reject")
        if reject is not None and len(signs) == self.setting.logits.reader.classes:
            signs[reject] = 0
        self.head.weight.copy_(scale * signs[:, None] * direction)
        self.head.bias.copy_(-scale * signs * threshold)
        return True


def _separating_direction(inner: Tensor, planted: Tensor) -> Tensor | None:
    """Fisher's discriminant, with as much ridge as will do.

    With less, it leans on units that are seldom active, and no gradient leads to those.
    """
    centre = inner.mean(0)
    spreads, axes = torch.linalg.eigh((inner - centre).T @ (inner - centre))
    for ridge in _RIDGES:
        direction = axes @ ((planted - centre) @ axes / (spreads + ridge * spreads.mean() + 1e-30))
        if (planted - centre) @ direction > 1.05 * ((inner - centre) @ direction).max().abs():
            return direction  # type: ignore[no-any-return]
    return None


def _points(row: Problem, salt: int, count: int, on_edge: bool) -> Tensor:
    keys = randomness.derive(randomness.derive(row.key, salt), torch.arange(count).to(row.key))
    origin = row.x.expand(count, *row.x.shape[1:])
    region = row.threat.around(origin)
    if not on_edge:
        return region.random_point(keys)
    noise = randomness.normal(keys, origin.shape[1:]).to(origin)
    return row.threat.admit(origin, region.project(origin + region.steepest(noise)))
