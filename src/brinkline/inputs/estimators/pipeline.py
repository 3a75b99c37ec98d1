"""What happens to a row before a pipeline's last step sees it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from brinkline.core.errors import InputError
from brinkline.inputs.columns import category_codes, is_text
from brinkline.inputs.extras import needing_extra

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_IMPUTERS = ("SimpleImputer", "KNNImputer", "IterativeImputer")
_SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_PROJECTIONS = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis"),
    *("LinearDiscriminantAnalysis", "NeighborhoodComponentsAnalysis"),
    *("GaussianRandomProjection", "SparseRandomProjection"),
)
_MOST_PROBED = 5000  # features: probing a pipeline takes a square matrix of them
_LONG_STEP = 2.0**20  # leaves the offset's rounding no part in a slope


class Shape(NamedTuple):
    """Of a step, as a function of the features that are not categories."""

    affine: bool
    columnwise: bool  # each output rises with one input


_UNCHANGED = Shape(affine=True, columnwise=True)


def kind_of(step: Any) -> str:
    """The name of a class of scikit-learn's own. A subclass may answer otherwise, so has none."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=np.float64)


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
    return [step for each in before for step in _flat(each)] + steps, final


def _flat(step: Any) -> list[Any]:
    if kind_of(step) == "Pipeline":
        return [inner for _, each in step.steps for inner in _flat(each)]
    return [] if step is None or isinstance(step, str) else [step]


@dataclass(frozen=True)
class Preparation:
    """From rows of numbers, in which text categories stand as their places in a list."""

    steps: list[Any]
    width: int
    names: list[str] | None
    shape: Shape = _UNCHANGED
    categories: dict[int, list[Any]] = field(default_factory=dict)
    unused: frozenset[int] = frozenset()
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0

    @classmethod
    def of(cls, steps: list[Any], final: Any) -> "Preparation":
        fitted = [step for step in (*steps, final) if hasattr(step, "n_features_in_")]
        if not fitted:
            raise InputError("the model does not take a table of numbers: it has no n_features_in_")
        names = getattr(fitted[0], "feature_names_in_", None)
        bare = cls(steps, fitted[0].n_features_in_, None if names is None else list(names))
        survey = _Survey(bare)
        shape = survey.chain(steps, list(range(bare.width)))
        if not steps and (own := getattr(final, "_preprocessor", None)) is not None:
            survey.chain([own], list(range(bare.width)))  # histogram boosting's own categories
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
    def slope(self) -> sparse.csr_array:
        """Of an affine preparation: (features, outputs)."""
        if not self.steps:
            return sparse.csr_array(sparse.diags(np.ones(self.width) / self.std))
        return sparse.csr_array((self(self._axes(_LONG_STEP)) - self.offset) / _LONG_STEP)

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


class _Survey:
    """Walks the steps. `columns` are those of the row that a step is given unchanged, or None."""

    def __init__(self, bare: Preparation) -> None:
        self.bare = bare
        self.categories: dict[int, list[Any]] = {}
        self.dropped: set[int] = set()
        self.used: set[int] = set()

    def chain(self, steps: list[Any], columns: list[int] | None) -> Shape:
        shapes: list[Shape] = []
        for step in steps:
            if kind_of(step) in _ENCODERS and columns is not None:
                for column, values in zip(columns, step.categories_, strict=True):
                    known = [one for one in values.tolist() if one is not None and one == one]
                    self.categories[column] = known
                return _common(shapes) if len(columns) < self.bare.width else Shape(False, False)
            shapes.append(self._shape(step, columns))
            if not _fills_gaps(step) or len(step.get_feature_names_out()) != len(columns or ()):
                columns = None
        return _common(shapes)

    def _shape(self, step: Any, columns: list[int] | None) -> Shape:
        from sklearn.feature_selection import SelectorMixin

        kind = kind_of(step)
        if kind == "ColumnTransformer":
            return _common([self._branch(*each, columns) for each in _branches(step)])
        if kind == "FeatureUnion":
            return _common([self.chain(_flat(each), columns) for _, each in step.transformer_list])
        if kind in _SCALERS:
            return Shape(not getattr(step, "clip", False), True)
        is_identity = kind == "FunctionTransformer" and step.func is None
        if is_identity or _fills_gaps(step) or (kind and isinstance(step, SelectorMixin)):
            return Shape(True, True)
        is_ranks = kind == "KBinsDiscretizer" and step.encode == "ordinal"
        return Shape(kind in _PROJECTIONS, is_ranks or kind in ("Binarizer", "QuantileTransformer"))

    def _branch(self, step: Any, places: list[int], weight: float, columns: Any) -> Shape:
        own = None if columns is None else [columns[place] for place in places]
        is_dropped = isinstance(step, str) and step == "drop"
        (self.dropped if is_dropped else self.used).update(own or ())
        shape = self.chain(_flat(step) if places else [], own)
        return shape._replace(columnwise=shape.columnwise and weight > 0)


def _branches(transformer: Any) -> list[tuple[Any, list[int], float]]:
    places, weights = transformer._transformer_to_input_indices, transformer.transformer_weights
    return [
        (step, list(places[name]), (weights or {}).get(name, 1))
        for name, step, _ in transformer.transformers_
    ]


def _fills_gaps(step: Any) -> bool:
    """Then it leaves our rows, which have none, as they are."""
    return kind_of(step) in _IMPUTERS and str(step.missing_values) in ("nan", "None", "<NA>")


def _common(shapes: list[Shape]) -> Shape:
    return Shape(all(s.affine for s in shapes), all(s.columnwise for s in shapes))
