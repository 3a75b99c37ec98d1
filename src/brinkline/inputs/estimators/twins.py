"""Torch modules that score rows as an estimator's last step does, and have gradients."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.graft import graft
from brinkline.inputs.estimators.pipeline import dense
from brinkline.inputs.estimators.structure import LEAF, SVMS, Linear, Trees, duels
from brinkline.inputs.estimators.survey import kind_of

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "l1": 1, "cityblock": 1, "chebyshev": np.inf}
_SOFT_SHARE = 0.25  # of the spread of a feature's thresholds: the width of a softened split


def twin_layers(final: Any, structure: Linear | Trees | None) -> list[nn.Module] | None:
    kind = kind_of(final)
    if isinstance(structure, Linear):
        return [linear_layer(structure)]
    if kind in SVMS and final.kernel in ("linear", "poly", "rbf", "sigmoid"):
        return [SupportVectors(final)]
    if isinstance(structure, Trees):
        return [SoftTrees(structure)]
    if kind == "MLPClassifier":
        *hidden, last = (
            Linear(w.T, b) for w, b in zip(final.coefs_, final.intercepts_, strict=True)
        )
        activation = _ACTIVATIONS[final.activation]
        layers = [layer for each in hidden for layer in (linear_layer(each), activation())]
        return [*layers, linear_layer(last.with_both_classes())]
    if kind == "KNeighborsClassifier" and final.weights in ("uniform", "distance", None):
        settings = final.effective_metric_params_
        power = _POWERS.get(final.effective_metric_, settings.get("p"))
        if power is not None and settings.get("w") is None:
            return [Neighbours(final, power)]
    return None


def linear_layer(linear: Linear) -> nn.Linear:
    layer = nn.Linear(linear.weight.shape[1], len(linear.bias), device="meta")
    layer.weight, layer.bias = (
        nn.Parameter(torch.tensor(dense(values)), requires_grad=False)
        for values in (linear.weight, linear.bias)
    )
    return layer


def led_by(scores: Tensor, answer: Tensor) -> Tensor:
    """`scores`, with that of `answer` raised to the top where it is not there."""
    plain, answer = scores.detach(), answer[:, None]
    top = plain.amax(1, keepdim=True)
    raised = plain.scatter(1, answer, top + 1e-9 * top.abs() + 1e-30)
    return graft(torch.where(plain.argmax(1, keepdim=True) == answer, plain, raised), scores)


class SupportVectors(nn.Module):
    """A class scores its worst duel, so one that is above zero wins all of its duels."""

    def __init__(self, svm: Any) -> None:
        super().__init__()
        self.kernel, self.gamma = svm.kernel, float(svm._gamma)
        self.offset, self.degree, self.breaks_ties = float(svm.coef0), svm.degree, svm.break_ties
        classes, dual, vectors = len(svm.classes_), dense(svm.dual_coef_), svm.support_vectors_
        owner = np.repeat(np.arange(classes), svm.n_support_)
        weight = np.stack(
            [dual[j - 1] * (owner == i) + dual[i] * (owner == j) for i, j in duels(classes)]
        )
        # With two classes, scikit-learn turns the sign round.
        sign = -1 if classes == 2 else 1
        if self.kernel == "linear":
            weight, vectors = weight @ dense(vectors), np.empty((0, 0))
        self.duels = linear_layer(Linear(sign * weight, sign * svm.intercept_))
        self.vectors = nn.Buffer(torch.tensor(dense(vectors)))
        self.squares = nn.Buffer(self.vectors.square().sum(1))
        pairs = torch.tensor(duels(classes))
        # For each class, its duels as places in (scores, -scores).
        self.own = nn.Buffer(pairs.T.flatten().argsort(stable=True).view(classes, -1))

    def forward(self, z: Tensor) -> Tensor:
        scores = self.duels(z if self.kernel == "linear" else self._kernel(z))
        own = torch.cat([scores, -scores], 1)[:, self.own]
        votes = torch.cat([scores > 0, scores <= 0], 1)[:, self.own].sum(2)
        if self.breaks_ties:
            votes = votes + F.softsign(own.sum(2)) / 3
        return led_by(own.amin(2), votes.argmax(1))

    def _kernel(self, z: Tensor) -> Tensor:
        products = z @ self.vectors.T
        if self.kernel == "rbf":
            return (self.gamma * (2 * products - self.squares - z.square().sum(1, True))).exp()
        inner = self.gamma * products + self.offset
        return inner.tanh() if self.kernel == "sigmoid" else inner.pow(self.degree)


class Neighbours(nn.Module):
    """A class scores by how near the point is that would complete its majority."""

    def __init__(self, neighbours: Any, power: float) -> None:
        super().__init__()
        self.count, self.power = neighbours.n_neighbors, float(power)
        self.by_distance = neighbours.weights == "distance"
        order = np.argsort(neighbours._y, kind="stable")
        self.points = nn.Buffer(torch.tensor(dense(neighbours._fit_X)[order]))
        self.labels = nn.Buffer(torch.tensor(neighbours._y[order]).long())
        self.sizes = np.bincount(neighbours._y).tolist()

    def forward(self, z: Tensor) -> Tensor:
        apart = torch.cdist(z.detach(), self.points, self.power)
        nearest, place = apart.topk(self.count, largest=False)
        weight = 1 / nearest.clamp_min(1e-150) if self.by_distance else torch.ones_like(nearest)
        votes = z.new_zeros(len(z), len(self.sizes)).scatter_add_(1, self.labels[place], weight)
        scores = []
        for own, points in zip(
            apart.split(self.sizes, 1), self.points.split(self.sizes), strict=True
        ):
            place = own.topk(min(self.count // 2 + 1, len(points)), largest=False).indices
            far = torch.linalg.vector_norm(z[:, None] - points[place], self.power, dim=2)
            # Heading for the farthest alone would leave the others behind.
            pull = 0.75 * far[:, -1] + 0.25 * far.mean(1)
            scores.append(-graft(far[:, -1].detach(), pull))
        return led_by(torch.stack(scores, 1), votes.argmax(1))


class SoftTrees(nn.Module):
    """The trees' own scores, with the gradient of trees whose splits are sigmoids."""

    def __init__(self, trees: Trees) -> None:
        super().__init__()
        self.trees = trees

    def forward(self, z: Tensor) -> Tensor:
        scores = torch.from_numpy(self.trees.scores(z.detach().cpu().numpy())).to(z)
        # Shares of the vote would be read as probabilities, whose logarithm has no slope at 0.
        scores = scores - scores.mean(1, keepdim=True)
        return graft(scores, self._softened(z)) if z.requires_grad else scores

    def _softened(self, z: Tensor) -> Tensor:
        trees, width = self.trees, self._widths(z.shape[1])

        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(z.device)

        level, share = trees.roots, z.new_ones(len(z), len(trees.roots))
        total = F.pad(z[:, :0], (0, len(trees.base)))
        while len(level):
            is_leaf = trees.left[level] == LEAF
            total = total + share[:, tensor(is_leaf)] @ tensor(trees.value[level[is_leaf]])
            level, share = level[~is_leaf], share[:, tensor(~is_leaf)]
            feature = trees.feature[level]
            past = (z[:, tensor(feature)] - tensor(trees.threshold[level])) / tensor(width[feature])
            right = share * torch.special.expit(past)
            share = torch.cat([share - right, right], 1)
            level = np.concatenate([trees.left[level], trees.right[level]])
        return total

    def _widths(self, features: int) -> np.ndarray:
        splits = (self.trees.left != LEAF) & np.isfinite(self.trees.threshold)
        feature, threshold = self.trees.feature[splits], self.trees.threshold[splits]
        count = np.bincount(feature, minlength=features).clip(1)
        mean = np.bincount(feature, threshold, features) / count
        spread = np.sqrt(np.bincount(feature, (threshold - mean[feature]) ** 2, features) / count)
        return _SOFT_SHARE * np.where(spread > 1e-6 * abs(mean), spread, abs(mean) + 1e-3)  # type: ignore[no-any-return]
