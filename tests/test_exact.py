"""Exact answers for linear models and trees, against brute force and closed forms."""

import itertools
import time

import numpy as np
import pytest
from scipy import optimize
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import brinkline as bl
from brinkline.evaluation import exact_first
from brinkline.inputs.estimators.survey import Shape
from brinkline.proofs.structured.linear import LinearSolver
from brinkline.proofs.structured.program import Program
from brinkline.proofs.structured.trees import TreeSolver

POWERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
SIDE = 7
LATTICE = np.array(list(itertools.product(range(SIDE), repeat=3)), float)
WHOLE = {"bounds": (0, SIDE - 1), "integer": [0, 1, 2]}
MODELS = {
    # An even count of trees with pure leaves ties often.
    "forest": lambda: RandomForestClassifier(4, random_state=0),
    "scaled forest": lambda: make_pipeline(StandardScaler(), ExtraTreesClassifier(4, max_depth=3)),
    "rotated forest": lambda: make_pipeline(PCA(2), RandomForestClassifier(3, max_depth=2)),
    "bagging": lambda: BaggingClassifier(n_estimators=3, max_features=2),
    "adaboost": lambda: AdaBoostClassifier(n_estimators=5),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=3, max_depth=2, learning_rate=0.7),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=3, learning_rate=0.7),
    "logistic": lambda: make_pipeline(StandardScaler(), PCA(2), LogisticRegression()),
    "duels": lambda: make_pipeline(StandardScaler(), SVC(kernel="linear", C=0.01)),
}


def fitted(model, classes, seed=0, whole=True, rows=6):
    random = np.random.default_rng(seed)
    x = random.uniform(0, SIDE - 1, (90, 3))
    x = x.round() if whole else x
    scores = (x - 3) @ random.normal(size=(3, classes)) + random.normal(size=(90, classes))
    y = np.concatenate([scores.argmax(1)[:-classes], np.arange(classes)])
    model.set_params(**{key: seed for key in model.get_params() if key.endswith("random_state")})
    return model.fit(x, y), x[:rows], y[:rows]


def least_sizes(model, x, y, points, norm, targets=None, unit=1):
    """By asking the model about every point."""
    answers = model.predict(points)
    fools = answers != y[:, None] if targets is None else answers == targets[:, None]
    sizes = np.linalg.norm((points - x[:, None]) / unit, POWERS[norm], axis=2)
    return np.where(fools, sizes, np.inf).min(1)


def check_on_lattice(name, norm, classes, targeted, seed=0):
    model, x, y = fitted(MODELS[name](), classes, seed)
    targets = (y + 1) % classes if targeted else None
    truth = least_sizes(model, x, y, LATTICE, norm, targets)
    found = bl.distance(model, (x, y), norm=norm, targets=targets, **WHOLE)
    assert found.distance.numpy() == pytest.approx(truth)
    assert found.exact.all()
    eps = 1 if norm in ("linf", "l0") else 2
    result = bl.evaluate(model, (x, y), norm=norm, eps=eps, targets=targets, **WHOLE)
    robust = (truth > eps) & (model.predict(x) == y)
    assert (~result.broken).tolist() == result.certified.tolist() == robust.tolist()


@pytest.mark.parametrize(("place", "name"), list(enumerate(MODELS)))
def test_whole_number_tables_agree_with_brute_force(place, name):
    norms = list(POWERS)
    check_on_lattice(name, norms[place % 4], 2, targeted=False)
    check_on_lattice(name, norms[(place + 1) % 4], 3, targeted=place % 2 == 1)


@pytest.mark.parametrize("norm", POWERS)
def test_a_forest_on_real_numbers_agrees_with_brute_force(norm):
    model, x, y = fitted(RandomForestClassifier(4, max_depth=3), 2, whole=False)
    trees = [each.tree_ for each in model.estimators_]
    cuts = [np.concatenate([t.threshold[t.feature == f] for t in trees]) for f in range(3)]
    truth = []
    for row, label in zip(x, y, strict=True):
        # The closest point of each cell keeps the row's value, or lies beside a threshold.
        sides = [
            [own, *(cut + 1e-6 * np.sign(cut - own))] for own, cut in zip(row, cuts, strict=True)
        ]
        points = np.array(list(itertools.product(*sides)))
        truth += list(least_sizes(model, row[None], label[None], points, norm))
    found = bl.distance(model, (x, y), norm=norm, bounds=None)
    assert found.distance.numpy() == pytest.approx(truth, rel=2e-5, abs=2e-6)
    assert found.exact.all()
    assert (model.predict(found.adversarial.numpy().astype(np.float32)) != y).all()


@pytest.mark.parametrize("model", [RandomForestClassifier(4), LinearSVC()])
def test_a_radius_per_column_and_a_frozen_column_agree_with_brute_force(model):
    model, x, y = fitted(model, 3, rows=20)
    result = bl.evaluate(model, (x, y), norm="l2", eps=[1.2, 3, 9], frozen=[2], **WHOLE)
    robust = least_sizes(model, x, y, LATTICE, "l2", unit=np.array([1.2, 3, 1e-9])) > 1
    assert 0 < robust.sum() < (model.predict(x) == y).sum()
    assert (~result.broken).tolist() == result.certified.tolist() == robust.tolist()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_logistic_regression_meets_the_closed_form(norm, dual):
    model, x, y = fitted(LogisticRegression(), 2, whole=False, rows=40)
    margin = model.decision_function((x - 1) / 2) * (2 * y - 1)
    truth = margin.clip(0) / np.linalg.norm(model.coef_[0] / 2, dual)
    options = {"norm": norm, "bounds": None, "mean": 1, "std": 2}
    found = bl.distance(model, (x, y), **options)
    assert found.distance.numpy() == pytest.approx(truth, rel=1e-5)
    assert found.exact.all()
    result = bl.evaluate(model, (x, y), eps=1.5, **options)
    assert (~result.broken).tolist() == result.certified.tolist() == (truth > 1.5).tolist()
    radii, accuracy = result.curve
    assert accuracy.tolist() == pytest.approx(
        [(truth > radius).mean() for radius in radii.tolist()]
    )


def test_a_target_must_beat_every_class_within_the_bounds():
    model, x, y = fitted(LogisticRegression(), 4, whole=False)
    found = bl.distance(model, (x, y), norm="l2", targets=2, bounds=(0, 6))

    def leads(point):
        scores = model.coef_ @ point + model.intercept_
        return np.delete(scores[2] - scores, 2)

    limits = {"bounds": [(0, 6)] * 3, "constraints": {"type": "ineq", "fun": leads}, "tol": 1e-12}
    truth = [optimize.minimize(lambda p, r=row: (p - r) @ (p - r), row, **limits).fun for row in x]
    assert found.distance.numpy() == pytest.approx(np.sqrt(truth), rel=1e-4, abs=1e-6)
    assert found.exact.all()


@pytest.mark.parametrize(("eps", "stands"), [(0.5 + 2e-8, True), (0.5 + 4e-8, False)])
def test_a_threshold_is_crossed_only_once_float32_sees_it(eps, stands):
    model = DecisionTreeClassifier().fit([[0.0], [1.0]], [0, 1])
    result = bl.evaluate(model, (np.zeros((1, 1)), [0]), eps=eps)
    assert (model.predict([[eps]])[0] == 0) == stands
    assert result.certified.tolist() == (~result.broken).tolist() == [stands]


@pytest.mark.parametrize(("label", "stands"), [(0, True), (1, False)])
def test_a_tie_goes_to_the_first_class(label, stands):
    model = DecisionTreeClassifier().fit([[0.0], [1.0], [1.0]], [label, 0, 1])
    result = bl.evaluate(model, (np.zeros((1, 1)), [label]), eps=1)
    assert result.certified.tolist() == (~result.broken).tolist() == [stands]


def test_a_row_that_times_out_is_never_proved(monkeypatch):
    model, x, y = fitted(RandomForestClassifier(9), 2, whole=False, rows=40)
    options = {"eps": 1.0, "bounds": (0, 6), "effort": "quick"}
    full = bl.evaluate(model, (x, y), **options)
    monkeypatch.setitem(exact_first.SECONDS, "quick", 0)
    cut = bl.evaluate(model, (x, y), **options)
    assert cut.certified_accuracy < full.certified_accuracy == full.robust_accuracy
    assert not (cut.certified & ~full.certified).any()
    assert full.robust_accuracy <= cut.robust_accuracy <= cut.clean_accuracy
    assert "not-exact" in [finding.kind for finding in cut.findings]


def test_a_subclass_is_not_proved_by_its_parents_rule():
    class Stricter(LogisticRegression):
        def predict(self, x):
            return (self.decision_function(x) > 3).astype(int)

    model, _, _ = fitted(Stricter(), 2)
    assert bl.load_model(model).no_proof == "there is no exact method for this Stricter"


def test_a_replaced_predict_is_not_proved_by_the_classes_rule():
    model, _, _ = fitted(LogisticRegression(), 2)
    model.predict = lambda x: (model.decision_function(x) > 3).astype(int)
    assert bl.load_model(model).no_proof


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_step_that_turns_a_column_round_gives_no_false_proof(monkeypatch, is_seen):
    if not is_seen:  # then the thresholds, carried back, disagree with predict
        monkeypatch.setattr(Shape, "times", lambda shape, weight: shape)
    turned = FeatureUnion([("all", StandardScaler())], transformer_weights={"all": -1})
    model, x, y = fitted(make_pipeline(turned, DecisionTreeClassifier(max_depth=2)), 2)
    result = bl.certify(model, (x, y), eps=SIDE - 1, **WHOLE)
    assert result.certified_accuracy == result.robust_accuracy == 0


@pytest.mark.parametrize(("scale", "start"), [(1e11, 0), (1e15, 1.7e18)])
def test_a_columns_units_do_not_change_the_answer(scale, start):
    _, x, y = fitted(LogisticRegression(), 4, whole=False, rows=90)
    found = []
    for rows, whole in ((x, None), ((x * scale + start).round(), [0, 1, 2])):
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, y)
        threat = {"eps": "30%", "bounds": "data", "integer": whole}
        found.append(bl.evaluate(model, (rows[:20], y[:20]), targets=(y[:20] + 1) % 4, **threat))
    assert found[0].certified.tolist() == found[1].certified.tolist() == (~found[1].broken).tolist()
    assert 0 < found[0].certified_accuracy < found[0].clean_accuracy


def test_factors_that_the_solver_drops_do_not_make_a_program_infeasible():
    program = Program()
    amount = program.variables(1, high=1e12)
    program.require(1, (0, amount, 1e-10), low=1)
    assert program.solve(amount, 0, np.inf, best=False).bound < np.inf


def test_a_program_that_only_fractions_solve_is_infeasible():
    program = Program()
    pair = program.variables(2, whole=True)
    program.require(1, (0, pair, 2), low=1, high=1)
    assert program.solve(pair, 1, np.inf, best=True).bound == np.inf


@pytest.mark.parametrize("norm", POWERS)
def test_a_plain_linear_model_needs_no_work_row_by_row(monkeypatch, norm):
    model, x, y = fitted(LogisticRegression(), 4, whole=False, rows=30)
    options = {"norm": norm, "bounds": (0, SIDE - 1)}
    with monkeypatch.context() as patch:
        patch.setattr(LinearSolver, "answer", None)
        found = bl.distance(model, (x, y), **options)
    assert found.exact.all()
    # Some class is reached first, and aiming at it takes the other route.
    aimed = bl.distance(model, (x, y), targets=model.predict(found.adversarial.numpy()), **options)
    assert found.distance.numpy() == pytest.approx(aimed.distance.numpy(), rel=2e-4)


def test_a_forests_work_is_kept_in_parts(monkeypatch):
    monkeypatch.setattr(exact_first, "_PART_ROWS", 4)
    model, x, y = fitted(DecisionTreeClassifier(max_depth=2), 2, rows=8)
    seen = []
    bl.distance(model, (x, y), progress=lambda done, total: seen.append(done), **WHOLE)
    assert seen == [0, 4, 8]


def test_a_time_limit_keeps_what_the_solver_has_found(monkeypatch):
    now, answer = [0.0], TreeSolver.answer

    def slowly(solver, question):
        now[0] += 0.1
        return answer(solver, question)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(TreeSolver, "answer", slowly)
    model, x, _ = fitted(DecisionTreeClassifier(max_depth=2), 2, rows=20)
    found = bl.distance(model, (x, model.predict(x)), time_limit=0.55, **WHOLE)
    assert found.success.tolist() == [True] * 5 + [False] * 15
    assert [finding.kind for finding in found.findings] == ["unfinished"]
