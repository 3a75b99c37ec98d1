"""Models without an exact answer on a few whole-number columns, against brute force."""

import itertools

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from test_exact import least_sizes

import brinkline as bl

RANDOM = np.random.default_rng(2)
SHARES = RANDOM.uniform(0, 1, (200, 3))
Y = (3 * SHARES + np.sin(6 * SHARES[:, ::-1]) + 0.3 * RANDOM.normal(size=(200, 3))).argmax(1)
X = (SHARES * 12).round()
LATTICE = np.array(list(itertools.product(range(13), repeat=3)), float)
WHOLE = {"bounds": (0, 12), "integer": [0, 1, 2]}
KERNELS = {"rbf": {"gamma": 8, "C": 10}, "poly": {}}


@pytest.mark.parametrize(
    ("kernel", "norm", "eps"), [("poly", "l1", 3), ("rbf", "l1", 2), ("rbf", "l0", 1)]
)
def test_a_kernel_svm_leaves_no_more_standing_than_brute_force(kernel, norm, eps):
    model = make_pipeline(StandardScaler(), SVC(kernel=kernel, **KERNELS[kernel])).fit(X, Y)
    x, y = X[:24], Y[:24]
    truth = least_sizes(model, x, y, LATTICE, norm)
    result = bl.evaluate(model, (x, y), norm=norm, eps=eps, effort="quick", prove=False, **WHOLE)
    assert result.broken.tolist() == (truth <= eps).tolist()
    assert bl.distance(model, (x, y), norm=norm, **WHOLE).distance.numpy() == pytest.approx(truth)


def test_a_second_basin_is_found_among_real_numbers_too():
    model = make_pipeline(StandardScaler(), SVC(**KERNELS["rbf"])).fit(X, Y)
    x, y = X[:24], Y[:24]
    found = bl.distance(model, (x, y), norm="l2", bounds=(0, 12))
    assert (found.distance.numpy() <= least_sizes(model, x, y, LATTICE, "l2")).all()
