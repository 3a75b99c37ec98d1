"""Reproduce the black-box attacks of Papernot et al. (2016, 2017) on MNIST.

python papers/black_box.py --mnist FOLDER [--size quick|full]

FOLDER holds mnist_train.npz and mnist_test.npz. The quick size uses the demo's digits instead.
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from bb_service import served
from cw_networks import read_images
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import brinkline as bl
from brinkline.defences import BitDepth
from brinkline.demo import assets

EPS = 0.3
TABLES = ("service", "transfer", "masked")


@dataclass(frozen=True)
class Size:
    seeds: int
    budgets: tuple[int, ...]  # of queries to train the substitute on; all digits meet the last
    digits: int  # that the other runs attack
    fitted_rows: int  # for each model of the matrix
    epochs: int
    options: dict


SIZES = {
    "quick": Size(60, (300,), 20, 100, 1, {"rounds": 1, "architecture": "mlp", "steps": 2}),
    "full": Size(150, (250, 800, 2400, 6400), 500, 5000, 2, {}),
}


def table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def first(data, rows):
    return tuple(part[:rows] for part in data)


def substitute(model, data, seeds, size, budget):
    options = {"seeds": seeds, "training_queries": budget, **size.options}
    return bl.attack(model, data, "substitute", eps=EPS, **options)


def success_against_queries(net, test, seeds, size):
    @torch.no_grad()
    def labels(rows):
        return net(torch.from_numpy(rows)).argmax(1)

    with served(labels) as server, tempfile.TemporaryDirectory() as answers:
        service = bl.RemoteModel(server.address, answers=answers)
        for budget in size.budgets:
            data = test if budget == size.budgets[-1] else first(test, size.digits)
            server.answered = 0
            found = substitute(service, data, seeds, size, budget)
            right = found.distance > 0
            # Scoring asks about each clean digit, and about one example for each right one.
            trained_on = server.answered - len(found) - int(right.sum())
            shares = found.success_rate, found.success[right].float().mean()
            yield f"{trained_on:,}", f"{len(found):,}", *(f"{share:.1%}" for share in shares)


def families(train, size):
    x, y = first(train, size.fitted_rows)
    estimators = {
        "LR": LogisticRegression(C=0.1, max_iter=300),
        "SVM": LinearSVC(C=0.01),
        "Tree": DecisionTreeClassifier(random_state=0),
        "kNN": KNeighborsClassifier(1),
    }
    net = bl.train("standard", (x, y), architecture="mlp", epochs=5 * size.epochs)
    return {"DNN": net} | {name: one.fit(x.flatten(1), y) for name, one in estimators.items()}


def transfer_matrix(models, data):
    """One gradient step on the source, or on its smooth twin if it has no gradients."""
    errors = (bl.attack(one, data, "queries", eps=0).success_rate for one in models.values())
    yield "None", *(f"{error:.1%}" for error in errors)
    for name, source in models.items():
        options = {"eps": EPS, "sources": source, "steps": 1}
        found = (bl.attack(target, data, "transfer", **options) for target in models.values())
        yield name, *(f"{one.success_rate:.1%}" for one in found)


def masked_model(net, data, seeds, size):
    masked = nn.Sequential(BitDepth(3), net)
    yield "None", f"{bl.attack(masked, data, 'fgsm', eps=0).success_rate:.1%}"
    for method in ("fgsm", "bim"):
        found = bl.attack(masked, data, method, eps=EPS)
        yield f"{method.upper()} on its own gradients", f"{found.success_rate:.1%}"
    found = substitute(lambda x: masked(x).argmax(1), data, seeds, size, size.budgets[-1])
    yield "Substitute, from its labels", f"{found.success_rate:.1%}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--mnist", type=Path, help="needed for the full size")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--budgets", nargs="+", type=int, help="in place of the size's own")
    parser.add_argument("--limit", type=int, help="attack no more digits than this")
    arguments = parser.parse_args(argv)
    size = SIZES[arguments.size]
    size = replace(size, budgets=tuple(arguments.budgets or size.budgets))
    if arguments.size == "quick":
        train = read_images(assets.DIGITS)
        test, net = tuple(part[-size.seeds - size.digits :] for part in train), assets.undefended()
    elif arguments.mnist is None:
        parser.error("the full size needs --mnist")
    else:
        train, test = (read_images(arguments.mnist / f"mnist_{s}.npz") for s in ("train", "test"))
        net = bl.train("standard", train, architecture="medium", epochs=size.epochs)
    seeds, test = test[0][: size.seeds], tuple(part[size.seeds :] for part in test)
    test = first(test, arguments.limit)
    sample = first(test, size.digits)

    if "service" in arguments.tables:
        header = "Queries before scoring", "Digits", "Misclassified", "Of those right when clean"
        rows = success_against_queries(net, test, seeds, size)
        table("Substitute attack on a service that returns labels", header, rows)
    if "transfer" in arguments.tables:
        models = families(train, size)
        table("Error under transfer", ("Source", *models), transfer_matrix(models, sample))
    if "masked" in arguments.tables:
        rows = masked_model(net, sample, seeds, size)
        table("The same net behind 3-bit rounding", ("Attack", "Misclassified"), rows)


if __name__ == "__main__":
    main()
