"""Tables: CSV files and DataFrames, and threats given by column."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import brinkline as bl
from brinkline.attacks.table import METHODS
from brinkline.core.norms import NORMS
from brinkline.core.threat import Threat
from brinkline.inputs.tables.reading import read_table

RANDOM = np.random.default_rng(0)
LOANS = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 80, 80),
        "income": RANDOM.uniform(0, 1e5, 80).round(2),
        "town": RANDOM.choice(["Bern", "Chur", "Sion"], 80),
        "note": "none",
    }
)
SCORE = LOANS.age / 60 + LOANS.income / 1e5 + (LOANS.town == "Bern") / 4
GRANTED = np.where(SCORE > 1.4, "yes", "no")
CLEAN = "age,income,town,note,granted\n30,1234.5,Sion,,no\n61,80000,Bern,x,yes\n"


def lender(last):
    columns = make_column_transformer(
        (OneHotEncoder(), ["town"]), (StandardScaler(), ["income", "age"])
    )
    return make_pipeline(columns, last).fit(LOANS, GRANTED)


def read(tmp_path, text, model=None, **options):
    path = tmp_path / "loans.CSV"
    path.write_bytes(text.encode())
    return read_table(path, model and bl.load_model(model), options, [])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffLoans;;;;\r\n\r\nAge;INCOME;Town;Note;Granted\r\n30;1.234,5;sion;;No\r\n;;;;\r\n"
        "61;80000;\uff22ERN;x;YES\r\n",
        ',granted,town,id,note,income,age\n0,no,Sion,7,,"1,234.5",30\n1,yes,Bern,8,x,8e4,61.0\n',
        "30,1234.5,Sion,,no\n61,80000,Bern,,yes\n".replace(",,", ",-,"),
    ],
)
def test_every_spelling_of_a_csv_gives_the_same_table(tmp_path, text):
    table = read(tmp_path, text, lender(LogisticRegression()))
    assert table.x.tolist() == [[30, 1234.5, 2, 0], [61, 80000, 0, 0]]
    assert (table.y.tolist(), table.feature_names) == ([0, 1], list(LOANS))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1234.5", "", "'income' in line 2 .* is empty"),
        ("80000", "80k", "line 3 .* holds '80k'"),
        ("1234.5", '"1,234"', "decimals or thousands"),
        ("80000", '"8,5"', "other cells have '.' for decimals"),
        ("Sion", "Genf", "holds 'Genf', .* 'Bern', 'Chur', 'Sion'"),
        ("yes", "maybe", "clear which|holds 'maybe'"),
        ("income", "incme", "Did you mean 'incme'"),
    ],
)
def test_a_faulty_cell_is_named(tmp_path, old, new, message):
    with pytest.raises(bl.InputError, match=message):
        read(tmp_path, CLEAN.replace(old, new), lender(LogisticRegression()))


def test_the_label_column_is_not_guessed_where_two_would_do(tmp_path):
    text = "a,b,c\n1,0.5,0\n0,0.25,1\n"
    with pytest.raises(bl.InputError, match="--label"):
        read(tmp_path, text)
    table = read(tmp_path, text, label="A")
    assert (table.y.tolist(), table.feature_names) == ([1, 0], ["b", "c"])


@pytest.mark.parametrize("last", [LogisticRegression(), RandomForestClassifier(5, random_state=0)])
def test_a_pipeline_on_a_dataframe_is_settled_in_the_users_units(last):
    model, eps = lender(last), {"Age": 3.5, "income": "10%"}
    options = {"eps": eps, "bounds": {"age": (18, 80), "income": (0, 1e5)}, "integer": "age"}
    result = bl.evaluate(model, LOANS.assign(granted=GRANTED).iloc[:, ::-1], **options)
    assert 0 < result.certified_accuracy == result.robust_accuracy < result.clean_accuracy
    age, income, town, _ = result.adversarial.numpy().T
    towns = np.array(result.details["categories"]["town"])[town.astype(int)]
    assert (towns == LOANS.town).all()
    assert set(age - LOANS.age) <= set(range(-3, 4))
    assert abs(income - LOANS.income).max() <= 1e4
    answers = model.predict(LOANS.assign(age=age, income=income))
    assert (answers != GRANTED).tolist() == result.broken.tolist()
    assert result.details["threat"]["integer"] == [0]
    written = {"eps": "age=3.5, income=10000", "bounds": "age=18:80,income=0:1e5", "integer": [0]}
    assert torch.equal(bl.evaluate(model, (LOANS, GRANTED), **written).broken, result.broken)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": {"agee": 1}}, "Did you mean 'age'"),
        ({"eps": 1, "integer": ["income"]}, "'income' is to hold whole numbers, but in row 0"),
        ({"eps": 1, "frozen": 4}, "numbered 0 to 3"),
        ({"eps": 1, "bounds": {"age": (30, 40)}}, "column 'age' holds"),
        ({"eps": "age=1,income"}, "no column|name=value"),
    ],
)
def test_a_threat_that_does_not_fit_the_table_is_refused(options, message):
    with pytest.raises(bl.InputError, match=message):
        bl.evaluate(lender(LogisticRegression()), (LOANS, GRANTED), **options)


@pytest.mark.parametrize(
    "name", [name for name in METHODS if name not in ("substitute", "transfer")]
)
def test_every_attack_keeps_whole_numbers_whole_and_frozen_columns_still(name):
    model = torch.nn.Linear(4, 2)
    model.weight.data, model.bias.data = (
        torch.tensor([[0.0] * 4, [1, 0.7, 0.1, 2]]),
        torch.tensor([0, -14.0]),
    )
    x = torch.tensor([[3, 4, 0.5, 3.25], [4, 2, 7.5, 3.1]])
    options = {"eps": 3} if METHODS[name].needs_radius else {}
    options |= {} if METHODS[name].needs_gradient else {"queries": 150}
    options |= {"variant": "f"} if name == "jsma" else {}  # Z needs class 0's logit to fall
    found = bl.attack(
        model, (x, [0, 0]), name, bounds=(0, 9), integer=[0, 1], frozen=[3], **options
    )
    assert found.success.all()
    assert (model(found.adversarial).argmax(1) == 1).all()
    assert torch.equal(found.adversarial[:, :2], found.adversarial[:, :2].round())
    assert torch.equal(found.adversarial[:, 3], x[:, 3])


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
@given(seed=st.integers(0, 999), eps=st.sampled_from([0.5, 1.0, 2.0, 2.7]), wide=st.booleans())
def test_admitted_points_are_allowed_and_stay(norm, seed, eps, wide):
    random, dtype = torch.Generator().manual_seed(seed), torch.float64 if wide else torch.float32
    levels = torch.tensor([1.0, 1, 1, 0, 0]).double()
    radius = torch.tensor(round(eps) if norm == "l0" else eps, dtype=torch.float64)
    threat = Threat(NORMS[norm], radius, *torch.tensor([-0.5, 5.5], dtype=dtype), levels=levels)
    origin = threat.on_grid(5 * torch.rand(20, 5, generator=random, dtype=dtype))
    point = origin + 2 * torch.randn(20, 5, generator=random, dtype=dtype)
    admitted = threat.admit(origin, point)
    for each in (admitted, *threat.other_roundings(origin, point)):
        assert threat.allows(origin, each).all()
    assert torch.equal(threat.admit(origin, admitted)[:, :3], admitted[:, :3])
    assert not threat.allows(origin, origin + 0.1).any()


def test_histogram_boosting_keeps_its_own_categories():
    table = LOANS.drop(columns="note").astype({"town": "category"})
    model = HistGradientBoostingClassifier(max_iter=3, categorical_features=["town"])
    found = bl.attack(model.fit(table, GRANTED), (table, GRANTED), "square", eps="50%", queries=30)
    age, income, _ = found.adversarial.numpy().T
    fooled = model.predict(table.assign(age=age, income=income)) != GRANTED
    assert fooled.tolist() == found.success.tolist()
    assert found.success_rate > 0.5


def encoding(*before):
    encoder = make_pipeline(*before, OneHotEncoder())
    steps = (encoder, ["town"]), (StandardScaler(), ["age", "income"])
    return make_pipeline(make_column_transformer(*steps), LogisticRegression())


def imputing_first():
    filling = make_column_transformer(
        (SimpleImputer(strategy="most_frequent"), ["town"]),
        ("passthrough", ["age", "income"]),
        verbose_feature_names_out=False,
    )
    return make_pipeline(filling.set_output(transform="pandas"), encoding())


ENCLOSED_ENCODERS = {
    "notes of gaps": lambda: encoding(SimpleImputer(strategy="most_frequent", add_indicator=True)),
    "two column transformers": imputing_first,
    "voting": lambda: VotingClassifier([("one", encoding()), ("other", encoding())]),
    "calibrated": lambda: CalibratedClassifierCV(encoding(), cv=2),
    "threshold": lambda: FixedThresholdClassifier(encoding(), threshold=0.3),
}


@pytest.mark.parametrize("name", ENCLOSED_ENCODERS)
def test_categories_are_found_wherever_the_encoder_is(name):
    x, y = LOANS[["age", "income", "town", "note"]], SCORE.median() < SCORE
    with_gap = x.assign(town=x.town.where(x.index > 0)) if name == "notes of gaps" else x
    model = ENCLOSED_ENCODERS[name]().fit(with_gap, y)

    found = bl.attack(model, (x[:8], y[:8]), "rays", eps={"age": 30}, queries=12)

    assert found.details["categories"] == {"town": ["Bern", "Chur", "Sion"]}
    changed = x[:8].assign(age=found.adversarial[:, 0].numpy())
    assert found.success.tolist() == (model.predict(changed) != y[:8]).tolist()


@pytest.mark.parametrize("column", ["kind", "size", "label"])
def test_a_gap_in_a_nullable_column_is_named(column):
    table = pd.DataFrame({"kind": [*"abab"], "size": [1, 2, 3, 4], "label": [*"nnyy"]})
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(table.iloc[:, :2], table["label"])
    table = table.convert_dtypes()
    table.loc[2, column] = pd.NA
    with pytest.raises(bl.InputError, match=f"column '{column}' in row 2 holds"):
        bl.evaluate(model, table, eps=1)
