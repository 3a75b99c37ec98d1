"""`square` in Linf beside that of torchattacks, and beside the bare cost of its queries.

python benchmarks/square.py MODEL DATA.npz --eps 2/255 [--queries 1000] [--rows 100]

The peer runs with the window sizes of AutoAttack, and with those rescaled to the budget.
"""

import time
from fractions import Fraction

import torch
import torchattacks
from harness import measure
from peers import distances, options, subject

import brinkline as bl


@torch.no_grad()
def main():
    parser = options(__doc__, rows=100)
    parser.add_argument("--eps", type=Fraction, required=True)
    parser.add_argument("--queries", type=int, default=1000)
    arguments = parser.parse_args()
    model, x, y = subject(arguments)
    eps, queries = float(arguments.eps), arguments.queries

    def ours(queries, **options):
        return bl.attack(model, (x, y), "square", eps=eps, queries=queries, **options).adversarial

    def peer(rescaled):
        return torchattacks.Square(model, "Linf", eps, queries, resc_schedule=rescaled)(x, y)

    def passes_alone():
        for _ in range(queries):
            model(x)
        return x

    ours(10)  # so that no import is timed
    print("| Attack | Fooled | Queries a row | Seconds |\n" + "|---" * 4 + "|")
    for name, attack in {
        "brinkline": lambda: ours(queries),
        "brinkline, a third of the queries": lambda: ours(queries // 3),
        "brinkline, screen=False": lambda: ours(queries, screen=False),
        "torchattacks": lambda: peer(False),
        "torchattacks, rescaled": lambda: peer(True),
        "the passes alone": passes_alone,
    }.items():
        done = measure(model, attack, time.process_time)
        fooled = int(distances(model, x, y, done.value, "linf").isfinite().sum())
        spent = f"{done.passes / len(x):.0f} | {done.seconds:.2f}"
        print(f"| {name} | {fooled} | {spent} |", flush=True)


if __name__ == "__main__":
    main()
