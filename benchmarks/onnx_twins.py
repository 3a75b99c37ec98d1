"""Evaluate each ONNX file of a folder beside its torch twin: verdicts and processor time.

python benchmarks/onnx_twins.py ZOO DATA

ZOO holds NAME.onnx, and zoo.py with a factory NAME for each. DATA holds mnist_test.npz and
cifar10_test.npz.
"""

import argparse
import time
from pathlib import Path

import brinkline as bl

_RADII = {"mnist": 0.1, "cifar10": 2 / 255}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--only", default="")
    given = parser.parse_args()
    print("| Model | Standing, torch | Standing, ONNX | Differ | torch | ONNX | Ratio |")
    for file in sorted(given.zoo.glob(f"{given.only}*.onnx")):
        kind = file.stem.partition("_")[0]
        data, options = given.data / f"{kind}_test.npz", {"eps": _RADII[kind], "prove": False}
        results, seconds = [], []
        for model in (f"{given.zoo}/zoo.py:{file.stem}", file):
            bl.attack(model, data, "fgsm", eps=0.01, limit=1)  # imports are not timed
            started = time.process_time()
            results.append(bl.evaluate(model, data, limit=given.rows, **options).broken)
            seconds.append(time.process_time() - started)
        own, other = results
        print(
            f"| {file.stem} | {(~own).sum()} | {(~other).sum()} | {(own != other).sum()} "
            f"| {seconds[0]:.1f} s | {seconds[1]:.1f} s | {seconds[1] / seconds[0]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
