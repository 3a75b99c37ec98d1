"""The specialists' tables. Every system rejects below a confidence of 0.5 unless a table says."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from cw_networks import Data
from cw_tables import Line
from sp_systems import Study, Vote, summed_margins
from torch import Tensor, nn

import brinkline as bl
from brinkline.evaluation.paired import paired_difference

_SOURCE_SEED, _OTHER_SPECIALISTS_SEED = 6, 7


def black_box(study: Study, rows: int, eps: str) -> Iterator[Line]:
    """The last columns give the baselines the threshold at which they reject as many clean rows."""
    data = study.test[0][:rows], study.test[1][:rows]
    source = study.subject("source", study.trained("standard", _SOURCE_SEED))
    *baselines, _ = study.systems
    yield [
        "",
        "Examples",
        *study.systems,
        "Less pure ensemble",
        *(f"{n}, matched" for n in baselines),
    ]
    attacks = {
        f"FGSM {eps}": source.attack(data, "fgsm", eps=eps),
        f"Targeted FGSM {eps}": source.attack(data, "fgsm", eps=eps, targets="average"),
        "DeepFool": source.attack(data, "deepfool"),
        "C&W L2": source.attack(data, "cw-l2", targets="average"),
        "C&W L2, confidence 5": source.attack(data, "cw-l2", targets="average", confidence=5),
    }
    for place, (name, found) in enumerate(attacks.items()):
        plain, pure, ours = (bl.risk(m, data, source=found) for m in study.systems.values())
        risks = [plain, pure, ours, _matched(plain, ours), _matched(pure, ours)]
        if place == 0:
            yield _line("Accuracy, never rejecting", rows, [r.clean_right for r in risks])
            yield _line("Clean rows rejected", rows, [~r.clean_accepted for r in risks])
            yield _line("E_D", rows, [r.clean_right != r.clean_accepted for r in risks])
        errors = [(r.accepted & ~r.right)[r.tried] for r in risks]
        yield _line(f"E_A, {name}", len(errors[0]), errors)


def _matched(baseline: bl.Risk, ours: bl.Risk) -> bl.Risk:
    rejected = min(int((~ours.clean_accepted).sum()), len(ours) - 1)
    return baseline.at(float(baseline.clean_confidence.sort().values[rejected]))


def _line(name: str, count: int, flags: list[Tensor]) -> Line:
    shares, change = [f"{f.double().mean():.1%}" for f in flags], paired_difference(*flags[2:0:-1])
    points = f"{100 * change.value:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"
    return [name, str(count), *shares[:3], points, *shares[3:]]


def gray_box(study: Study, rows: int) -> Iterator[Line]:
    other = study.trained("specialists", _OTHER_SPECIALISTS_SEED)
    data = study.subject("gray", other).rows(rows)
    yield ["C&W L2 on another ensemble, until", "Examples", "Mean L2", "Rejected", "E_A"]
    for until, name, network in (
        ("its vote prefers the target", "gray-vote", Vote(other)),
        ("it accepts the target", "gray", other),
    ):
        found = study.subject(name, network).attack(data, "cw-l2", targets="average")
        risk = bl.risk(study.specialists, data, source=found, protocol="gray")
        count, size = str(int(risk.tried.sum())), f"{found.distance[risk.tried].mean():.2f}"
        yield [until, count, size, f"{risk.rejection_rate:.0%}", f"{risk.adversarial_risk:.0%}"]


def white_box(study: Study, rows: int, radii: Sequence[str]) -> Iterator[Line]:
    """Success is an accepted error, on rows that every system gets right and accepts."""
    right = torch.stack([study.subject(n, m).right for n, m in study.systems.items()]).all(0)
    data = tuple(values[: len(right)][right][:rows] for values in study.test)
    vote = bl.RejectBelow(Vote(study.specialists), 0.5, probabilities=True)
    as_published = study.systems | {"Specialists": vote}
    yield ["Linf", "Attack", *study.systems]
    for eps in radii:
        for name, method, options in (
            ("FGSM", "fgsm", {}),
            ("Targeted FGSM", "fgsm", {"targets": "average"}),
            ("PGD-40", "pgd", {}),
        ):
            subjects = (study.subject(n, m) for n, m in as_published.items())
            found = [subject.attack(data, method, eps=eps, **options) for subject in subjects]
            yield [eps, name, *(f"{one.success_rate:.0%}" for one in found)]
        keep = partial(_kept, study, rows, eps)
        radius, limits = float(Fraction(eps)), study.limits.get("members", {})
        by_hand = keep(
            "members", partial(summed_margins, study.specialists, data, radius, **limits)
        )
        yield [eps, "Summed member margins", "", "", by_hand]
        evaluated = (
            keep(n, partial(_broken, study, m, data, eps)) for n, m in study.systems.items()
        )
        yield [eps, "`evaluate`", *evaluated]


def _broken(study: Study, model: nn.Module, data: Data, eps: str) -> Tensor:
    return bl.evaluate(model, data, eps=eps, **study.limits.get("evaluate", {})).broken


def _kept(study: Study, rows: int, eps: str, name: str, fooled: Callable[[], Any]) -> str:
    """The share of rows fooled, which is worked out once."""
    path = study.folder / f"{name}-{rows}-rows-{float(Fraction(eps)):.4f}.txt"
    if not path.exists():
        path.write_text(f"{fooled().double().mean():.0%}")
    return path.read_text()
