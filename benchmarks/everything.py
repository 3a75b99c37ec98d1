"""Time every feature, through Python and the command line, beside the bare cost of its passes.

Usage: python benchmarks/everything.py MODEL DATA.npz --eps 2/255 [--rows 1 2000] [--only NAME ...]

The bare cost is that of as many plain forward and backward passes through the user's own model,
with nothing around them. A ratio below 1 means that brinkline's passes are cheaper than plain ones.
The other scripts in this folder set single features beside other libraries.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import brinkline as bl
from brinkline.attacks.table import METHODS
from brinkline.inputs.data import read_data

_BATCH = 128
_SLOW = ("square", "spsa", "hopskipjump", "rays")  # thousands of passes a row
_NEEDS_MORE = ("accepted", "queries")  # timed as risk, and as evaluate by queries


@dataclass
class Feature:
    command: str
    options: dict[str, Any] = field(default_factory=dict)
    rows_divisor: int = 1  # a dear feature gets this many times fewer rows

    def flags(self) -> list[str]:
        given = {name: value for name, value in self.options.items() if name != "prove"}
        words = [word for name, value in given.items() for word in (f"--{name}", str(value))]
        return words + ["--no-prove"] * ("prove" in self.options)


def features(eps: str) -> dict[str, Feature]:
    listed = {
        "evaluate, attacks only": Feature("evaluate", {"eps": eps, "prove": False}),
        "evaluate": Feature("evaluate", {"eps": eps}),
        "evaluate, by queries": Feature("evaluate", {"eps": eps, "queries": 500}, 40),
        "certify": Feature("certify", {"eps": eps, "seconds": 0.2}, 40),
        "risk": Feature("risk", {"eps": eps, "threshold": 0.5}, 100),
    }
    for norm in ("linf", "l2", "l1", "l0"):
        listed[f"distance, {norm}"] = Feature("distance", {"norm": norm}, 20)
    for name, method in METHODS.items():
        options = {"method": name} | ({"eps": eps} if method.needs_radius else {})
        if name in _SLOW:
            listed[name] = Feature("attack", options | {"queries": 500}, 40)
        elif name not in _NEEDS_MORE:
            listed[name] = Feature("attack", options, 1 if method.needs_radius else 20)
    return listed


def price_of_passes(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """Seconds for one row forward, and for one row backward."""

    def fastest(with_gradient: bool) -> float:
        times = []
        for _ in range(7):
            rows, started = x.clone().requires_grad_(with_gradient), time.process_time()
            total = model(rows).sum()
            if with_gradient:
                total.backward()
            times.append(time.process_time() - started)
        return min(times) / len(x)

    return fastest(False), fastest(True) - fastest(False)


def command_seconds(words: list[str]) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run([sys.executable, "-m", "brinkline", *words], check=True, capture_output=True)
    return used() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2000])
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--no-command", action="store_true", help="time Python calls only")
    given = parser.parse_args()
    model = bl.load_model(given.model).eval().requires_grad_(False)
    x, y = read_data(given.data, max(given.rows), torch.float32, [])
    bl.evaluate(model, (x[:2], y[:2]), eps=given.eps)  # pays for torch's own start

    print(f"brinkline --help: {command_seconds(['--help']):.2f} s. All in processor seconds.\n")
    print("| Feature | Rows | Passes a row | Python | Over bare passes | Command, with report |")
    print("|---" * 6 + "|")
    for name, feature in features(given.eps).items():
        for most in given.rows if name in (given.only or [name]) else ():
            rows = max(1, most // feature.rows_divisor)
            forward, backward = price_of_passes(model, x[: min(rows, _BATCH)])
            started = time.process_time()
            cost = getattr(bl, feature.command)(model, (x[:rows], y[:rows]), **feature.options).cost
            seconds = time.process_time() - started
            bare = cost.forward_passes * forward + cost.backward_passes * backward
            cells = [name, f"{rows:,}", f"{cost.passes / rows:,.0f}", f"{seconds:.2f}"]
            cells += [f"{seconds / bare:.1f}x", ""]
            if not given.no_command:
                words = [feature.command, given.model, given.data, "--limit", str(rows)]
                with tempfile.TemporaryDirectory() as out:
                    cells[-1] = f"{command_seconds([*words, '--out', out, *feature.flags()]):.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
