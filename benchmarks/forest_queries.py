"""Query attacks on a forest, beside its exact robust accuracy.

python benchmarks/forest_queries.py [--eps 0.08] [--queries 100 1000 5000] [--rows 100]

The forest has 30 trees, on scikit-learn's breast-cancer table scaled to 0..1. The norm is Linf.
"""

import argparse

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale

import brinkline as bl


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--eps", type=float, default=0.08)
    parser.add_argument("--queries", nargs="+", type=int, default=[100, 1000, 5000])
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    x, y = load_breast_cancer(return_X_y=True)
    train_x, x, train_y, y = train_test_split(
        minmax_scale(x).clip(0, 1), y, test_size=arguments.rows, random_state=1
    )
    forest = RandomForestClassifier(30, random_state=1).fit(train_x, train_y)

    exact = bl.evaluate(forest, (x, y), eps=arguments.eps, bounds=(0, 1))
    print(
        f"Clean {exact.clean_accuracy:.0%}, under attack from {exact.certified_accuracy:.0%}",
        end="",
    )
    print(f" (proved) to {exact.robust_accuracy:.0%}\n")
    print("| Access |", *(f"{queries:,} queries |" for queries in arguments.queries))
    print("|---" * (1 + len(arguments.queries)) + "|")
    for name, function in (("labels", forest.predict), ("scores", forest.predict_proba)):
        results = (
            bl.evaluate(function, (x, y), eps=arguments.eps, queries=queries)
            for queries in arguments.queries
        )
        print(f"| {name} |", *(f"{one.robust_accuracy:.0%} |" for one in results), flush=True)


if __name__ == "__main__":
    main()
