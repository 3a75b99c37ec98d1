"""`distance`, and `evaluate` in L0 and L1, against exact answers."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from models import Wrapped, linear_model, rows_for, small_cnn
from optima import smallest_change, smallest_change_to
from torch import nn

import brinkline as bl
from brinkline.attacks.smallest_change import PLANS
from brinkline.cli.main import main
from brinkline.core.norms import NORMS

MODEL = linear_model()
X, Y = rows_for(MODEL, 16)
EVERY_NORM = ["linf", "l2", "l1", "l0"]


def assert_optimal(found, optimum):
    ratio = found.distance / optimum
    assert ratio.min() > 0.9999
    assert ratio.max() < 1.01


def kinds(result):
    return {finding.kind for finding in result.findings if finding.casts_doubt}


@pytest.mark.parametrize("norm", EVERY_NORM)
@pytest.mark.parametrize(("classes", "rows"), [(2, 16), (10, 16), (1000, 4)])
def test_linear_models_get_their_optimum(norm, classes, rows):
    model = linear_model(classes=classes, seed=classes)
    x, _ = rows_for(model, rows)
    x = (2 * x - 0.5).clamp(0, 1)  # half the values lie on a bound
    y = model(x).argmax(1)
    found = bl.distance(model, (x, y), norm=norm)
    assert_optimal(found, smallest_change(model, x, y, norm))
    assert (model(found.adversarial).argmax(1) != y).all()
    assert torch.equal(found.distance, NORMS[norm].size(found.adversarial - x))
    assert found.trustworthy


def test_pixels_count_once_whatever_their_channels():
    x, y = rows_for(MODEL, 16, shape=(3, 2, 4))
    found = bl.distance(MODEL, (x, y), norm="l0-pixels")
    assert_optimal(found, smallest_change(MODEL, x, y, "l0-pixels"))


def test_a_steep_class_with_the_lowest_logit_is_not_overlooked():
    model = linear_model(classes=300)
    x, y = rows_for(model, 1)
    steep = (int(y) + 1) % 300
    with torch.no_grad():
        model[-1].weight[steep] *= 1000
        model[-1].bias[steep] -= model(x)[0, steep] + 30
    assert model(x).argmin() == steep
    assert_optimal(bl.distance(model, (x, y)), smallest_change(model, x, y, "l2"))


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_targeted_distances_match_a_general_solver(norm):
    x, y, targets = X[:6], Y[:6], (Y[:6] + 1) % 5
    found = bl.distance(MODEL, (x, y), norm=norm, targets=targets)
    assert_optimal(found, smallest_change_to(MODEL, x, targets, norm))
    assert torch.equal(MODEL(found.adversarial).argmax(1), targets)


def test_targeted_l0_matches_brute_force():
    model = linear_model(features=7, classes=3)
    x, y = rows_for(model, 10)
    targets = (y + 1) % 3
    choices = torch.tensor(list(product([0.0, 1.0, torch.nan], repeat=7)))
    points = torch.where(choices.isnan(), x[:, None], choices)
    reached = model(points.flatten(0, 1)).argmax(1).view(10, -1) == targets[:, None]
    fewest = choices.isfinite().sum(1).float().masked_fill(~reached, torch.inf).amin(1)
    assert torch.equal(bl.distance(model, (x, y), norm="l0", targets=targets).distance, fewest)


@pytest.mark.parametrize("norm", EVERY_NORM)
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scales_of_logits_and_data_do_not_matter(norm, scale):
    model = Wrapped(MODEL, before=lambda x: x / 255, after=lambda logits: scale * logits)
    found = bl.distance(model, (255 * X, Y), norm=norm, bounds=(0, 255))
    assert_optimal(found, smallest_change(MODEL, X, Y, norm) * (1 if norm == "l0" else 255))


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", torch.inf)])
def test_without_bounds_the_distance_is_the_margin_over_the_dual_norm(norm, dual):
    model = linear_model(classes=2)
    x, y = rows_for(model, 8)
    with torch.no_grad():
        optimum = model(x).diff().abs()[:, 0] / model[-1].weight.diff(dim=0).norm(dual)
    assert_optimal(bl.distance(model, (x, y), norm=norm, bounds=(-np.inf, np.inf)), optimum)


@pytest.mark.parametrize("norm", EVERY_NORM)
def test_the_batch_size_does_not_matter(norm):
    model = small_cnn().double()
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(3, 3, 8, 8, generator=generator, dtype=torch.float64)
    data = (x, model(x).argmax(1))
    small, large = (bl.distance(model, data, norm=norm, batch_size=n) for n in (5, 64))
    assert small.distance == pytest.approx(large.distance, rel=1e-3)


@pytest.mark.parametrize(("norm", "optimum"), [("l1", 0.61), ("l0", 1)])
def test_a_unit_that_only_a_whole_swing_wakes_is_found(norm, optimum, monkeypatch):
    # The swings come in the second round.
    monkeypatch.setitem(PLANS, "thorough", replace(PLANS["thorough"], rounds=2, stretch=1))

    class Trap(nn.Module):
        def forward(self, x):
            rival = 0.2 * x[:, 1:].sum(1) + 100 * (x[:, 0] - 0.6) * (x[:, 0] > 0.6)
            return torch.stack([torch.ones_like(rival), rival], 1)

    data = (torch.zeros(1, 12), torch.zeros(1))
    assert_optimal(bl.distance(Trap(), data, norm=norm, effort="thorough"), optimum)


@pytest.mark.parametrize("norm", EVERY_NORM)
def test_rows_that_cannot_be_fooled_have_no_distance(norm):
    model = linear_model(classes=2)
    with torch.no_grad():
        model[-1].bias[0] += 1000
    found = bl.distance(model, (X[:2], torch.tensor([0, 1])), norm=norm)
    assert found.success.tolist() == [False, True]
    assert found.distance.tolist() == [torch.inf, 0]
    assert torch.equal(found.adversarial, X[:2])
    assert found.figures()["median"] is None
    assert found.accuracy_at(torch.inf) == 0.5
    assert kinds(found) == {"unfooled"}


def test_the_curve_and_median_survive_saving(tmp_path):
    y = torch.cat([(Y[:2] + 1) % 5, Y[2:]])
    bl.distance(MODEL, (X, y)).save(tmp_path)
    found = bl.load(tmp_path)
    radii, accuracy = found.curve
    assert radii[0] == 0
    assert accuracy.tolist() == [standing / 16 for standing in range(14, -1, -1)]
    assert accuracy.tolist() == [found.accuracy_at(radius) for radius in radii]
    assert found.median == pytest.approx(np.median(found.distance))
    assert json.loads((tmp_path / "result.json").read_text())["median"] == found.median


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Wrapped(MODEL, before=lambda x: x + 0.1 * torch.randn_like(x)), {"norm": "l0"}, "random"),
        (MODEL, {"effort": "huge"}, "unknown effort"),
        (MODEL, {"norm": "l3"}, "unknown norm"),
    ],
)
def test_refusals_name_their_cause(model, options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.distance(model, (X, Y), **options)


@pytest.mark.parametrize(
    "habit",
    [
        {"before": lambda x: (8 * x).round() / 8},
        {"before": lambda x: x + 0.002 * torch.sin(20_000 * x)},
        {"before": lambda x: torch.cat([x[:, :12], x[:, 12:].detach()], 1)},
        {"after": lambda logits: (1000 * logits).softmax(1)},
    ],
    ids=["rounded", "rippled", "half detached", "saturated"],
)
def test_masked_gradients_cast_doubt(habit):
    found = bl.distance(Wrapped(MODEL, **habit), (X, Y), effort="quick")
    assert "masked-gradient" in kinds(found)


def test_a_model_that_turns_gradients_off_is_mended():
    found = bl.distance(Wrapped(MODEL, before=torch.Tensor.detach), (X, Y))
    assert_optimal(found, smallest_change(MODEL, X, Y, "l2"))


def test_a_surrogate_that_differs_cannot_make_distances_larger():
    other = linear_model()
    other[-1].weight.data[:, :12] *= 0.5
    other[-1].bias.data = -0.5 * other[-1].weight.data.sum(1)
    assert_optimal(bl.distance(MODEL, (X, Y), surrogate=other), smallest_change(MODEL, X, Y, "l2"))


def test_a_half_precision_model_is_fooled_just_past_its_own_boundary():
    found = bl.distance(linear_model().bfloat16(), (X, Y))
    assert found.trustworthy
    assert (found.distance < 1.1 * smallest_change(MODEL, X, Y, "l2") + 0.01).all()


def test_the_command_prints_and_saves(tmp_path, capsys):
    factory, data, out = tmp_path / "net.py", tmp_path / "rows.npz", tmp_path / "out"
    factory.write_text("from models import linear_model\n")
    np.savez(data, x=X, y=Y)
    with pytest.raises(SystemExit) as ended:
        main(["distance", f"{factory}:linear_model", str(data), "--norm", "l1", "--out", str(out)])
    assert ended.value.code == 0
    assert "Median change" in capsys.readouterr().out
    assert_optimal(bl.load(out), smallest_change(MODEL, X, Y, "l1"))


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize(("norm", "eps"), [("l0", 0), ("l0", 1), ("l1", 0), ("l1", 0.3)])
def test_evaluate_is_exact_on_linear_models(classes, norm, eps):
    model = linear_model(features=48, classes=classes)
    x, y = rows_for(model, 30)
    result = bl.evaluate(model, (x, y), norm=norm, eps=eps, effort="quick")
    assert torch.equal(result.broken, smallest_change(model, x, y, norm) <= eps)
    assert NORMS[norm].size(result.adversarial.double() - x).max() <= eps


def test_evaluate_holds_l1_to_a_radius_per_feature():
    units = torch.logspace(0, 4, 24)
    model = Wrapped(MODEL, before=lambda x: x / units)
    result = bl.evaluate(model, (X * units, Y), norm="l1", eps=0.4 * units, bounds=(0, units))
    assert torch.equal(result.broken, smallest_change(MODEL, X, Y, "l1") <= 0.4)


@pytest.mark.parametrize("eps", [8 / 255, torch.ones(24)])
def test_an_l0_radius_is_one_whole_number(eps):
    with pytest.raises(bl.InputError, match="one whole number"):
        bl.evaluate(MODEL, (X, Y), norm="l0", eps=eps)
