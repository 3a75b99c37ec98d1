"""Reproduce the ensemble of specialists (Abbasi and Gagné 2017; Abbasi et al. 2020).

Trains the networks, prints the tables and draws OUT/fooling.png. Networks and finished attacks are
kept in OUT and used again; empty it to start afresh.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cw_tables
import sp_tables
import torch
from cw_networks import Data, read_images
from matplotlib.figure import Figure
from sp_systems import Study


@dataclass(frozen=True)
class Size:
    architecture: str
    epochs: dict[str, int]
    black_rows: int
    gray_rows: int
    white_rows: int
    radii: int = 2  # how many of the white-box ones
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)


_QUICK_LIMITS = {
    "cw-l2": {"steps": 4, "searches": 4, "candidates": 1},
    "pgd": {"steps": 2},
    "evaluate": {"effort": "quick"},
    "members": {"steps": 2},
}
SIZES = {
    "quick": Size("mlp", {"MNIST": 8}, 12, 4, 3, 1, _QUICK_LIMITS),
    "reduced": Size("small", {"MNIST": 1, "CIFAR-10": 3}, 500, gray_rows=100, white_rows=30),
    "full": Size("medium", {"MNIST": 20, "CIFAR-10": 50}, 10_000, gray_rows=100, white_rows=1000),
}
# In Linf: for the black-box FGSM, then a small and the usual one for the white-box attacks.
_RADII = {"MNIST": ("0.2", "0.1", "0.3"), "CIFAR-10": ("8/255", "2/255", "8/255")}
_CLASSES = {"CIFAR-10": "plane car bird cat deer dog frog horse ship truck"}


def made_up_rows() -> tuple[Data, Data]:
    """Three noisy patterns, for a run that only shows that the script works."""
    generator, y = torch.Generator().manual_seed(0), torch.arange(120) % 3
    x = 0.3 * torch.rand(3, 12, generator=generator)[y]
    x += 0.3 + 0.05 * torch.rand(x.shape, generator=generator)
    return (x[:100], y[:100]), (x[100:], y[100:])


def draw(studies: list[Study], path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(studies), 3.9), layout="constrained")
    for axes, study in zip(
        figure.subplots(1, len(studies), squeeze=False)[0], studies, strict=True
    ):
        fooling = study.specialists.fooling
        names = _CLASSES.get(study.title, "").split() or [str(k) for k in range(len(fooling))]
        axes.imshow(fooling.numpy(), cmap="Blues", vmin=0, vmax=1)
        axes.set(title=f"{study.title}, in % of each row", xlabel="Fooled into", ylabel="Label")
        axes.set_xticks(range(len(names)), names, rotation=90 if len(names[0]) > 1 else 0)
        axes.set_yticks(range(len(names)), names)
        for row, column in (fooling >= 0.05).nonzero().tolist():
            share = float(fooling[row, column])
            colour = "white" if share > 0.55 else "black"
            axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", color=colour)
    figure.savefig(path, dpi=80)


def reproduce(data: dict[str, tuple[Data, Data]], size: Size, out: Path) -> None:
    studies = []
    for title, (train, test) in data.items():
        epochs, (black, *white) = size.epochs[title], _RADII[title]
        folder = out / f"{title.lower().replace('-', '')}-{size.architecture}-{epochs}-epochs"
        study = Study(title, train, test, size.architecture, epochs, folder, size.limits)
        studies.append(study)
        draw(studies, out / "fooling.png")
        members = len(study.specialists.subsets)
        print(f"\n{title}: {size.architecture} nets, epochs: {epochs}, members: {members}")
        for name, rows, table in (
            ("black box", size.black_rows, sp_tables.black_box(study, size.black_rows, black)),
            (
                "white box",
                size.white_rows,
                sp_tables.white_box(study, size.white_rows, white[-size.radii :]),
            ),
            ("gray box", size.gray_rows, sp_tables.gray_box(study, size.gray_rows)),
        ):
            cw_tables.show(f"{title}, {name}: {rows} rows", table)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mnist", "--cifar10"):
        parser.add_argument(name, nargs=2, type=Path, metavar=("TRAIN.npz", "TEST.npz"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", choices=SIZES, default="reduced", help="quick needs no data")
    given = parser.parse_args(arguments)
    files = {"MNIST": given.mnist, "CIFAR-10": given.cifar10}
    if given.size == "quick":
        data, out = {"MNIST": made_up_rows()}, given.out / "quick"
    elif any(files.values()):
        data = {title: tuple(map(read_images, pair)) for title, pair in files.items() if pair}
        out = given.out
    else:
        parser.error("give --mnist or --cifar10, or --size quick")
    out.mkdir(parents=True, exist_ok=True)
    reproduce(data, SIZES[given.size], out)


if __name__ == "__main__":
    main()
