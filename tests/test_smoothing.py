"""Smoothing a linear model gives the model itself, so its true radii have a closed form."""

import json

import numpy as np
import pytest
import torch
from models import Wrapped, linear_model, rows_for
from scipy.stats import norm

import brinkline as bl
from brinkline.cli.main import main

MODEL = linear_model(features=6, classes=2)
X, Y = rows_for(MODEL, 40)
with torch.no_grad():
    DISTANCE = MODEL(X).diff()[:, 0].abs() / MODEL[1].weight.diff(dim=0).norm()


def test_radii_are_just_below_the_true_distances():
    found = bl.certify_smoothed(MODEL, (X, Y), sigma=0.3)
    assert (found.radius <= DISTANCE).all()
    assert (found.radius >= 0.85 * DISTANCE - 0.03).all()
    assert torch.equal(found.answer, Y.masked_fill(found.abstained, -1))
    assert found.accuracy_at(0.2) == pytest.approx((found.radius > 0.2).float().mean())
    again = bl.certify_smoothed(MODEL, (X, Y), sigma=0.3, limit=3, batch_size=999)
    assert torch.equal(again.radius, found.radius[:3])


def test_wrong_claims_are_as_rare_as_alpha():
    x = X[DISTANCE.argsort()[20]].expand(400, -1)
    found = bl.certify_smoothed(MODEL, (x, MODEL(x).argmax(1)), sigma=0.4, draws=400, alpha=0.1)
    assert 0.03 < (found.radius > DISTANCE.sort().values[20]).float().mean() < 0.13


def test_a_unanimous_vote_gives_the_largest_radius_even_to_a_wrong_answer():
    row = DISTANCE.argmax()[None]
    found = bl.certify_smoothed(MODEL, (X[row], 1 - Y[row]), sigma=0.01, draws=100_000)
    assert float(found.radius) == pytest.approx(0.01 * norm.ppf(0.001**1e-5))
    assert (found.accuracy_at(0), found.mean_radius) == (0, 0)


def test_it_abstains_on_the_boundary_on_nan_and_on_a_rejection():
    x, y = torch.full((1, 6), 0.5), torch.tensor([0])
    assert bl.certify_smoothed(MODEL, (x, y), sigma=0.3).abstention_rate == 1
    assert bl.predict_smoothed(MODEL, (x, y), sigma=0.3, seed=0).tolist() == [-1]

    def nan_outside_the_box(x):
        return MODEL(x) + 0 * x.sqrt().sum(1, keepdim=True)

    rejecting = Wrapped(MODEL, after=lambda z: torch.cat([z, z.amax(1, keepdim=True) + 1], 1))
    for model, options in ((nan_outside_the_box, {}), (rejecting, {"reject": -1})):
        found = bl.certify_smoothed(model, (X[:3], Y[:3]), sigma=2, draws=200, **options)
        assert found.abstention_rate == 1


def test_prediction_gives_the_class_wherever_the_vote_is_clear():
    answers = bl.predict_smoothed(MODEL, X, sigma=0.3, seed=0)
    assert torch.equal(answers[DISTANCE > 0.1], Y[DISTANCE > 0.1])
    assert ((answers == Y) | (answers == -1)).all()


def test_labels_that_show_only_under_noise_do_not_vote_as_one():
    """Off the rows and the corners, the answer is 5 or 7 with equal chances, or 9 for sure."""

    def labels(x):
        is_noisy = (x[:, 0] * 2).frac() != 0
        return is_noisy * torch.where(x[:, 1] > 0.75, 9, 5 + 2 * (x[:, 0] > 0.5))

    x = torch.tensor([[0.5, 0.5], [0.5, 1]])
    assert bl.predict_smoothed(labels, x, sigma=0.05, draws=200, seed=0).tolist() == [-1, 9]
    found = bl.certify_smoothed(labels, (x, torch.tensor([0, 0])), sigma=0.05, draws=200)
    assert (found.abstained.tolist(), found.accuracy_at(0)) == ([True, False], 0)


@pytest.mark.parametrize(
    "options", [{"sigma": 0}, {"sigma": "wide"}, {"alpha": 0.7}, {"draws": 5}, {"targets": 1}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(bl.InputError, match=next(iter(options))):
        bl.certify_smoothed(MODEL, (X, Y), **{"sigma": 0.3, **options})


def test_a_random_model_is_refused():
    with pytest.raises(bl.InputError, match="random"):
        bl.certify_smoothed(Wrapped(MODEL, lambda x: x + torch.randn(6)), (X, Y), sigma=0.3)


def test_training_with_noise_gives_larger_radii(tmp_path, monkeypatch, capsys):
    """One feature tells the class without fail but faintly; the other is loud and mostly right."""
    monkeypatch.chdir(tmp_path)
    y = np.arange(256) % 2
    loud = np.where(np.arange(256) % 32 < 2, 1 - y, y)
    np.savez("rows.npz", x=np.stack([0.5 + 0.01 * y, loud], 1).astype("float32"), y=y)
    radii = {}
    for recipe in ("standard", "noise"):
        for command in (
            f"train {recipe} rows.npz --epochs 20 --out {recipe}",
            f"smooth {recipe} rows.npz --sigma 0.25 --draws 500 --limit 32 --out {recipe}-radii",
        ):
            with pytest.raises(SystemExit) as stopped:
                main(command.split())
            assert not stopped.value.code
        stored = json.loads((tmp_path / f"{recipe}-radii" / "result.json").read_text())
        assert "certified_accuracy" not in stored
        radii[recipe] = stored["mean_radius"]
    assert radii["noise"] > max(2 * radii["standard"], 0.2)
    found = bl.load("noise-radii")
    for text in (capsys.readouterr().out, found.to_html(), found.to_markdown()):
        assert "smoothed classifier" in text
    assert "certified_radius" in found.to_csv()


def test_bare_bytes_are_read_as_labelled_ones_are():
    pixels = (X * 255).round().byte()
    options = {"sigma": 0.05, "draws": 100, "seed": 0, "bounds": (-1, 1)}

    bare, labelled = (bl.predict_smoothed(MODEL, data, **options) for data in (pixels, (pixels, Y)))

    assert torch.equal(bare, labelled)
