"""Awkward models and data, given to `train`, and model folders from earlier versions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from models import Wrapped
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import brinkline as bl

Y = torch.arange(24) % 2
X = 0.4 * torch.rand(24, 3, 6, 6, generator=torch.Generator().manual_seed(0))
X[torch.arange(24), Y] += 0.6
BRIEF = {"eps": 0.05, "epochs": 2, "batch_size": 8, "rate": 0.05}
STORED = Path(__file__).parent / "stored/format-1-models"


def linear(outputs=2, bias=0.0):
    net = nn.Sequential(nn.Flatten(), nn.utils.skip_init(nn.Linear, 108, outputs))
    nn.init.zeros_(net[1].weight)
    nn.init.constant_(net[1].bias, bias)
    return net


def trained(data=(X, Y), recipe="adversarial", **options):
    return bl.train(recipe, data, **BRIEF | options)


def assert_same_weights(first, second):
    weights = [list(model.parameters()) for model in (first, second)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "habit",
    [
        {"after": lambda z: z.log_softmax(1)},
        {"after": lambda z: {"logits": z}},
        {"after": lambda z: (z, z.sum())},
        {"before": lambda x: x.mul_(2) / 2},
    ],
)
def test_a_models_habits_change_nothing(habit):
    before = X.clone()
    own = trained(architecture=Wrapped(linear().double(), **habit))
    assert_same_weights(own, trained(architecture=linear()))
    assert torch.equal(X, before)


def test_one_output_is_two_classes_even_if_a_new_logit_looks_like_a_probability():
    logit = trained(architecture=linear(1, bias=0.5), rate=0.01)
    sigmoid = trained(architecture=Wrapped(linear(1, bias=0.5), after=torch.sigmoid), rate=0.01)
    assert_same_weights(logit, sigmoid)
    model = trained(architecture=linear(1, bias=0.5), epochs=5)
    assert torch.equal(model(X)[:, 0] > 0, Y == 1)


@pytest.mark.parametrize(
    "data",
    [
        (X.double().numpy(), Y.numpy()),
        (X.movedim(1, -1), Y[:, None]),
        (X.clone().requires_grad_(), torch.eye(2)[Y]),
        (X, np.array(["cat", "dog"])[Y]),
        DataLoader(TensorDataset(X, Y.float()), 5),
    ],
)
def test_the_form_of_the_data_changes_nothing(data):
    assert_same_weights(trained(data), trained())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode):
    with mode():
        model = trained()
    assert_same_weights(model, trained())


def test_the_callers_default_precision_changes_nothing(tmp_path):
    expected = trained()
    torch.set_default_dtype(torch.float64)
    try:
        models = trained(out=tmp_path), bl.load_model(tmp_path)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    for model in models:
        assert_same_weights(model, expected)


def test_the_median_of_rows_with_channels_last_is_over_their_pixels():
    first, last = (
        trained((x, Y), "squeezing", architecture="mlp")[:2](x) for x in (X, X.movedim(1, -1))
    )
    assert torch.equal(last.movedim(-1, 1), first)


def test_a_reject_output_is_remembered(tmp_path):
    own = linear(3)
    own.reject_class = -1
    model = trained(architecture=own, mean=0.5, out=tmp_path)
    assert model.reject_class == bl.load_model(tmp_path).reject_class == -1


def failing_with(error):
    def check(x):
        if torch.is_grad_enabled() and len(x) == 12:
            raise error
        return x

    return {"architecture": Wrapped(linear(), before=check), "batch_size": 12}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": Wrapped(linear(), before=torch.round)}, "no gradient for its input"),
        ({"architecture": Wrapped(linear(), before=torch.detach)}, "no gradient for its input"),
        ({"architecture": Wrapped(linear(), after=torch.detach)}, "no weights that can be trained"),
        ({"recipe": "standard", "architecture": linear(bias=torch.nan)}, "fails on some rows"),
        (failing_with(torch.OutOfMemoryError()), "lower batch_size"),
        (failing_with(ValueError("mine")), "ValueError: mine"),
        ({"recipe": "specialists", "architecture": linear(1)}, "one score for each class"),
        ({"data": (255 * X, Y)}, "outside the bounds"),
        ({"data": (X, Y + 1), "architecture": linear()}, "subtract 1"),
        ({"data": (X, Y[1:])}, "lengths differ"),
        ({"data": (X * torch.nan, Y)}, "NaN"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_folder_free(tmp_path, options, cause):
    with pytest.raises(bl.InputError, match=cause):
        trained(out=tmp_path, **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("layer", [lambda x: (x * x).sqrt(), bl.BPDA(torch.round)])
def test_gradients_that_are_nan_at_zero_or_mended_will_do(layer):
    own = Wrapped(linear(), before=layer)
    assert torch.equal(trained(architecture=own, epochs=5)(X).argmax(1), Y)


@pytest.mark.parametrize("recipe", ["pca", "squeezing", "specialists"])
def test_a_folder_written_by_version_0_2_gives_the_same_scores(recipe):
    then = json.loads((STORED / "scores.json").read_text())
    scores = bl.load_model(STORED / recipe)(torch.tensor(then["x"]))
    torch.testing.assert_close(scores, torch.tensor(then["scores"][recipe]), atol=1e-4, rtol=1e-4)
