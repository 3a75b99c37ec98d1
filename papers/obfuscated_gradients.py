"""Reproduce "Obfuscated Gradients Give a False Sense of Security" (Athalye et al. 2018).

Trains each defence on a small network, and prints the paper's Table 1 beside plain PGD, the paper's
attack written by hand, and `bl.evaluate`. Networks and finished cells are kept in OUT and used
again; empty it to start afresh.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from carlini_wagner import made_up_images
from cw_networks import read_images
from cw_tables import Line, show
from og_cases import CASES
from og_cells import Cell, Cells
from og_networks import Images, Lab, Size

SIZES = {
    "quick": Size(4, 2, 2, 2, 2, 2, (2, 1), 1, 20, (), 1, most_steps=2, effort="quick"),
    "reduced": Size(5, 200, 50, 40, 100, 3000, (4, 50), crops=10, patches=5000),
    "full": Size(30, 1000, 1000, 1000, 200, 50_000, (10, 200), crops=30, patches=100_000),
}


def percent(cell: Cell) -> str:
    doubt = "" if cell.get("trustworthy", True) else " (marked as untrusted)"
    return f"{cell['accuracy']:.1%}{doubt}"


def table(chosen: dict[str, Cells]) -> Iterator[Line]:
    yield ["Defence", "Bound", "Rows", "Clean", "Plain PGD", "By hand", "Automatic", "Paper"]
    for name, cells in chosen.items():
        (title, paper, _), ball = CASES[name], cells.case.ball
        clean, pgd = cells.clean(), cells.plain_pgd()
        yield [
            *(title, f"{ball.norm.title()} {ball.eps:.3g}", str(len(cells.case.data[1]))),
            *(percent(clean), "no gradient" if pgd is None else percent(pgd)),
            percent(min(cells.by_hand().values(), key=lambda cell: cell["accuracy"])),
            *(percent(cells.automatic()), paper),
        ]


def attacks_by_hand(cells: Cells) -> Iterator[Line]:
    yield ["Attack", "Accuracy"]
    for name, cell in cells.by_hand().items():
        yield [name, percent(cell)]


def reproduce(lab: Lab, names: list[str]) -> None:
    chosen = {name: Cells(CASES[name][2](lab), lab.size, lab.folder / name) for name in names}
    show("Accuracy under attack", table(chosen))
    if "defense-gan" in chosen:
        show("Defense-GAN by hand", attacks_by_hand(chosen["defense-gan"]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mnist", "--cifar10"):
        parser.add_argument(name, nargs=2, type=Path, metavar=("TRAIN.npz", "TEST.npz"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="defences")
    sizes = parser.add_mutually_exclusive_group()
    for name, text in (("full", "longer training, 1,000 rows"), ("quick", "seconds, made-up data")):
        sizes.add_argument(f"--{name}", dest="size", action="store_const", const=name, help=text)
    given = parser.parse_args(arguments)
    if given.size == "quick":
        mnist, cifar = (Images(*made_up_images(channels)).halved() for channels in (1, 3))
    elif given.mnist and given.cifar10:
        mnist, cifar = (Images(*map(read_images, pair)) for pair in (given.mnist, given.cifar10))
    else:
        parser.error("give --mnist and --cifar10, or --quick")
    size = given.size or "reduced"
    (given.out / size).mkdir(parents=True, exist_ok=True)
    reproduce(Lab(mnist, cifar, SIZES[size], given.out / size), given.only)


if __name__ == "__main__":
    main()
