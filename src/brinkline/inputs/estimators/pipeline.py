"""What happens to a row before a pipeline's last step sees it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # its subpackages load on first use

from brinkline.core.errors import InputError
from brinkline.inputs.estimators.survey import UNCHANGED, Shape, Survey, flat, kind_of
from brinkline.inputs.extras import needing_extra
from brinkline.inputs.tables.columns import category_codes, is_text

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_COMMITTEES = (
    *("VotingClassifier", "StackingClassifier"),
    *("OneVsRestClassifier", "OneVsOneClassifier", "OutputCodeClassifier"),
)
_THRESHOLDS = ("TunedThresholdClassifierCV", "FixedThresholdClassifier")
_MOST_PROBED = 5000  # features: probing a pipeline takes a square matrix of them
_LONG_STEP = 2.0**100  # leaves the offset's rounding no part in a slope


def dense(values: Any) -> np.ndarray:
    return np.asarray(
        values.toarray() if scipy.sparse.issparse(values) else values, dtype=np.float64
    )


def unwrapped(estimator: Any) -> tuple[list[Any], Any]:
    """The transformers, and the estimator that has the last word."""
    kind = kind_of(estimator)
    if kind in _SEARCHES:
        return unwrapped(estimator.best_estimator_)
    if kind == "FrozenEstimator":
        return unwrapped(estimator.estimator)
    if kind == "Pipeline":
        before, last = [step for _, step in estimator.steps[:-1]], estimator.steps[-1][1]
    elif kind in ("RFE", "RFECV"):
        before, last = [estimator], estimator.estimator_
    else:
        return [], estimator
    steps, final = unwrapped(last)
    return [step for each in before for step in flat(each)] + steps, final


def _members(final: Any) -> list[Any]:
    """The estimators that it hands its rows to, which may be pipelines."""
    kind = kind_of(final)
    if kind == "CalibratedClassifierCV":
        found = [each.estimator for each in final.calibrated_classifiers_]
    elif kind in _THRESHOLDS:
        found = [getattr(final, "estimator_", final.estimator)]  # one that was given fitted
    else:
        found = final.estimators_ if kind in _COMMITTEES else []
    return [member for member in found if hasattr(member, "n_features_in_")]


@dataclass(frozen=True)
class Preparation:
    """From rows of numbers, in which text categories stand as their places in a list."""

    steps: list[Any]
    width: int
    names: list[str] | None
    shape: Shape = UNCHANGED
    categories: dict[int, list[Any]] = field(default_factory=dict)
    unused: frozenset[int] = frozenset()
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0

    @classmethod
    def of(cls, steps: list[Any], final: Any) -> "Preparation":
        members = _members(final)
        fitted = [step for step in (*steps, final, *members) if hasattr(step, "n_features_in_")]
        if not fitted:
            raise InputError("the model does not take a table of numbers: it has no n_features_in_")
        names = getattr(fitted[0], "feature_names_in_", None)
        bare = cls(steps, fitted[0].n_features_in_, None if names is None else list(names))
        survey = Survey(bare.width)
        shape = survey.chain(steps, list(range(bare.width)))
        if not steps and (own := getattr(final, "_preprocessor", None)) is not None:
            survey.chain([own], list(range(bare.width)))  # histogram boosting's own categories
        if not steps:
            for member in (cls.of(*unwrapped(each)) for each in members):
                survey.adopt(member.categories, member.unused)
        if steps and bare.width > _MOST_PROBED:
            shape = Shape(False, False)
        unused = frozenset(survey.dropped - survey.used)
        return replace(bare, shape=shape, categories=survey.categories, unused=unused)

    def given(self, x: np.ndarray) -> Any:
        """Rows in the form that the model was fitted on."""
        x = (x - self.mean) / self.std
        decoded = {
            column: np.asarray(values, dtype=object if is_text(values) else None)[
                np.abs(x[:, column, None] - category_codes(values)).argmin(1)
            ]
            for column, values in self.categories.items()
        }
        if self.names is None:
            rows = x.astype(object) if any(map(is_text, self.categories.values())) else x
            for column, values in decoded.items():
                rows[:, column] = values
            return rows
        with needing_extra("sklearn"):
            import pandas as pd
        return pd.DataFrame(x, columns=self.names).assign(
            **{self.names[column]: values for column, values in decoded.items()}
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        rows = self.given(x)
        for step in self.steps:
            rows = step.transform(rows)
        return dense(rows)

    @cached_property
    def slope(self) -> "scipy.sparse.csr_array":
        """Of an affine preparation: (features, outputs)."""
        if not self.steps:
            return scipy.sparse.csr_array(scipy.sparse.diags(np.ones(self.width) / self.std))
        return scipy.sparse.csr_array((self(self._axes(_LONG_STEP)) - self.offset) / _LONG_STEP)

    @cached_property
    def offset(self) -> np.ndarray:
        return self(np.zeros((1, self.width)))[0]  # type: ignore[no-any-return]

    @cached_property
    def sources(self) -> np.ndarray:
        """Of a columnwise preparation: the feature that moves each output, or -1 for none."""
        if not self.steps:
            return np.arange(self.width)
        moves = self(self._axes(1e30)) != self(self._axes(-1e30))
        return np.where(moves.any(0), moves.argmax(0), -1)

    def _axes(self, length: float) -> np.ndarray:
        return np.diag([length * (column not in self.categories) for column in range(self.width)])
