"""`bl.distance` beside the best smallest-change attacks of other libraries.

python benchmarks/distance.py MODEL DATA.npz [--norms l2 linf] [--rows 50]
"""

import math
from functools import partial

from peers import adversarial_library, distances, median, options, steady_measure, subject

import brinkline as bl


def peer_attacks() -> dict[str, dict[str, partial]]:
    """adversarial-library's attacks, at the lengths that their papers use."""
    library = adversarial_library()
    fmn = partial(library.fmn, steps=1000)
    return {
        "l2": {
            "ddn": partial(library.ddn, steps=1000, levels=None),
            "alma": partial(library.alma, init_lr_distance=0.1),
            "cw": partial(library.carlini_wagner_l2, max_iterations=1000),
        },
        "linf": {
            "fmn": partial(fmn, norm=math.inf, α_init=10),
            "pdpgd": partial(library.pdpgd, norm=math.inf),
        },
        "l1": {
            "fmn": partial(fmn, norm=1),
            "alma": partial(library.alma, distance="l1", init_lr_distance=0.5),
            "pdpgd": partial(library.pdpgd, norm=1),
        },
        "l0": {"sigma-zero": partial(library.sigma_zero)},
    }


def main() -> None:
    peers = peer_attacks()
    parser = options(__doc__, rows=50)
    parser.add_argument("--norms", nargs="+", choices=peers, default=list(peers))
    parser.add_argument("--peers", nargs="*", help="run only these; by default, all")
    arguments = parser.parse_args()
    model, x, y = subject(arguments)

    def report(norm, name, attack, ours=None):
        run = steady_measure(model, attack)
        found = distances(model, x, y, run.value, norm)
        matched = "" if ours is None else f"{int((ours <= found).sum())}"
        print(
            f"| {norm} | {name} | {int(found.isfinite().sum())}/{len(x)} | {median(found):.5g} "
            f"| {matched} | {run.passes // len(x):,} | {run.seconds:.2f} |",
            flush=True,
        )
        return found

    def our_examples(norm, effort):
        return bl.distance(model, (x, y), norm=norm, effort=effort).adversarial

    print("| Norm | Attack | Fooled | Median | Rows where ours is no larger | Passes | Seconds |")
    print("|---" * 7 + "|")
    for norm in arguments.norms:
        report(norm, "brinkline, quick", partial(our_examples, norm, "quick"))
        ours = report(norm, "brinkline", partial(our_examples, norm, "standard"))
        for name, attack in peers[norm].items():
            if arguments.peers is None or name in arguments.peers:
                report(norm, name, partial(attack, model, x.clone(), y), ours)


if __name__ == "__main__":
    main()
