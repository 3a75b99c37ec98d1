"""Each named attack, C&W aside, beside the libraries that have it, with the same settings.

python benchmarks/methods.py MODEL DATA.npz --eps 2/255 [--methods pgd jsma] [--rows 200]
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import foolbox
import numpy as np
import torch
import torch.nn.functional as F
import torchattacks
from art.attacks import evasion
from peers import (
    adversarial_library,
    distances,
    for_art,
    for_foolbox,
    median,
    options,
    steady_measure,
    subject,
)
from scipy.optimize import Bounds, minimize

import brinkline as bl


@dataclass
class Contest:
    method: str
    norm: str
    options: dict
    peers: dict[str, Callable] = field(default_factory=dict)  # each takes x and the classes
    share_of_rows: float = 1.0  # for peers that take one row at a time, or thousands of passes
    targeted: bool = False


def contests(model, example, eps: float) -> dict[str, Contest]:
    library, fooled, art = adversarial_library(), for_foolbox(model), for_art(model, example)

    def with_foolbox(attack, radius=eps):
        return lambda x, y: attack(fooled, x, y, epsilons=radius)[1]

    def with_art(attack):
        return lambda x, y: attack.generate(x.numpy(), np.eye(art.nb_classes)[y])

    def descents(steps, random):
        size = 2.5 * eps / steps
        return {
            "torchattacks": torchattacks.PGD(model, eps, size, steps, random),
            "foolbox": with_foolbox(
                foolbox.attacks.LinfPGD(abs_stepsize=size, steps=steps, random_start=random)
            ),
            "adv-lib": lambda x, y: library.pgd_linf(
                model, x, y, eps, steps=steps, random_init=random, absolute_step_size=size
            ),
        }

    def bisected_bim(x, y):
        """No library has this. adversarial-library's BIM takes a radius per row, so bisect that."""
        low, high, best = torch.zeros(len(x)), torch.ones(len(x)), x.clone()
        for _ in range(12):
            radius = (low + high) / 2
            found = library.pgd_linf(
                model, x, y, radius, steps=10, random_init=False, relative_step_size=0.25
            )
            won = distances(model, x, y, found, "linf").isfinite()
            best[won], high[won], low[~won] = found[won], radius[won], radius[~won]
        return best

    pairwise = torchattacks.JSMA(model)
    pairwise.set_mode_targeted_by_label(quiet=True)
    smallest_fgsm = evasion.FastGradientMethod(
        art, eps=32 * eps, eps_step=eps / 16, minimal=True, batch_size=128
    )
    saliency = evasion.SaliencyMapMethod(art, theta=1.0, gamma=0.1, batch_size=128, verbose=False)
    return {
        "fgsm": Contest("fgsm", "linf", {"eps": eps}, {
            "torchattacks": torchattacks.FGSM(model, eps),
            "foolbox": with_foolbox(foolbox.attacks.FGSM()),
            "passes": partial(checked_fgsm_passes, model),
        }),
        "bim": Contest("bim", "linf", {"eps": eps}, descents(10, False)),
        "pgd": Contest("pgd", "linf", {"eps": eps}, descents(40, True)),
        "deepfool": Contest("deepfool", "l2", {}, {
            "foolbox": with_foolbox(foolbox.attacks.L2DeepFoolAttack(), None),
            "adv-lib": partial(library.df, model),
        }),
        "fgsm-min": Contest("fgsm-min", "linf", {}, {"art": with_art(smallest_fgsm)}, 0.5),
        "bim-min": Contest("bim-min", "linf", {}, {"adv-lib, bisected": bisected_bim}, 0.5),
        "lbfgs": Contest("lbfgs", "l2", {}, {"scipy": partial(scipy_lbfgs, model)}, 0.05, True),
        "jsma-z": Contest("jsma", "l0", {"variant": "z"}, {"torchattacks": pairwise}, 0.02, True),
        "jsma-f": Contest("jsma", "l0", {"variant": "f"}, {"art": with_art(saliency)}, 0.25, True),
        "fmn": Contest("fmn", "l2", {}, {
            "adv-lib": partial(library.fmn, model, norm=2, steps=1000),
        }, 0.1),
    }  # fmt: skip


def checked_fgsm_passes(model, x, y):
    """What FGSM must ask of the model: the clean answers, one gradient, and a check."""
    for part, labels in zip(x.split(128), y.split(128), strict=True):
        with torch.no_grad():
            model(part), model(part)
        part = part.clone().requires_grad_()
        torch.autograd.grad(F.cross_entropy(model(part), labels), part)
    return x


def scipy_lbfgs(model, x, targets):
    """No PyTorch library has this attack. The paper's recipe, with SciPy's solver, row by row."""

    def objective(values, origin, target, c):
        point = torch.from_numpy(values).float().view_as(origin).requires_grad_()
        loss = c * (point - origin).square().sum() + F.cross_entropy(model(point), target)
        return loss.item(), torch.autograd.grad(loss, point)[0].double().flatten().numpy()

    best = x.clone()
    for row, (origin, target) in enumerate(zip(x.split(1), targets.split(1), strict=True)):
        low, high = 1e-3, 1e3
        for _ in range(8):
            c, start = (low * high) ** 0.5, origin.flatten().double().numpy()
            solved = minimize(
                objective, start, (origin, target, c), "L-BFGS-B", True,
                bounds=Bounds(0, 1), options={"maxiter": 30},
            )  # fmt: skip
            point = torch.from_numpy(solved.x).float().view_as(origin)
            if model(point).argmax(1) == target:
                best[row], low = point, c
            else:
                high = c
    return best


def run(name: str, contest: Contest, model, x, y) -> None:
    rows = max(round(contest.share_of_rows * len(x)), 1)
    x, y, classes = x[:rows], y[:rows], model(x[:1]).shape[1]
    targets = (y + 1 + torch.arange(rows) % (classes - 1)) % classes if contest.targeted else None

    def ours(_x, _classes):
        chosen = {"norm": contest.norm, "targets": targets, **contest.options}
        return bl.attack(model, (x, y), contest.method, **chosen).adversarial

    for library, attack in {"brinkline": ours, **contest.peers}.items():

        def call(attack=attack):
            return attack(x.clone(), y if targets is None else targets)

        done = steady_measure(model, call)
        found = distances(model, x, y, done.value, contest.norm, targets)
        size = "" if "eps" in contest.options else f"{median(found):.4g}"
        print(
            f"| {name} | {library} | {int(found.isfinite().sum())}/{rows} | {size} "
            f"| {done.passes / rows:,.0f} | {done.seconds:.3f} |",
            flush=True,
        )


def main() -> None:
    parser = options(__doc__, rows=200)
    parser.add_argument("--eps", type=Fraction, required=True, help="the Linf radius")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--peers", nargs="*", help="run only these; by default, all")
    arguments = parser.parse_args()
    model, x, y = subject(arguments)
    everything = contests(model, x, float(arguments.eps))
    print("| Attack | Library | Fooled | Median | Passes per row | Seconds |\n" + "|---" * 6 + "|")
    for name in arguments.methods or everything:
        contest = everything[name]
        if arguments.peers is not None:
            contest.peers = {key: p for key, p in contest.peers.items() if key in arguments.peers}
        run(name, contest, model, x, y)


if __name__ == "__main__":
    main()
