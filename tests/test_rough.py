"""When searches use bfloat16, and that they lose nothing to it."""

from contextlib import nullcontext

import pytest
import torch
from models import Wrapped, linear_model, rows_for, small_cnn
from optima import smallest_change
from torch import nn

import brinkline as bl
from brinkline.attacks import smallest_change as racing
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.search import rough


@pytest.fixture
def native(monkeypatch):
    """Any processor can compute in bfloat16, if slowly."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)


@pytest.fixture
def any_size(native, monkeypatch):
    for name in ("_LEAST_PASSES", "_LEAST_PRODUCTS", "_LEAST_TOTAL", "_LEAST_USES"):
        monkeypatch.setattr(rough, name, 1)


def chosen(model, data, passes=100):
    with open_setting(model, data, "linf", 0.1) as setting:
        return rough.roughened(setting.whole, setting.whole.all_rows(), passes)


def watched(model):
    """For each later call of the model or a copy, whether it was a rough one."""
    calls = []
    model.register_forward_hook(lambda *_: calls.append(torch.is_autocast_enabled("cpu")))
    return calls


def test_only_a_large_model_with_much_to_do_is_roughened(native):
    torch.manual_seed(0)
    large = nn.Sequential(nn.Conv2d(3, 64, 9, padding=4), nn.Flatten(), nn.Linear(64 * 144, 4))
    data = rows_for(large, 8, shape=(3, 12, 12))

    assert chosen(large, data, passes=1000) is not None
    assert chosen(large, data, passes=20) is None
    assert chosen(small_cnn(), rows_for(small_cnn(), 8, shape=(3, 8, 8)), passes=10**9) is None


@pytest.mark.parametrize("lack", ["feature", "library"])
def test_only_a_processor_that_declares_it_is_used(any_size, monkeypatch, lack):
    model = small_cnn()
    data = rows_for(model, 8, shape=(3, 8, 8))
    assert chosen(model, data) is not None

    if lack == "feature":
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    with (
        torch.backends.mkldnn.flags(False, allow_tf32=None) if lack == "library" else nullcontext()
    ):
        assert chosen(model, data) is None


@pytest.mark.parametrize(
    "habit",
    [
        lambda z: z + 1e3 - 1e3,
        lambda z: z + 0 * torch.from_numpy(z.detach().numpy()),
        lambda z: z + 0.5 * torch.randn_like(z),
    ],
    ids=["cancelling", "numpy", "random"],
)
def test_a_model_that_disagrees_or_fails_in_bfloat16_is_not_roughened(any_size, habit):
    model = small_cnn()
    data = rows_for(model, 8, shape=(3, 8, 8))
    model[3] = Wrapped(nn.Identity(), after=habit)

    assert chosen(model, data) is None


@pytest.mark.parametrize("norm", ["l2", "l1", "l0"])
def test_rough_rounds_keep_the_optimum(any_size, monkeypatch, norm):
    monkeypatch.setattr(racing, "_RUGGED", torch.inf)
    monkeypatch.setattr(racing, "_WORTHWHILE", -1)
    monkeypatch.setitem(racing.PLANS, "standard", racing.Plan(4, 1, 2, 1, sure_rounds=1))
    model = linear_model(features=100).append(nn.Linear(5, 5, bias=False))
    model[-1].weight.data = torch.eye(5)
    (x, y), calls = rows_for(model[:-1], 16), watched(model)

    ratio = bl.distance(model, (x, y), norm=norm).distance / smallest_change(model[:-1], x, y, norm)

    assert sum(calls) > 5
    assert 0.9999 < ratio.min() <= ratio.max() < 1.01
