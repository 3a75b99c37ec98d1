"""Exact answers on three tables, beside ART's attacks and its verifier.

python benchmarks/tables.py [cancer digits large] [--models forest] [--rows N] [--distances N]
"""

import argparse
import time
from functools import partial

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

import brinkline as bl

LARGE = {"n_informative": 15, "n_clusters_per_class": 3, "class_sep": 1.5, "random_state": 0}
# The table, the share of it that is held out, and the radius.
TABLES = {
    "cancer": (partial(load_breast_cancer, return_X_y=True), 0.3, 0.05),
    "digits": (partial(load_digits, return_X_y=True), 0.3, 0.05),
    "large": (partial(make_classification, 12_500, 40, **LARGE), 0.8, 0.02),
}
MODELS = {
    "logistic regression": LogisticRegression(C=10, max_iter=500),
    "forest, 30 trees": RandomForestClassifier(30, random_state=0),
    "forest, 100 trees": RandomForestClassifier(100, random_state=0),
    "boosting, 100 trees": GradientBoostingClassifier(random_state=0),
}
QUICK, REPEATS = 0.5, 5  # a run of fewer seconds is repeated, and the best time counts


def exact(model, x, y, eps, prove=True):
    result = bl.evaluate(model, (x, y), eps=eps, prove=prove)
    proved = f", {result.certified_accuracy:.1%} proved" if prove else ""
    return f"{result.robust_accuracy:.1%} standing{proved}"


def distances(model, x, y, norm):
    found = bl.distance(model, (x, y), norm=norm)
    return f"median {found.median:.4f}, {int(found.exact.sum())} of {len(found)} exact"


def peers(model, hop_skip_jump):
    from art.attacks.evasion import HopSkipJump, ProjectedGradientDescent
    from art.estimators.classification import SklearnClassifier
    from art.metrics import RobustnessVerificationTreeModelsCliqueMethod

    wrapped, one_hot = SklearnClassifier(model, clip_values=(0, 1)), np.eye(len(model.classes_))

    def standing(attack, x, y, eps):
        found = attack.generate(x.astype(np.float32), one_hot[y] if is_linear else None)
        fooled = (model.predict(found) != y) & (abs(found - x).max(1) <= eps + 1e-6)
        return f"{((model.predict(x) == y) & ~fooled).mean():.1%} standing"

    def pgd(x, y, eps):
        steps = {"eps_step": eps / 4, "max_iter": 10, "batch_size": len(x), "verbose": False}
        return standing(ProjectedGradientDescent(wrapped, eps=eps, **steps), x, y, eps)

    def cliques(x, y, eps):
        verifier = RobustnessVerificationTreeModelsCliqueMethod(wrapped, verbose=False)
        _, error = verifier.verify(x, one_hot[y], eps, nb_search_steps=1)
        return f"{1 - error:.1%} proved"

    if is_linear := isinstance(model, LogisticRegression):
        return {"ART PGD": pgd}
    queries = {"max_iter": 10, "max_eval": 300, "init_eval": 30, "verbose": False}
    hop = partial(standing, HopSkipJump(wrapped, norm=np.inf, batch_size=1024, **queries))
    return {"ART cliques": cliques} | ({"ART HopSkipJump": hop} if hop_skip_jump else {})


def show(name, run):
    seconds = []
    while len(seconds) < REPEATS and min(seconds, default=0) < QUICK:
        started = time.process_time()
        outcome = run()
        seconds.append(time.process_time() - started)
    print(f"  {name:<22}{outcome:<32}{min(seconds):.4f} s", flush=True)


def measure(model, x, y, eps, given):
    methods = {"evaluate": partial(exact, model)}
    methods["evaluate, prove=False"] = partial(exact, model, prove=False)
    methods |= {} if given.no_peers else peers(model, given.hop_skip_jump)
    for name, method in methods.items():
        method(x[:1], y[:1], eps)  # for the imports
        show(name, partial(method, x, y, eps))
    for norm in ("linf", "l2") if given.distances else ():
        rows = slice(given.distances)
        show(f"distance {norm}", partial(distances, model, x[rows], y[rows], norm))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["cancer"], help=", ".join(TABLES))
    parser.add_argument("--models", default="", help="only those with this in their name")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--hop-skip-jump", action="store_true", help="takes minutes")
    parser.add_argument("--distances", type=int, default=0, help="rows for bl.distance")
    given = parser.parse_args()
    for table in given.tables:
        load, held_out, eps = TABLES[table]
        x, y = load()
        x = MinMaxScaler(clip=True).fit_transform(x)
        x_fit, x, y_fit, y = train_test_split(x, y, test_size=held_out, random_state=0)
        x, y = x[: given.rows], y[: given.rows]
        for name, model in MODELS.items():
            if given.models in name:
                clean = model.fit(x_fit, y_fit).score(x, y)
                print(f"{table}, {name}: {clean:.1%} clean, {len(x)} rows, Linf {eps}")
                measure(model, x, y, eps, given)


if __name__ == "__main__":
    main()
