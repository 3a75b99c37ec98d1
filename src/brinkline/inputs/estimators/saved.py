"""A scikit-learn model from a file."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from brinkline.core.errors import InputError
from brinkline.inputs.estimators.contents import contents
from brinkline.inputs.estimators.survey import kind_of
from brinkline.inputs.extras import needing_extra

SUFFIXES = (".skops", ".joblib", ".pkl", ".pickle")
# skops does not trust these by itself. They hold indices that are followed unchecked, so
# `_check_indices` goes over them before the model is called.
_INDEXED = (
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neighbors._ball_tree.BallTree",
)
_RECORDS = (
    "numpy.dtype",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.multiclass._ConstantPredictor",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
)
# What these modules define only computes: a fitted model keeps its scorer, splitter or optimiser.
_ARITHMETIC = (
    "sklearn._loss.link",
    "sklearn._loss.loss",
    "sklearn.calibration",
    "sklearn.compose._column_transformer",
    "sklearn.feature_selection._univariate_selection",
    "sklearn.metrics._classification",
    "sklearn.metrics._dist_metrics",
    "sklearn.metrics._ranking",
    "sklearn.metrics._scorer",
    "sklearn.model_selection._split",
    "sklearn.neural_network._stochastic_optimizers",
)


def load_estimator(path: Path, trust_code: bool) -> Any:
    if not path.is_file():
        raise InputError(f"the model file {path} does not exist")
    is_pickle = path.suffix.lower() != ".skops"
    if is_pickle and not trust_code:
        raise InputError(
            f"{path} is a pickle, and reading one runs any code that it holds. Save the model "
            "with skops.io.dump(model, 'model.skops'), or if you trust this file, pass "
            "trust_code=True (--trust-code)"
        )
    with needing_extra("sklearn"):
        import joblib
        import skops.io
    try:
        if is_pickle:
            return joblib.load(path)
        unknown = skops.io.get_untrusted_types(file=path)
        foreign = [name for name in unknown if not _is_harmless(name)]
        if trust_code or not foreign:
            estimator = skops.io.load(path, trusted=unknown)
            if not trust_code:
                _check_indices(estimator)
            return estimator
    except Exception as error:
        raise InputError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
    raise InputError(
        f"{path} refers to code that is not known to be safe: {', '.join(foreign)}. If you trust "
        "it, pass trust_code=True (--trust-code)"
    )


def _is_harmless(name: str) -> bool:
    module, _, member = name.rpartition(".")
    if module not in _ARITHMETIC:
        return name in (*_INDEXED, *_RECORDS)
    # A module's members include all that it has imported.
    found = getattr(importlib.import_module(module), member, None)
    return getattr(found, "__module__", None) == module


def _check_indices(estimator: Any) -> None:
    for part, owners in list(contents(estimator)):
        kind = kind_of(part)
        if kind in ("KDTree", "BallTree"):
            owner = owners[-1]  # built again from its points, which gives the same tree
            metric, settings = owner.effective_metric_, owner.effective_metric_params_
            owner._tree = type(part)(owner._fit_X, owner.leaf_size, metric=metric, **settings)
        elif kind in ("Tree", "TreePredictor"):
            modules = ("sklearn.tree", "sklearn.ensemble")
            trees = [one for one in owners if type(one).__module__.startswith(modules)]
            if not _is_sound(part, min(one.n_features_in_ for one in trees[-2:])):
                raise ValueError("a tree in it points outside its nodes or features")


def _is_sound(tree: Any, features: int) -> bool:
    if kind_of(tree) == "Tree":
        if tree.node_count != tree.capacity:
            return False
        left, right, feature = tree.children_left, tree.children_right, tree.feature
        splits = left != -1
    else:
        left, right, feature = (tree.nodes[name] for name in ("left", "right", "feature_idx"))
        splits = tree.nodes["is_leaf"] == 0
        sets = tree.nodes["bitset_idx"][splits & (tree.nodes["is_categorical"] != 0)]
        if (sets >= len(tree.raw_left_cat_bitsets)).any():
            return False
    fits = (np.minimum(left, right) > np.arange(len(left))) & (np.maximum(left, right) < len(left))
    return len(left) > 0 and bool((fits & (feature >= 0) & (feature < features))[splits].all())
