"""Time cw-l2, cw-linf and cw-l0 beside the libraries that have them, untargeted, in one process."""

import time
from collections.abc import Callable
from functools import partial

import peers
import torch
from harness import measure
from torch import Tensor, nn

import brinkline as bl

NORMS = {"cw-l2": "l2", "cw-linf": "linf", "cw-l0": "l0-pixels"}


def rivals(method: str, model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Callable[[], object]]:
    """At their defaults, but for 1,000 steps in each of the 9 searches of the L2 attack."""
    import foolbox
    from art.attacks import evasion

    library = peers.adversarial_library()

    def art(kind: type) -> Callable[[], object]:
        # ART calls a Sequential's layers one by one, which would slip past the count of passes.
        attack = kind(peers.for_art(nn.Sequential(model), x), batch_size=len(x), verbose=False)

        def generate() -> Tensor:
            examples = torch.from_numpy(attack.generate(x.numpy(), y.numpy()))
            # Its trip through tanh moves every value by a trace, which is no change of its making.
            return torch.where((examples - x).abs() < 1e-5, x, examples)

        return generate

    if method == "cw-l2":
        attack, wrapped = (
            foolbox.attacks.L2CarliniWagnerAttack(steps=1000),
            peers.for_foolbox(model),
        )
        return {
            "Foolbox": partial(attack.run, wrapped, x, y),
            "adversarial-library": partial(
                library.carlini_wagner_l2, model, x, y, max_iterations=1000
            ),
        }
    if method == "cw-linf":
        return {
            "adversarial-library": partial(library.carlini_wagner_linf, model, x, y),
            "ART": art(evasion.CarliniLInfMethod),
        }
    return {"ART": art(evasion.CarliniL0Method)}


def compare(method: str, model: nn.Module, x: Tensor, y: Tensor, only: list[str] | None) -> None:
    def ours() -> Tensor:
        return bl.attack(model, (x, y), method).adversarial

    bl.attack(model, (x[:2], y[:2]), method, steps=2)  # pays for torch's lazy imports
    runs = rivals(method, model, x, y)
    runs = {name: runs[name] for name in only or runs if name in runs}
    our_seconds = None
    for name, run in {"brinkline": ours, **runs}.items():
        measured = measure(model, run, time.process_time)
        our_seconds = our_seconds or measured.seconds
        distance = peers.distances(model, x, y, measured.value, NORMS[method])
        print(
            f"| {method} | {name} | {distance.isfinite().float().mean():.0%} "
            f"| {peers.median(distance):.4g} | {measured.passes // len(x):,} "
            f"| {measured.seconds:.2f} | {measured.seconds / our_seconds:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = peers.options(__doc__, rows=50)
    parser.add_argument("--methods", nargs="+", choices=NORMS, default=list(NORMS))
    parser.add_argument("--peers", nargs="+", help="only these libraries")
    given = parser.parse_args()
    model, x, y = peers.subject(given)
    print("| Attack | Library | Fooled | Median | Passes per row | Seconds | Time over ours |")
    print("|---" * 7 + "|")
    for method in given.methods:
        compare(method, model, x, y, given.peers)


if __name__ == "__main__":
    main()
