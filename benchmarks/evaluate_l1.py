"""`bl.evaluate` in L1 beside AutoAttack's L1 version.

python benchmarks/evaluate_l1.py MODEL DATA.npz --eps 4 [--rows 20]
"""

import argparse

import torch
from harness import measure
from peers import correct_rows, distances
from pyautoattack import AutoAttack

import brinkline as bl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--eps", type=float, required=True)
    parser.add_argument("--rows", type=int, default=20)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, x, y = correct_rows(arguments.model, arguments.data, arguments.rows)
    peer = AutoAttack(model, norm="L1", eps=arguments.eps, seed=0, device="cpu")
    attacks = {
        "brinkline": lambda: bl.evaluate(model, (x, y), norm="l1", eps=arguments.eps).adversarial,
        "AutoAttack": lambda: peer.run_standard_evaluation(x, y)[0],
    }
    print("| Attack | Standing | Passes per row | Seconds |\n" + "|---" * 4 + "|")
    for name, attack in attacks.items():
        run = measure(model, attack)
        standing = int(distances(model, x, y, run.value, "l1").isinf().sum())
        print(f"| {name} | {standing}/{len(x)} | {run.passes // len(x):,} | {run.seconds:.1f} |")


if __name__ == "__main__":
    main()
