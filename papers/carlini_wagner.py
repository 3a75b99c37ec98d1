"""Reproduce "Towards Evaluating the Robustness of Neural Networks" (Carlini and Wagner 2017).

Trains the paper's networks, prints its tables beside ours, and draws OUT/digits.png. Networks and
finished runs are kept in OUT and used again; empty it to start afresh.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cw_gaps
import cw_grid
import cw_networks
import cw_tables
import torch
from cw_networks import Data, Recipe
from cw_trials import Subject


@dataclass(frozen=True)
class Size:
    mnist_epochs: int
    cifar_epochs: int
    half_epochs: int  # for the two networks of the transfer table
    rows: int
    more_rows: int  # for MNIST's average case and for transfer
    paper_descent: tuple[int, float]  # steps and rate, where the paper's own schedule is run
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    recipe: Recipe | None = None  # in place of the paper's


_QUICK_LIMITS = {
    "cw-l2": {"steps": 2, "searches": 4},
    "cw-l0": {"steps": 2, "searches": 2},
    "cw-linf": {"steps": 8},
    "jsma": {"gamma": 0.02},
    "lbfgs": {"steps": 1, "tolerance": 0.9},
    "bim-min": {"steps": 1},
}
SIZES = {
    "quick": Size(8, 8, 8, 1, 2, (2, 0.1), _QUICK_LIMITS, Recipe((4, 8, 32), rate=0.04)),
    "reduced": Size(4, 3, 2, rows=20, more_rows=100, paper_descent=(300, 0.04)),
    "full": Size(50, 50, 50, rows=1000, more_rows=1000, paper_descent=(10_000, 0.01)),
}


def made_up_images(channels: int) -> tuple[Data, Data]:
    """Ten noisy patterns, for a run that only shows that the script works."""
    generator = torch.Generator().manual_seed(0)
    patterns, y = torch.rand(10, channels, 16, 16, generator=generator), torch.arange(300) % 10
    x = 0.9 * patterns[y].round() + 0.1 * torch.rand(300, channels, 16, 16, generator=generator)
    x = (255 * x).round() / 255
    return (x[:256], y[:256]), (x[256:], y[256:])


def reproduce(mnist: tuple[Data, Data], cifar: tuple[Data, Data], size: Size, out: Path) -> None:
    def subject(name: str, recipe: Recipe, train: Data, test: Data, epochs: int, seed: int = 0):
        stem, recipe = f"{name}-{epochs}-epochs", size.recipe or recipe
        network = cw_networks.trained(recipe, train, epochs, out / f"{stem}.safetensors", seed)
        made = Subject(name, network, test, out / stem, size.limits)
        print(f"- {name}: {epochs} epochs, {made.right.double().mean():.1%} of test images right")
        return made

    (x, y), test = mnist
    digits = subject("mnist", cw_networks.MNIST, *mnist, size.mnist_epochs)
    objects = subject("cifar10", cw_networks.CIFAR10, *cifar, size.cifar_epochs)
    source, other = (
        subject(
            f"mnist-half{n}", cw_networks.MNIST, (x[n::2], y[n::2]), test, size.half_epochs, n + 1
        )
        for n in (0, 1)
    )
    rows, more = size.rows, size.more_rows
    title = f"MNIST: {rows} rows, {more} in the average case"
    cw_tables.show(title, cw_tables.distances(digits, 0, rows, more))
    cw_tables.show(f"CIFAR-10: {rows} rows", cw_tables.distances(objects, 1, rows, rows))
    cw_tables.show(f"Transfer: MNIST, {more} rows", cw_tables.transfer(source, other.network, more))
    cw_grid.draw(digits, out / "digits.png")
    steps, rate = size.paper_descent
    title = f"Objectives: MNIST, {rows} rows, 9 searches of {steps} steps at rate {rate}"
    cw_tables.show(title, cw_tables.objectives(digits, rows, steps, rate))
    cw_tables.show("JSMA-Z, average case", cw_gaps.jsma_z((digits, more), (objects, rows)))
    title = f"Largest leads found on the transfer table's source: {steps} steps"
    cw_tables.show(title, cw_gaps.largest_leads(source, steps))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mnist", "--cifar10"):
        parser.add_argument(name, nargs=2, type=Path, metavar=("TRAIN.npz", "TEST.npz"))
    parser.add_argument("--out", type=Path, required=True)
    sizes = parser.add_mutually_exclusive_group()
    for name, text in (
        ("full", "the paper's epochs and rows"),
        ("quick", "seconds, on made-up data"),
    ):
        sizes.add_argument(f"--{name}", dest="size", action="store_const", const=name, help=text)
    given = parser.parse_args(arguments)
    if given.size == "quick":
        mnist, cifar = made_up_images(1), made_up_images(3)
    elif given.mnist and given.cifar10:
        mnist, cifar = (
            tuple(map(cw_networks.read_images, p)) for p in (given.mnist, given.cifar10)
        )
    else:
        parser.error("give --mnist and --cifar10, or --quick")
    out = given.out / "quick" if given.size == "quick" else given.out
    out.mkdir(parents=True, exist_ok=True)
    reproduce(mnist, cifar, SIZES[given.size or "reduced"], out)


if __name__ == "__main__":
    main()
