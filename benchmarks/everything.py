"""Time every feature, through Python and the command line, beside the bare cost of its passes.

Usage: python benchmarks/everything.py MODEL DATA.npz --eps 2/255 [--rows 1 2000] [--only NAME ...]

MODEL is a torch net for images. The bare cost is that of as many plain forward and backward passes
through it, with nothing around them. A ratio below 1 means that brinkline's passes are cheaper than
plain ones. The other scripts in this folder set single features beside other libraries.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from features import Feature, Files, features
from harness import measure
from torch import Tensor, nn

import brinkline as bl
from brinkline.inputs.data import read_data

_BATCH = 128
_FEWEST_TO_TRAIN = 32


def price_of_passes(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """Seconds for one row forward, and for one row backward."""

    def fastest(with_gradient: bool) -> float:
        times = []
        for _ in range(7):
            rows, started = x.clone().requires_grad_(with_gradient), time.process_time()
            with torch.set_grad_enabled(with_gradient):
                total = model(rows).sum()
            if with_gradient:
                total.backward()
            times.append(time.process_time() - started)
        return min(times) / len(x)

    forward = fastest(False)
    return forward, fastest(True) - forward


def python_cells(feature: Feature, files: Files, rows: int) -> tuple[float, float, float | None]:
    """Passes, seconds, and the bare cost of those passes if they were a net's."""
    model = files.network if feature.model == "module" else getattr(files, feature.model)
    data = (files.x, files.y) if feature.data == "arrays" else getattr(files, feature.data)
    options, batch = feature.options | {"limit": rows}, files.x[: min(rows, _BATCH)]
    if feature.recipe:
        net = bl.load_model(files.module).requires_grad_()
        trained = measure(
            net,
            lambda: bl.train(feature.recipe, data, architecture=net, **options),
            time.process_time,
        )
        return (
            trained.passes,
            trained.seconds,
            trained.passes * sum(price_of_passes(net, batch)) / 2,
        )
    started = time.process_time()
    if feature.command == "compare":
        results = list(bl.compare({"a": model, "b": model}, data, **options).results.values())
    else:
        call = bl.certify_smoothed if feature.command == "smooth" else getattr(bl, feature.command)
        results = [call(model, data, **options)]
    seconds = time.process_time() - started
    forward = sum(result.cost.forward_passes for result in results)
    backward = sum(result.cost.backward_passes for result in results)
    # The work of these is in a solver, or on other nets.
    if feature.model == "forest" or options.get("method") in ("substitute", "transfer"):
        return forward + backward, seconds, None
    # Smoothing fills its batches with draws.
    prices = price_of_passes(files.network, files.x[:_BATCH] if "draws" in options else batch)
    return forward + backward, seconds, forward * prices[0] + backward * prices[1]


def command_cell(feature: Feature, files: Files, rows: int) -> float:
    model, data = getattr(files, feature.model), getattr(files, feature.data)
    words = [feature.command, *[model] * (1 + (feature.command == "compare")), data]
    if feature.recipe:
        words = ["train", feature.recipe, data]
    with tempfile.TemporaryDirectory() as out:
        return command_seconds([*words, f"--limit={rows}", f"--out={out}", *feature.flags()])


def command_seconds(words: list[str]) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    # As installed, with compiled bytecode.
    environment = {key: value for key, value in os.environ.items() if "BYTECODE" not in key}
    before, command = used(), [sys.executable, "-m", "brinkline", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return used() - before


def print_table(files: Files, given: argparse.Namespace) -> None:
    print(
        "| Feature | Rows | Passes a row | Python, seconds | Over bare passes | Command, seconds |"
    )
    print("|---" * 6 + "|")
    for name, feature in features(given.model, given.eps).items():
        if name not in (given.only or [name]):
            continue
        lines = []
        for most in given.rows:
            rows = max(_FEWEST_TO_TRAIN if feature.recipe else 1, most // feature.rows_divisor)
            passes, seconds, bare = python_cells(feature, files, rows)
            cells = [f"{rows:,}", f"{passes / rows:,.0f}", f"{seconds:.2f}"]
            cells.append(f"{seconds / bare:.1f}x" if bare else "-")
            cells.append("-" if given.no_command else f"{command_cell(feature, files, rows):.1f}")
            lines.append(cells)
        print(f"| {name} | {' | '.join(map(' / '.join, zip(*lines, strict=True)))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2000])
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--no-command", action="store_true", help="time Python calls only")
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # training this short says that it learned little
    x, y = read_data(given.data, max(*given.rows, _BATCH), torch.float32, [])
    with tempfile.TemporaryDirectory() as folder:
        files = Files(given.model, x, y, Path(folder))
        bl.evaluate(files.network, (x[:2], y[:2]), eps=given.eps)  # pays for torch's own start
        print(f"brinkline --help: {command_seconds(['--help']):.2f} s. All in processor seconds.\n")
        print_table(files, given)


if __name__ == "__main__":
    main()
