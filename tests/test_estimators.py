"""scikit-learn classifiers as models: the judge, the twins and saved files."""

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_selection import RFE
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, LinearSVC

import brinkline as bl

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = load_iris(return_X_y=True)
X = X / 8 + np.random.default_rng(0).uniform(0, 1e-3, X.shape)  # no two neighbours tie
FEW = slice(None, None, 13)
SMOOTH = {
    "search": GridSearchCV(make_pipeline(PCA(3), LinearSVC()), {"linearsvc__C": [1, 9]}, cv=2),
    "elimination": RFE(RidgeClassifier(), n_features_to_select=2),
    "one against the rest": OneVsRestClassifier(LogisticRegression()),
    "columns": make_pipeline(
        make_column_transformer((PCA(1), [3, 0]), (StandardScaler(), [2])), LogisticRegression()
    ),
    "polynomial": make_pipeline(PolynomialFeatures(), LogisticRegression()),
    "rbf": make_pipeline(StandardScaler(), SVC()),
    "poly": SVC(kernel="poly", degree=2, coef0=1),
    "ties broken": SVC(gamma=300, break_ties=True, C=0.1),
    "sigmoid": SVC(kernel="sigmoid", gamma=0.5, C=9),
    "mlp": MLPClassifier((8, 8), "tanh", solver="lbfgs", max_iter=20, random_state=0),
}
ROUGH = {
    "neighbours": KNeighborsClassifier(4),
    "weighted neighbours": KNeighborsClassifier(weights="distance", p=1),
    "forest": RandomForestClassifier(6, random_state=0),
    "histogram": HistGradientBoostingClassifier(max_iter=4),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", SMOOTH | ROUGH)
def test_the_twin_answers_as_predict_does(name, classes):
    estimator = (SMOOTH | ROUGH)[name].fit(X, Y.clip(3 - classes))
    twin = bl.load_model(estimator).surrogate
    x = torch.rand(200, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    answers = estimator.classes_[twin(x).argmax(1)]
    assert answers.tolist() == estimator.predict(x.numpy()).tolist()
    if name in SMOOTH:
        assert torch.autograd.gradcheck(twin, torch.tensor(X[:2]).requires_grad_(), atol=1e-4)


@pytest.mark.parametrize("name", ["rbf", "mlp", "neighbours", "forest"])
def test_gradient_attacks_fool_predict(name):
    labels = np.array(["low", "mid", "top"])[Y]
    estimator = (SMOOTH | ROUGH)[name].fit(X, labels)
    found = bl.attack(estimator, (X[FEW], labels[FEW]), "bim", eps=0.3, steps=12)
    assert found.success_rate > 0.8
    fooled = estimator.predict(found.adversarial.numpy()) != labels[FEW]
    assert fooled.tolist() == found.success.tolist()


def test_a_model_without_structure_is_queried():
    estimator = GaussianNB().fit(X, Y)
    result = bl.evaluate(estimator, (X[FEW], Y[FEW]), eps=0.3, queries=100)
    assert (result.details["access"], result.certified_accuracy) == ("scores", None)
    assert (estimator.predict(result.adversarial.numpy()) != Y[FEW]).all()


def test_an_mlp_is_proved_as_a_network():
    result = bl.certify(SMOOTH["mlp"].fit(X, Y), (X[FEW], Y[FEW]), eps=1e-4, seconds=5)
    assert result.certified_accuracy == result.clean_accuracy > 0.5


def test_labels_and_targets_are_the_models_own():
    labels = np.array([7, -1, 1])[Y]
    estimator = LogisticRegression(C=99).fit(X, labels)
    found = bl.distance(estimator, (X[FEW], labels[FEW]), targets=1)
    assert found.figures()["clean_accuracy"] == estimator.score(X[FEW], labels[FEW])
    assert set(estimator.predict(found.adversarial.numpy())) == {1}
    with pytest.raises(bl.InputError, match=r"label of row 0 is 0, .* classes are -1, 1, 7"):
        bl.evaluate(estimator, (X, Y), eps=0.1)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (SVC(), "not a fitted classifier"),
        (LinearRegression().fit(X, Y), "regressors"),
        (KNeighborsClassifier().fit(X, np.eye(3)[Y]), "several labels"),
        (RidgeClassifier().fit(X[:, :3], Y), "fitted on 3 features"),
    ],
)
def test_what_is_no_classifier_of_these_rows_is_refused(estimator, message):
    with pytest.raises(bl.InputError, match=message):
        bl.evaluate(estimator, (X, Y), eps=0.1)


@pytest.mark.parametrize("name", ["search", "neighbours", "forest", "histogram"])
def test_a_skops_file_is_the_same_model(tmp_path, name):
    estimator = (SMOOTH | ROUGH)[name].fit(pd.DataFrame(X, columns=[*"abcd"]), Y)
    skops.io.dump(estimator, tmp_path / "model.skops")
    own, read = bl.load_model(estimator), bl.load_model(tmp_path / "model.skops")
    assert torch.equal(own(torch.tensor(X)), read(torch.tensor(X)))
    assert own.fingerprint == read.fingerprint != bl.load_model(estimator.fit(X, 2 - Y)).fingerprint


def test_a_committee_is_read_from_a_skops_file(tmp_path):
    members = [("line", LogisticRegression()), ("forest", RandomForestClassifier(2))]
    committee = VotingClassifier(members).fit(X, Y)
    skops.io.dump(committee, tmp_path / "model.skops")
    answers = bl.load_model(tmp_path / "model.skops")(torch.tensor(X)).argmax(1)
    assert answers.tolist() == committee.predict(X).tolist()


def test_scores_are_of_the_rows_although_a_step_writes_to_its_input():
    estimator = make_pipeline(StandardScaler(copy=False), GaussianNB()).fit(X.copy(), Y)
    scores = bl.load_model(estimator)(torch.tensor(X))
    assert scores.numpy() == pytest.approx(estimator.predict_proba(X.copy()))


def test_a_column_that_one_branch_drops_and_another_reads_is_used():
    first = make_column_transformer((StandardScaler(), [0]))
    for other, unused in ((PCA(1), set()), (make_column_transformer((PCA(1), [1])), {2, 3})):
        estimator = make_pipeline(make_union(first, other), RidgeClassifier()).fit(X, Y)
        assert bl.load_model(estimator).unused_features == unused


def test_a_scalers_slope_is_exact_on_nanosecond_timestamps():
    estimator = make_pipeline(StandardScaler(), RidgeClassifier()).fit(1.7e18 + 1e15 * X, Y)
    slope = bl.load_model(estimator).preparation.slope.diagonal()
    assert slope * estimator[0].scale_ == pytest.approx(1, rel=1e-12)


def test_no_file_runs_code_unasked(tmp_path):
    estimator = make_pipeline(FunctionTransformer(np.linalg.pinv), "passthrough")
    skops.io.dump(estimator, tmp_path / "model.skops")
    joblib.dump(RidgeClassifier().fit(X, Y), tmp_path / "model.joblib")
    for name in ("model.skops", "model.joblib"):
        with pytest.raises(bl.InputError, match="trust_code=True"):
            bl.load_model(tmp_path / name)
    assert bl.load_model(tmp_path / "model.joblib", trust_code=True).class_names == [*"012"]


@pytest.mark.parametrize("field", ["children_left", "feature"])
def test_a_damaged_tree_is_refused_before_it_is_called(tmp_path, field):
    forest = RandomForestClassifier(2).fit(X, Y)
    getattr(forest.estimators_[1].tree_, field)[0] = 10_000
    skops.io.dump(forest, tmp_path / "model.skops")
    with pytest.raises(bl.InputError, match="points outside"):
        bl.load_model(tmp_path / "model.skops")


def test_a_search_that_is_fitted_again_is_the_same_model():
    def fitted():
        search = GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2)
        return bl.load_model(search.fit(X, X[:, 0] > X[:, 0].mean()))

    assert fitted().fingerprint == fitted().fingerprint
