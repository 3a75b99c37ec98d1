"""What a pipeline's steps do to each column, from their kinds alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_IMPUTERS = ("SimpleImputer", "KNNImputer", "IterativeImputer")
_SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_PROJECTIONS = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis"),
    *("LinearDiscriminantAnalysis", "NeighborhoodComponentsAnalysis"),
    *("GaussianRandomProjection", "SparseRandomProjection"),
)
_METHODS = {"predict", "predict_proba", "decision_function", "transform"}
_FIXED = -1  # an imputer's note of a gap, which our rows never have

# Per input of a step, the row's column that it is, or None if earlier steps have changed it.
Columns = Sequence[int | None]


class Shape(NamedTuple):
    """Of a step, as a function of the features that are not categories."""

    affine: bool
    columnwise: bool  # each output rises with one input

    def times(self, weight: Any) -> "Shape":
        return self._replace(columnwise=self.columnwise and bool(np.all(np.greater(weight, 0))))


UNCHANGED = Shape(affine=True, columnwise=True)


def kind_of(step: Any) -> str:
    """The name of a class of scikit-learn's own.

    A subclass may answer otherwise, so has none. Nor has an object with a method replaced.
    """
    is_own = type(step).__module__.startswith("sklearn.")
    return (
        type(step).__name__ if is_own and _METHODS.isdisjoint(getattr(step, "__dict__", ())) else ""
    )


def flat(step: Any) -> list[Any]:
    if kind_of(step) == "Pipeline":
        return [inner for _, each in step.steps for inner in flat(each)]
    return [] if step is None or isinstance(step, str) else [step]


class Survey:
    """Walks the steps. `columns` is None where nothing is known of a step's inputs."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.categories: dict[int, list[Any]] = {}
        self.dropped: set[int] = set()
        self.used: set[int] = set()

    def chain(self, steps: list[Any], columns: Columns | None) -> Shape:
        shapes: list[Shape] = []
        for step in steps:
            if kind_of(step) in _ENCODERS and columns is not None and None not in columns:
                coded = {
                    column: [one for one in values.tolist() if one is not None and one == one]
                    for column, values in zip(columns, step.categories_, strict=True)
                    if column is not None and column != _FIXED
                }
                self.categories |= coded
                return _common(shapes) if len(coded) < self.width else Shape(False, False)
            shapes.append(self._shape(step, columns))
            columns = _passed_on(step, columns)
        return _common(shapes)

    def adopt(self, categories: dict[int, list[Any]], unused: frozenset[int]) -> None:
        """From one of several models that are all given the row."""
        for column, values in categories.items():
            self.categories[column] = [*dict.fromkeys([*self.categories.get(column, ()), *values])]
        self.dropped |= unused
        self.used |= set(range(self.width)) - unused

    def _shape(self, step: Any, columns: Columns | None) -> Shape:
        from sklearn.feature_selection import SelectorMixin

        kind = kind_of(step)
        if kind == "ColumnTransformer":
            return _common([self._branch(*each, columns) for each in _branches(step)])
        if kind == "FeatureUnion":
            return self._union(step, columns)
        if kind in _SCALERS:
            return Shape(not getattr(step, "clip", False), True)
        if _is_identity(step) or _fills_gaps(step) or (kind and isinstance(step, SelectorMixin)):
            return Shape(True, True)
        is_ranks = kind == "KBinsDiscretizer" and step.encode == "ordinal"
        return Shape(kind in _PROJECTIONS, is_ranks or kind in ("Binarizer", "QuantileTransformer"))

    def _branch(self, step: Any, places: list[int], weight: float, columns: Any) -> Shape:
        own = None if columns is None else [columns[place] for place in places]
        (self.dropped if _is_dropped(step) else self.used).update(set(own or ()) - {None, _FIXED})
        shape = self.chain(flat(step) if places else [], own)
        return shape.times(weight)

    def _union(self, union: Any, columns: Columns | None) -> Shape:
        shapes, weights = [], union.transformer_weights or {}
        for name, branch in union.transformer_list:
            steps = flat(branch)
            if not _is_dropped(branch) and [*map(kind_of, steps[:1])] != ["ColumnTransformer"]:
                self.used.update(one for one in columns or () if one is not None)
            shapes.append(self.chain(steps, columns).times(weights.get(name, 1)))
        return _common(shapes)


def _passed_on(step: Any, columns: Columns | None) -> Columns | None:
    """The same for the step's outputs."""
    if columns is None or _is_identity(step):
        return columns
    if _fills_gaps(step):
        notes = 0 if step.indicator_ is None else len(step.indicator_.features_)
        outputs = [*columns, *[_FIXED] * notes]
        return outputs if len(outputs) == len(step.get_feature_names_out()) else None
    if kind_of(step) != "ColumnTransformer" or step.transformer_weights:
        return None
    outputs = []
    for (name, *_), (branch, places, _) in zip(step.transformers_, _branches(step), strict=True):
        span = step.output_indices_[name]
        if width := span.stop - span.start:
            own: Columns | None = [columns[place] for place in places]
            for inner in flat(branch):
                own = _passed_on(inner, own)
            outputs += [None] * width if own is None else own
    return outputs


def _is_dropped(step: Any) -> bool:
    return isinstance(step, str) and step == "drop"


def _is_identity(step: Any) -> bool:
    return kind_of(step) == "FunctionTransformer" and step.func is None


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
