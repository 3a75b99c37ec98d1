"""`bl.evaluate` in L1 beside AutoAttack's L1 version.

python benchmarks/evaluate_l1.py MODEL DATA.npz --eps 4 [--rows 20]
"""

import time

from harness import measure
from peers import distances, options, subject
from pyautoattack import AutoAttack

import brinkline as bl


def main() -> None:
    parser = options(__doc__, rows=20)
    parser.add_argument("--eps", type=float, required=True)
    arguments = parser.parse_args()
    model, x, y = subject(arguments)
    peer = AutoAttack(model, norm="L1", eps=arguments.eps, seed=0, device="cpu")
    attacks = {
        "brinkline": lambda: bl.evaluate(model, (x, y), norm="l1", eps=arguments.eps).adversarial,
        "AutoAttack": lambda: peer.run_standard_evaluation(x, y)[0],
    }
    print("| Attack | Standing | Passes per row | Seconds |\n" + "|---" * 4 + "|")
    for name, attack in attacks.items():
        run = measure(model, attack, time.process_time)
        standing = int(distances(model, x, y, run.value, "l1").isinf().sum())
        print(f"| {name} | {standing}/{len(x)} | {run.passes // len(x):,} | {run.seconds:.1f} |")


if __name__ == "__main__":
    main()
