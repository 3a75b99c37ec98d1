"""Train each recipe with its defaults, and see what the default evaluation leaves of it.

Usage: python benchmarks/recipes.py TRAIN.npz TEST.npz --eps 0.3 --limit 10000
"""

import argparse
import time

import torch

import brinkline as bl

CASES = {
    "standard": {},
    "pca": {},
    "binarisation": {},
    "squeezing": {},
    **{f"adversarial {m}": {"method": m} for m in ("pgd", "fgsm", "fast", "cascade", "trades")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--eps", required=True)
    parser.add_argument("--limit", type=int, help="training rows")
    parser.add_argument("--rows", type=int, default=200, help="test rows to attack")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    torch.set_num_threads(1)
    print("| Recipe | CPU seconds | Clean | Under FGSM | Under `evaluate` | Findings |")
    print("|---|---|---|---|---|---|")
    for name in given.cases:
        started, threat = time.process_time(), {"eps": given.eps, "limit": given.rows}
        net = bl.train(
            name.split()[0], given.train, eps=given.eps, limit=given.limit, **CASES[name]
        )
        seconds = time.process_time() - started
        weak = 1 - bl.attack(net, given.test, "fgsm", **threat).success_rate
        result = bl.evaluate(net, given.test, prove=False, **threat)
        shares = (result.clean_accuracy, weak, result.robust_accuracy)
        kinds = ", ".join(found.kind for found in result.findings if found.kind != "input")
        cells = [name, f"{seconds:.0f}", *(f"{share:.1%}" for share in shares), kinds]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
