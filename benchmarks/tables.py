"""Exact answers on scikit-learn's breast-cancer table, beside ART's attacks and its verifier.

python benchmarks/tables.py [--eps 0.05] [--rows 171] [--no-peers] [--distances ROWS]
"""

import argparse
import time
from functools import partial

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

import brinkline as bl

MODELS = {
    "logistic regression": LogisticRegression(C=10),
    "forest, 30 trees": RandomForestClassifier(30, random_state=0),
    "forest, 100 trees": RandomForestClassifier(100, random_state=0),
    "boosting, 100 trees": GradientBoostingClassifier(random_state=0),
}
WITH_PEERS = ("logistic regression", "forest, 30 trees")


def exact(model, x, y, eps):
    result = bl.evaluate(model, (x, y), eps=eps)
    return f"{result.robust_accuracy:.1%} standing, {result.certified_accuracy:.1%} proved"


def certify(model, x, y, eps):
    return f"{bl.certify(model, (x, y), eps=eps, seconds=10).certified_accuracy:.1%} proved"


def peers(model):
    from art.attacks.evasion import HopSkipJump, ProjectedGradientDescent
    from art.estimators.classification import SklearnClassifier
    from art.metrics import RobustnessVerificationTreeModelsCliqueMethod

    wrapped = SklearnClassifier(model, clip_values=(0, 1))

    def standing(attack, x, y, eps):
        found = attack.generate(x.astype(np.float32), np.eye(2)[y] if is_linear else None)
        fooled = (model.predict(found) != y) & (abs(found - x).max(1) <= eps + 1e-6)
        return f"{((model.predict(x) == y) & ~fooled).mean():.1%} standing"

    def pgd(x, y, eps):
        steps = {"eps_step": eps / 4, "max_iter": 10, "batch_size": len(x), "verbose": False}
        return standing(ProjectedGradientDescent(wrapped, eps=eps, **steps), x, y, eps)

    def cliques(x, y, eps):
        verifier = RobustnessVerificationTreeModelsCliqueMethod(wrapped, verbose=False)
        _, error = verifier.verify(x, np.eye(2)[y], eps, nb_search_steps=1)
        return f"{1 - error:.1%} proved"

    if is_linear := isinstance(model, LogisticRegression):
        return {"ART PGD": pgd}
    queries = {"max_iter": 10, "max_eval": 300, "init_eval": 30, "verbose": False}
    hop = HopSkipJump(wrapped, norm=np.inf, batch_size=1024, **queries)
    return {"ART HopSkipJump": partial(standing, hop), "ART cliques": cliques}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=float, default=0.05)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--distances", type=int, default=0, help="rows for bl.distance")
    given = parser.parse_args()
    x, y = load_breast_cancer(return_X_y=True)
    x = MinMaxScaler(clip=True).fit_transform(x)
    x_fit, x, y_fit, y = train_test_split(x, y, test_size=0.3, random_state=0)
    x, y = x[: given.rows], y[: given.rows]
    for name, model in MODELS.items():
        model.fit(x_fit, y_fit)
        print(f"{name}: {model.score(x, y):.1%} clean, {len(x)} rows, Linf {given.eps}")
        methods = {"evaluate": partial(exact, model), "certify": partial(certify, model)}
        methods |= peers(model) if name in WITH_PEERS and not given.no_peers else {}
        for method, run in methods.items():
            run(x[:1], y[:1], given.eps)  # for the imports
            started = time.process_time()
            outcome = run(x, y, given.eps)
            print(f"  {method:<16}{outcome:<32}{time.process_time() - started:.2f} s", flush=True)
        for norm in ("linf", "l2") if given.distances else ():
            started = time.process_time()
            found = bl.distance(model, (x, y), norm=norm, limit=given.distances)
            outcome = f"median {found.median:.4f}, {int(found.exact.sum())} of {len(found)} exact"
            print(f"  {'distance ' + norm:<16}{outcome:<32}{time.process_time() - started:.2f} s")


if __name__ == "__main__":
    main()
