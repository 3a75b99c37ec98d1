"""Reproduce the break of defensive distillation (Carlini and Wagner 2017, section VIII).

Trains a plain net and distilled ones, prints how each attack fares, and draws OUT/temperature.png.
Networks and brinkline's finished runs are kept in OUT and used again.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cw_networks
import textbook_attacks as textbook
import torch
from carlini_wagner import made_up_images
from cw_networks import Data
from cw_tables import Line, show
from cw_trials import Subject
from matplotlib.figure import Figure
from torch import Tensor

import brinkline as bl

EPS = 0.3
GAMMA = 112 / 784  # the share of pixels that the defence's authors let JSMA change


@dataclass(frozen=True)
class Size:
    temperatures: tuple[int, ...]  # the last is attacked in every way
    rows: int
    evaluated: int  # rows for `evaluate`
    training: dict[str, Any]
    lbfgs: tuple[int, int]  # steps and searches
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)


_PAPERS_NET = partial(cw_networks.build, cw_networks.MNIST, torch.zeros(1, 28, 28))
_QUICK_LIMITS = {"cw-l0": {"steps": 10, "searches": 3}, "lbfgs": {"steps": 3, "tolerance": 0.9}}
SIZES = {
    "quick": Size(
        (1, 100), 2, 20, {"epochs": 4, "batch_size": 32, "rate": 0.03}, (5, 2), _QUICK_LIMITS
    ),
    "reduced": Size((1, 10, 40, 100), 50, 1000, {}, (30, 4)),
    "full": Size(
        (1, *range(5, 101, 5)), 1000, 10_000, {"epochs": 50, "architecture": _PAPERS_NET}, (1000, 9)
    ),
}


def outcomes(subject: Subject, size: Size) -> Iterator[tuple[str, Tensor]]:
    """Each attack's distances. All but FGSM head for one random wrong class."""
    net, (x, y) = subject.network, subject.rows(size.rows)
    targets = _random_targets(y)

    def ours(method: str, **options: Any) -> Tensor:
        return subject.attack((x, y), method, targets=targets, **options).distance

    yield f"FGSM at {EPS}, textbook", textbook.fgsm(net, x, y, EPS)
    yield "JSMA-F (L0), textbook", textbook.jsma(net, x, targets, GAMMA)
    yield "L-BFGS (L2), textbook", textbook.lbfgs(net, x, targets, *size.lbfgs)
    yield f"`fgsm` at {EPS}", subject.attack((x, y), "fgsm", eps=EPS).distance
    yield "`jsma`, variant f", ours("jsma", variant="f", gamma=GAMMA)
    for method in ("lbfgs", "cw-l0", "cw-l2", "cw-linf"):
        yield f"`{method}`", ours(method)


def attacks(plain: Subject, distilled: Subject, size: Size) -> Iterator[Line]:
    yield "Attack", "Plain: success", "Mean distance", "Distilled: success", "Mean distance"
    for (name, first), (_, second) in zip(
        *(outcomes(s, size) for s in (plain, distilled)), strict=True
    ):
        yield name, *_cells(first), *_cells(second)


def temperatures(subjects: dict[int, Subject], rows: int, picture: Path) -> Iterator[Line]:
    yield (
        "Temperature",
        "Clean accuracy",
        "Mean L1 norm of the logits",
        "`cw-l2` success",
        "Mean L2",
    )
    distances = []
    for temperature, subject in subjects.items():
        x, y = subject.rows(rows)
        distance = subject.attack((x, y), "cw-l2", targets=_random_targets(y)).distance
        distances.append(distance[distance.isfinite()])
        right, norm = subject.right.double().mean(), subject.network(x).abs().sum(1).mean()
        yield str(temperature), f"{right:.1%}", f"{norm:.0f}", *_cells(distance)
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes, errors = figure.subplots(), [1.96 * float(d.std()) / len(d) ** 0.5 for d in distances]
    axes.errorbar(list(subjects), [float(d.mean()) for d in distances], errors, fmt="o-", capsize=3)
    axes.set(xlabel="Distillation temperature", ylabel="Mean L2, with 95% interval", ylim=(0, None))
    figure.savefig(picture, dpi=90)


def _random_targets(y: Tensor) -> Tensor:
    return (y + torch.randint(1, 10, y.shape, generator=torch.Generator().manual_seed(0))) % 10


def _cells(distance: Tensor) -> tuple[str, str]:
    success = distance.isfinite()
    mean = f"{distance[success].mean():.3g}" if success.any() else ""
    return f"{100 * success.double().mean():.3g}%", mean


def reproduce(train: Data, test: Data, size: Size, out: Path) -> None:
    def subject(name: str, recipe: str, **options: Any) -> Subject:
        network = bl.train(recipe, train, out=out / name, **size.training, **options)
        return Subject(name, network, test, out / f"{name}-runs", size.limits)

    plain = subject("plain", "standard")
    distilled = {t: subject(f"t{t}", "distillation", temperature=t) for t in size.temperatures}
    hottest = distilled[size.temperatures[-1]]
    show(f"Attacks: {size.rows} rows", attacks(plain, hottest, size))
    show("Temperature", temperatures(distilled, size.rows, out / "temperature.png"))
    result = bl.evaluate(hottest.network, test, eps=EPS, limit=size.evaluated, prove=False)
    print(f"\n`evaluate` at {EPS} leaves {result.robust_accuracy:.1%} of {len(result)} rows.")
    for finding in result.findings:
        print(f"- {finding.kind}: {finding.message}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", nargs=2, type=Path, metavar=("TRAIN.npz", "TEST.npz"))
    parser.add_argument("--out", type=Path, required=True)
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--full", action="store_true", help="the paper's net, epochs and rows")
    sizes.add_argument("--quick", action="store_true", help="seconds, on made-up data")
    given = parser.parse_args(arguments)
    if not (given.quick or given.mnist):
        parser.error("give --mnist, or --quick")
    name = "quick" if given.quick else "full" if given.full else "reduced"
    data = made_up_images(1) if given.quick else map(cw_networks.read_images, given.mnist)
    reproduce(*data, SIZES[name], given.out / name)


if __name__ == "__main__":
    main()
