"""Label-only `bl.distance` beside the decision-based attacks of Foolbox and ART.

python benchmarks/label_only.py MODEL DATA.npz [--norms l2 linf] [--queries 1000 5000] [--rows 20]

A peer has no budget, so it is stopped once it has spent one, and is credited with the closest
fooling point that it ever asked about. Where it takes a start, it gets the nearest row of another
class for free. The time that this bookkeeping takes is not counted against it.
"""

import tempfile
import time
from contextlib import chdir, suppress

import numpy as np
import torch
from peers import distances, for_art, for_foolbox, median, options, subject
from torch import nn

import brinkline as bl
from brinkline.core.norms import NORMS


class Spent(Exception):
    pass


class Watched(nn.Module):
    """For calls that hold each of the rows `x` in turn. Notes the distances at each budget."""

    def __init__(self, model, x, y, norm, budgets):
        super().__init__()
        self.model, self.x, self.y, self.norm, self.budgets = model, x, y, NORMS[norm], budgets
        self.closest, self.noted = torch.full((len(x),), torch.inf), []
        self.asked, self.started = None, 0.0

    def run(self, attack):
        self.asked, self.started = 0, time.process_time()
        with suppress(Spent):
            attack()
        last = self.closest, time.process_time() - self.started
        return self.noted + [last] * (len(self.budgets) - len(self.noted))

    @torch.no_grad()
    def forward(self, points):
        if self.asked == 0:
            self.started = time.process_time()  # a set-up for each row would be unfair to ART
        points = points.float()
        scores = self.model(points)
        if self.asked is None:
            return scores
        paused, rows = time.process_time(), len(self.x)
        changes = points.unflatten(0, (-1, rows)) - self.x
        allowed = (points.flatten(1).amin(1) >= 0) & (points.flatten(1).amax(1) <= 1)
        fooled = (scores.argmax(1).view(-1, rows) != self.y) & allowed.view(-1, rows)
        sizes = self.norm.size(changes.flatten(0, 1)).view(-1, rows)
        self.closest = self.closest.minimum(sizes.masked_fill(~fooled, torch.inf).amin(0))
        self.asked += len(sizes)
        self.started += time.process_time() - paused
        while self.asked >= self.budgets[len(self.noted)]:
            self.noted.append((self.closest, time.process_time() - self.started))
            if len(self.noted) == len(self.budgets):
                raise Spent
        return scores


def foolbox_attacks(norm):
    from foolbox import attacks

    def hop(probes):
        return attacks.HopSkipJumpAttack(constraint=norm, initial_gradient_eval_steps=probes)

    found = {"HopSkipJump": hop(100), "HopSkipJump, 20 probes": hop(20)}
    return found | ({"Boundary": attacks.BoundaryAttack()} if norm == "l2" else {})


def art_attacks(norm):
    from art.attacks import evasion

    np.mat = np.asmatrix  # noqa: NPY201 (GeoDA needs this name, which NumPy 2 dropped)
    order, quiet = 2 if norm == "l2" else np.inf, {"verbose": False}
    found = {
        "HopSkipJump": lambda net: evasion.HopSkipJump(net, norm=order, **quiet),
        "GeoDA": lambda net: evasion.GeoDA(net, norm=order, **quiet),
    }
    only_l2 = {
        "Boundary": lambda net: evasion.BoundaryAttack(net, targeted=False, **quiet),
        "Sign-OPT": lambda net: evasion.SignOPTAttack(net, targeted=False, **quiet),
    }
    return found | (only_l2 if norm == "l2" else {})


def run_foolbox(attack, model, x, y, starts, norm, budgets):
    watched = Watched(model, x, y, norm, budgets).eval()
    wrapped = for_foolbox(watched)
    return watched.run(lambda: attack.run(wrapped, x, y, starting_points=starts))


def run_art(build, model, x, y, starts, norm, budgets):
    """ART attacks one row after another."""

    def one(x, y, start):
        watched = Watched(model, x, y, norm, budgets).eval()
        attack = build(for_art(watched, x))
        return watched.run(lambda: attack.generate(x.numpy(), y.numpy(), x_adv_init=start.numpy()))

    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # GeoDA writes a file
        rows = list(map(one, x.split(1), y.split(1), starts.split(1)))
    return [
        (torch.cat([found for found, _ in noted]), sum(seconds for _, seconds in noted))
        for noted in zip(*rows, strict=True)
    ]


def run_ours(model, x, y, norm, budget):
    started = time.process_time()
    found = bl.distance(lambda x: model(x).argmax(1), (x, y), norm=norm, queries=budget)
    seconds = time.process_time() - started
    return distances(model, x, y, found.adversarial, norm), seconds


def main():
    parser = options(__doc__, rows=20)
    parser.add_argument("--norms", nargs="+", choices=["l2", "linf"], default=["l2", "linf"])
    parser.add_argument("--queries", nargs="+", type=int, default=[1000, 5000])
    parser.add_argument("--peers", nargs="*", help="run those whose name holds one of these")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    model, x, y = subject(arguments)
    budgets = sorted(arguments.queries)
    apart = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(y[:, None] == y, torch.inf)
    starts = x[apart.argmin(1)]
    run_ours(model, x, y, "l2", 50)  # so that no import is timed

    def report(norm, name, runs):
        cells = (f"{median(found):.4g} | {seconds:.2f}" for found, seconds in runs)
        print(f"| {norm} | {name} | {' | '.join(cells)} |", flush=True)

    print("| Norm | Attack |", *(f"Median at {budget:,} | Seconds |" for budget in budgets))
    print("|---" * (2 + 2 * len(budgets)) + "|")
    for norm in arguments.norms:
        report(norm, "brinkline", [run_ours(model, x, y, norm, budget) for budget in budgets])
        fewer = [run_ours(model, x, y, norm, budget // 3) for budget in budgets]
        report(norm, "brinkline, a third of the queries", fewer)
        for library, run, attacks in (
            ("Foolbox", run_foolbox, foolbox_attacks(norm)),
            ("ART", run_art, art_attacks(norm)),
        ):
            for name, attack in attacks.items():
                name = f"{library} {name}"
                if arguments.peers is None or any(part in name for part in arguments.peers):
                    report(norm, name, run(attack, model, x, y, starts, norm, budgets))


if __name__ == "__main__":
    main()
