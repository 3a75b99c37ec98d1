"""Run brinkline beside AutoAttack (pyautoattack, standard version) in one process.

Usage: python benchmarks/autoattack.py MODEL,DATA,NORM,EPS,FIRST:LAST ...

Each case is a model as on the command line, an .npz file, linf or l2, a radius and a range of
rows. Both sides get the same threads, and their standing rows are counted here, from their
examples. `@cases.txt` reads cases from a file, one a line.
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from harness import Measured, measure
from pyautoattack import AutoAttack
from torch import Tensor, nn

import brinkline as bl
from brinkline.inputs.data import read_data
from brinkline.inputs.loading import load_model
from brinkline.inputs.threat import read_norm, read_number


@dataclass
class Case:
    title: str
    model: nn.Module
    x: Tensor
    y: Tensor
    norm: str
    eps: float

    @classmethod
    def read(cls, text: str) -> "Case":
        spec, data, norm, eps, span = text.split(",")
        first, last = map(int, span.split(":"))
        x, y = read_data(Path(data), last, torch.float32, [])
        # Frozen weights are the faster way to run the peer.
        model = load_model(spec).eval().requires_grad_(False)
        title = f"{spec.rpartition(':')[2]} | {norm} {eps} | {span}"
        return cls(title, model, x[first:], y[first:], norm, read_number(eps, "eps"))

    def standing(self, examples: Tensor) -> int:
        allowed = read_norm(self.norm).size(examples - self.x) <= self.eps * (1 + 1e-4)
        allowed &= (examples == examples.clamp(0, 1)).flatten(1).all(1)
        right_clean, right = (self.model(x).argmax(1) == self.y for x in (self.x, examples))
        return int((right_clean & (right | ~allowed)).sum())


def clock() -> Callable[[], float]:
    """On one thread, processor time: other work on the machine disturbs it less."""
    return time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def run_brinkline(case: Case, seed: int) -> Measured[Tensor]:
    def evaluate() -> Tensor:
        options = {"norm": case.norm, "eps": case.eps, "seed": seed, "prove": False}
        return bl.evaluate(case.model, (case.x, case.y), **options).adversarial

    return measure(case.model, evaluate, clock())


def run_autoattack(case: Case, seed: int) -> Measured[Tensor]:
    norm = {"linf": "Linf", "l2": "L2"}[case.norm]
    peer = AutoAttack(case.model, norm=norm, eps=case.eps, version="standard", seed=seed)
    return measure(
        case.model, lambda: peer.run_standard_evaluation(case.x, case.y)[0].detach(), clock()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    print(f"brinkline / AutoAttack, on {arguments.threads} thread(s)\n")
    print("| Model | Threat | Rows | Standing | Passes | Seconds | Fewer passes | Less time |")
    print("|---" * 8 + "|")
    speedups = []
    for case in map(Case.read, arguments.cases):
        ours, theirs = run_brinkline(case, arguments.seed), run_autoattack(case, arguments.seed)
        speedups.append(theirs.seconds / ours.seconds)
        print(
            f"| {case.title} | {case.standing(ours.value)} / {case.standing(theirs.value)} "
            f"| {ours.passes:,} / {theirs.passes:,} | {ours.seconds:.1f} / {theirs.seconds:.0f} "
            f"| {theirs.passes / ours.passes:.0f}x | {speedups[-1]:.0f}x |",
            flush=True,
        )
    print(f"\nLess time, as a geometric mean: {statistics.geometric_mean(speedups):.0f}x")


if __name__ == "__main__":
    main()
