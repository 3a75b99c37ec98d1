"""A fitted scikit-learn classifier as a model. Its `predict` is the judge."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.estimators.contents import fingerprint
from brinkline.inputs.estimators.pipeline import Preparation, unwrapped
from brinkline.inputs.estimators.prepared import Transformers, preparing_layers
from brinkline.inputs.estimators.structure import Trees, structure_of
from brinkline.inputs.estimators.twins import Neighbours, SoftTrees, led_by, twin_layers


class Estimator:
    precision = torch.float64

    def __init__(self, estimator: Any) -> None:
        self.estimator, self.classes = estimator, _classes_of(estimator)
        self.class_names = [str(one) for one in self.classes.tolist()]
        steps, self.final = unwrapped(estimator)
        self.preparation = Preparation.of(steps, self.final)
        self.feature_names, self.categories = self.preparation.names, self.preparation.categories
        self.unused_features = self.preparation.unused
        self.structure = structure_of(self.final)
        # Its answer to a row is the same in every call and batch, which spares the probes.
        self.is_steady = self.no_proof is None
        layers = twin_layers(self.final, self.structure)
        self.surrogate: nn.Sequential | None = None
        if layers is not None:
            self.surrogate = nn.Sequential(
                nn.Flatten(), *preparing_layers(self.preparation), *layers
            )
        self.surrogate_is_rough = any(
            isinstance(layer, SoftTrees | Neighbours)
            or (isinstance(layer, Transformers) and not self.preparation.shape.affine)
            for layer in self.surrogate or ()
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Scores whose largest is that of the class which `predict` gives."""
        x = x.detach().cpu().double().flatten(1)
        if x.shape[1] != self.preparation.width:
            raise InputError(
                f"the model was fitted on {self.preparation.width} features, and the rows have "
                f"{x.shape[1]}"
            )
        labels = self.estimator.predict(self.preparation.given(x.numpy()))
        matches = np.asarray(labels).reshape(len(x), 1) == self.classes
        if not matches.any(1).all():
            raise InputError("the model's predict gave a label that is not among its classes_")
        answer = torch.from_numpy(matches.argmax(1))
        scores = self._own_scores(x) if self.surrogate is None else self.surrogate(x)
        if scores is None or scores.shape != matches.shape:
            return F.one_hot(answer, len(self.classes)).double()
        scores = scores.nan_to_num(0, 1e30, -1e30)
        return scores if scores.argmax(1).equal(answer) else led_by(scores, answer)

    def _own_scores(self, x: Tensor) -> Tensor | None:
        # Of an SVM that scores its duels, these are no scores of classes.
        is_duels = getattr(self.final, "decision_function_shape", None) == "ovo"
        for method in ("decision_function", "predict_proba")[is_duels:]:
            if hasattr(self.estimator, method):
                rows = self.preparation.given(x.numpy())  # anew, as a step may write to its input
                scores = torch.tensor(np.asarray(getattr(self.estimator, method)(rows), float))
                return scores if scores.ndim == 2 else F.pad(scores[:, None], (1, 0))
        return None

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.estimator)

    @property
    def exact_module(self) -> nn.Module | None:
        """A network that does what the model does, for proofs about networks."""
        layers = self.surrogate or ()
        is_plain = all(type(layer).__module__.startswith("torch.") for layer in layers)
        return self.surrogate if is_plain else None

    @property
    def no_proof(self) -> str | None:
        """Why there is no exact answer, if there is none."""
        if self.structure is None:
            return f"there is no exact method for this {type(self.final).__name__}"
        shape = self.preparation.shape
        on_columns = isinstance(self.structure, Trees) and self.structure.duels is None
        if shape.affine or (shape.columnwise and on_columns):
            return None
        steps = ", ".join(type(step).__name__ for step in self.preparation.steps)
        return f"the pipeline's steps ({steps}) are not known to be linear"


def is_estimator(model: Any) -> bool:
    return not callable(model) and hasattr(model, "get_params") and hasattr(model, "fit")


def _classes_of(estimator: Any) -> np.ndarray:
    name = type(estimator).__name__
    classes = getattr(estimator, "classes_", None)
    if classes is None or not hasattr(estimator, "predict"):
        raise InputError(
            f"this {name} is not a fitted classifier: it has no classes_. Fit it first; "
            "regressors are not supported, and a search needs refit=True"
        )
    final = unwrapped(estimator)[1]
    binarizer = getattr(final, "label_binarizer_", getattr(final, "_label_binarizer", None))
    if np.ndim(classes[0]) or getattr(binarizer, "y_type_", "").startswith("multilabel"):
        raise InputError(f"this {name} gives several labels to a row; only one is supported")
    if len(classes) < 2:
        raise InputError(f"this {name} was fitted on one class, so nothing changes its answer")
    return np.asarray(classes)
