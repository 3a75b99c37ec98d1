"""Linear models and tree ensembles as plain arrays, over the features that they are given."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from brinkline.inputs.estimators.pipeline import dense
from brinkline.inputs.estimators.survey import kind_of

_LINEAR = (
    *("LogisticRegression", "LogisticRegressionCV", "RidgeClassifier", "RidgeClassifierCV"),
    *("LinearSVC", "SGDClassifier", "Perceptron", "PassiveAggressiveClassifier"),
    "LinearDiscriminantAnalysis",
)
SVMS = ("SVC", "NuSVC")
_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")
LEAF = -1


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # (outputs, features)
    bias: np.ndarray

    def scores(self, z: np.ndarray) -> np.ndarray:
        return z @ self.weight.T + self.bias  # type: ignore[no-any-return]

    def with_both_classes(self) -> "Linear":
        """One score stands for class 1 against class 0."""
        if len(self.bias) > 1:
            return self
        return Linear(np.pad(self.weight, ((1, 0), (0, 0))), np.pad(self.bias, (1, 0)))


class _Nodes(NamedTuple):
    feature: np.ndarray
    threshold: np.ndarray  # the largest float64 that goes left
    left: np.ndarray  # LEAF for a leaf
    right: np.ndarray
    value: np.ndarray  # (nodes, classes)


@dataclass(frozen=True)
class Trees:
    """The scores are `base` plus the value of one leaf of each tree. Nodes are numbered through."""

    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray
    roots: np.ndarray
    base: np.ndarray
    first_wins_ties: bool  # or else only the model can say who does
    duels: Linear | None = None  # if given, the trees split on its scores

    @classmethod
    def of(cls, trees: list[_Nodes], base: Any = None, duels: Linear | None = None) -> "Trees":
        sizes = [len(tree.left) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        nodes = _Nodes(*map(np.concatenate, zip(*trees, strict=True)))
        is_leaf, shift = nodes.left == LEAF, np.repeat(roots, sizes)
        left, right = (np.where(is_leaf, LEAF, side + shift) for side in (nodes.left, nodes.right))
        feature, start = np.where(is_leaf, 0, nodes.feature), np.zeros(nodes.value.shape[1])
        start = start if base is None else start + base
        return cls(
            feature, nodes.threshold, left, right, nodes.value, roots, start, base is None, duels
        )

    @cached_property
    def parent(self) -> np.ndarray:
        parent, inner = np.full(len(self.left), LEAF), np.flatnonzero(self.left != LEAF)
        parent[self.left[inner]] = parent[self.right[inner]] = inner
        return parent

    @cached_property
    def tree(self) -> np.ndarray:
        """Per node, the number of its tree."""
        return np.repeat(np.arange(len(self.roots)), np.diff(self.roots, append=len(self.left)))

    @cached_property
    def noise(self) -> float:
        """More than rounding can move a difference of two scores."""
        return 1e-10 * float(abs(self.value).max() * len(self.roots) + abs(self.base).max())

    def scores(self, z: np.ndarray) -> np.ndarray:
        z = z if self.duels is None else self.duels.scores(z)
        row, node = np.repeat(np.arange(len(z)), len(self.roots)), np.tile(self.roots, len(z))
        moving = np.flatnonzero(self.left[node] != LEAF)
        while len(moving):
            at = node[moving]
            goes_left = z[row[moving], self.feature[at]] <= self.threshold[at]
            node[moving] = at = np.where(goes_left, self.left[at], self.right[at])
            moving = moving[self.left[at] != LEAF]
        totals: np.ndarray = self.value[node].reshape(len(z), -1, len(self.base)).sum(1)
        return totals + self.base  # type: ignore[no-any-return]


def structure_of(final: Any) -> Linear | Trees | None:
    kind = kind_of(final)
    if kind in _LINEAR or (kind in SVMS and final.kernel == "linear" and len(final.classes_) == 2):
        return _coefficients(final).with_both_classes()
    if kind in SVMS and final.kernel == "linear" and not final.break_ties:
        return _votes(_coefficients(final), len(final.classes_))
    if kind == "OneVsRestClassifier":
        parts = [structure_of(each) for each in final.estimators_]
        lines = [part for part in parts if isinstance(part, Linear)]
        if len(lines) == len(parts):
            weight, bias = np.stack([p.weight[1] for p in lines]), [p.bias[1] for p in lines]
            return Linear(weight, np.array(bias)).with_both_classes()
    if kind in _TREES or kind in ("RandomForestClassifier", "ExtraTreesClassifier"):
        return Trees.of([_nodes(tree) for tree in getattr(final, "estimators_", [final])])
    if kind == "BaggingClassifier" and kind_of(final.estimator_) in _TREES:
        return _bagged(final)
    if kind == "AdaBoostClassifier" and kind_of(final.estimator_) in _TREES:
        return _adaptively_boosted(final)
    if kind == "GradientBoostingClassifier" and final.init in (None, "zero"):
        return _boosted(final)
    if kind == "HistGradientBoostingClassifier" and final.is_categorical_ is None:
        return _histogram_boosted(final)
    return None


def duels(classes: int) -> list[tuple[int, int]]:
    """In the order of an SVM's scores. One above zero is a vote for the first of its pair."""
    return list(combinations(range(classes), 2))


def _coefficients(final: Any) -> Linear:
    weight = np.atleast_2d(dense(final.coef_))
    return Linear(weight, np.zeros(len(weight)) + final.intercept_)


def _votes(scores: Linear, classes: int) -> Trees:
    vote = np.eye(classes)
    sides = np.array([1, LEAF, LEAF]), np.array([2, LEAF, LEAF])
    stumps = [
        _Nodes(np.full(3, place), np.zeros(3), *sides, vote[[first, second, first]])
        for place, (first, second) in enumerate(duels(classes))
    ]
    return Trees.of(stumps, duels=scores)


def _nodes(estimator: Any) -> _Nodes:
    """These trees round a feature to float32 before they compare it."""
    tree = estimator.tree_
    with np.errstate(over="ignore", invalid="ignore"):
        below = tree.threshold.astype(np.float32)
        below = np.where(below > tree.threshold, np.nextafter(below, np.float32(-np.inf)), below)
        middle = (below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2
        edge = np.where(middle.astype(np.float32) == below, middle, np.nextafter(middle, -np.inf))
    return _Nodes(tree.feature, edge, tree.children_left, tree.children_right, tree.value[:, 0])


def _bagged(final: Any) -> Trees:
    trees, column = [], np.eye(len(final.classes_))
    for tree, features in zip(final.estimators_, final.estimators_features_, strict=True):
        nodes = _nodes(tree)
        value = nodes.value @ column[tree.classes_]
        trees.append(nodes._replace(feature=features[nodes.feature.clip(0)], value=value))
    return Trees.of(trees)


def _adaptively_boosted(final: Any) -> Trees:
    trees, vote = [_nodes(tree) for tree in final.estimators_], np.eye(len(final.classes_))
    if getattr(final, "algorithm", "") == "SAMME.R":  # the default of scikit-learn 1.5
        least = np.finfo(float).eps
        return Trees.of([t._replace(value=np.log(t.value.clip(least))) for t in trees], 0.0)
    weighted = zip(trees, final.estimator_weights_, strict=False)  # it may have stopped early
    return Trees.of([t._replace(value=w * vote[t.value.argmax(1)]) for t, w in weighted], 0.0)


def _stages(stages: list[list[_Nodes]], base: np.ndarray) -> Trees:
    """Each stage has a tree per class, or with two classes one tree for class 1."""
    column = np.eye(max(len(base), 2))[-len(base) :]
    trees = [t._replace(value=t.value * column[k]) for stage in stages for k, t in enumerate(stage)]
    return Trees.of(trees, base @ column)


def _boosted(final: Any) -> Trees:
    stages = [[_nodes(tree) for tree in stage] for stage in final.estimators_]
    stages = [[t._replace(value=final.learning_rate * t.value) for t in stage] for stage in stages]
    return _stages(stages, final._raw_predict_init(np.zeros((1, final.n_features_in_)))[0])


def _histogram_boosted(final: Any) -> Trees:
    def nodes(table: np.ndarray) -> _Nodes:
        left = np.where(table["is_leaf"], LEAF, table["left"].astype(int))
        right, value = table["right"].astype(int), table["value"][:, None]
        return _Nodes(table["feature_idx"], table["num_threshold"], left, right, value)

    stages = [[nodes(tree.nodes) for tree in stage] for stage in final._predictors]
    return _stages(stages, np.ravel(final._baseline_prediction))
