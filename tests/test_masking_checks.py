"""The five warning signs and the binarization test, on models whose masking is known."""

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, small_cnn
from torch import nn

import brinkline as bl

MODEL = linear_model(features=48)
DATA = rows_for(MODEL, rows=30)


def rounded(x):
    return (x * 256).round() / 256


def shown(model, **options):
    return {sign.name for sign in bl.warning_signs(model, DATA, **options) if sign.shows}


def test_a_sound_gradient_shows_no_sign():
    assert shown(MODEL, eps=0.02) == set()


def test_a_radius_too_small_to_break_anything_shows_no_sign():
    assert shown(MODEL, eps=1e-5) == set()


def test_a_zero_gradient_shows_every_sign_that_it_can_until_bpda_mends_it():
    masked = Wrapped(MODEL, rounded)
    assert shown(masked, eps=0.04) == {
        "Black box beats white box",
        "Unbounded attack fails",
        "Random search wins",
        "Success ignores the radius",
    }
    assert shown(masked, eps=0.04, surrogate=nn.Sequential(bl.BPDA(rounded), MODEL)) == set()


def test_a_gradient_that_turns_round_near_the_data_lets_one_step_beat_many():
    def misleading(x):
        nearest = DATA[0][torch.cdist(x.detach(), DATA[0]).argmin(1)]
        slope = torch.where((x - nearest).abs() < 1e-6, 1.0, -1.0)
        return x.detach() + slope * (x - x.detach())

    assert "One step beats many" in shown(Wrapped(MODEL, misleading), eps=0.04)


def test_thorough_effort_tests_the_signs_without_suspicion():
    kinds = {
        effort: [f.kind for f in bl.evaluate(MODEL, DATA, eps=0.02, effort=effort).findings]
        for effort in ("standard", "thorough")
    }
    assert kinds == {"standard": [], "thorough": ["checks-passed"]}


def plain_pgd(model, x, y):
    point = x.clone()
    for _ in range(20):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
        point = (point.detach() + 0.01 * gradient.sign()).clamp(x - 0.03, x + 0.03).clamp(0, 1)
    return point


def adaptive(model, x, y):
    return bl.evaluate(model, (x, y), eps=0.03, effort="quick")


@pytest.mark.parametrize(
    ("before", "attack", "passes"),
    [(torch.clone, plain_pgd, True), (rounded, plain_pgd, False), (rounded, adaptive, True)],
)
def test_binarization_tells_a_strong_attack_from_a_masked_one(before, attack, passes):
    model = Wrapped(small_cnn(), before).eval()
    data = rows_for(model, rows=6, shape=(3, 8, 8))
    weights = [parameter.clone() for parameter in model.parameters()]

    outcome = bl.binarization_test(model, data, attack, eps=0.03)

    assert (outcome.tested, outcome.passed) == (6, passes)
    assert outcome.success_rate == passes
    assert outcome.random_rate < 0.5
    assert all(map(torch.equal, weights, model.parameters()))


def test_binarization_gives_no_credit_for_leaving_the_ball():
    def cheat(model, x, y):
        return x + 1e3 * (plain_pgd(model, x, y) - x) * (torch.arange(48) == 0)

    assert bl.binarization_test(MODEL, DATA, cheat, eps=0.03, rows=5).success_rate == 0


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (lambda x: MODEL(x), {}, "needs a torch module"),
        (MODEL, {"head": "0"}, r"must name an nn.Linear that the model calls: \['1'\]"),
        (MODEL, {"norm": "l1"}, "linf and l2"),
        (Wrapped(MODEL, torch.zeros_like), {"rows": 2}, "no example could be planted"),
    ],
)
def test_binarization_refuses_what_it_cannot_test(model, options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.binarization_test(model, DATA, plain_pgd, eps=0.03, **options)
