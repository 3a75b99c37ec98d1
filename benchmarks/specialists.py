"""Time 21 small nets as one wide net, and in turn. Weights do not matter, so none is trained."""

import time
from functools import partial

import torch

import brinkline as bl
from brinkline.defences import Specialists
from brinkline.defences.members import InTurn
from brinkline.defences.specialists import class_subsets
from brinkline.training.architectures import ARCHITECTURES
from brinkline.training.widening import widened


def least_seconds(work, repeats):
    times = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    torch.manual_seed(0)
    x, y = torch.rand(256, 1, 28, 28), torch.arange(256) % 10
    subsets = class_subsets(torch.rand(10, 10) ** 4)
    in_turn = InTurn([ARCHITECTURES["small"](x, 10) for _ in subsets])
    models = [
        Specialists(members, subsets).eval() for members in (in_turn, widened(in_turn, x[:4]))
    ]
    print(f"| {len(subsets)} members | Rows | In turn, ms | Wide, ms |\n|---|---|---|---|")

    def classify(model, rows):
        with torch.no_grad():
            model(x[:rows])

    def attack(model, rows):
        bl.attack(model, (x[:rows], y[:rows]), "accepted", eps=1e-3, steps=10, candidates=1)

    for name, work, repeats, sizes in (
        ("Classify", classify, 5, (1, 16, 256)),
        ("`accepted`, 10 steps", attack, 2, (4, 64)),
    ):
        for rows in sizes:
            times = (least_seconds(partial(work, model, rows), repeats) for model in models)
            print(f"| {name} | {rows} | {' | '.join(f'{1000 * t:.0f}' for t in times)} |")


if __name__ == "__main__":
    main()
