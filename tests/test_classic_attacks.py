"""FGSM, BIM, PGD and Square by name."""

import pytest
import torch
import torch.nn.functional as F
from models import linear_model, rows_for, small_cnn, truly_broken

import brinkline as bl


def step(model, x, labels, length):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), labels), x)
    return (x + length * gradient.sign()).clamp(0, 1).detach()


@pytest.mark.parametrize("targeted", [False, True])
def test_fgsm_is_the_papers_formula(targeted):
    model = small_cnn()
    x, y = rows_for(model, shape=(3, 8, 8))
    targets = (y + 1) % 4 if targeted else None
    expected = step(model, x, targets, -0.05) if targeted else step(model, x, y, 0.05)
    answers = model(expected).argmax(1)

    found = bl.attack(model, (x, y), "fgsm", eps=0.05, targets=targets)

    assert torch.equal(found.success, answers == targets if targeted else answers != y)
    assert 0 < found.success_rate < 1
    torch.testing.assert_close(found.adversarial[found.success], expected[found.success])
    assert torch.equal(found.adversarial[~found.success], x[~found.success])
    assert found.distance[~found.success].isinf().all()


@pytest.mark.parametrize("steps", [6, 8])  # the second is screened
def test_bim_breaks_the_rows_that_a_plain_loop_breaks(steps):
    model = small_cnn()
    x, y = rows_for(model, shape=(3, 8, 8))
    point, fooled = x, torch.zeros_like(y, dtype=torch.bool)
    for _ in range(steps):
        point = step(model, point, y, 0.004).clamp(x - 0.03, x + 0.03)
        fooled |= model(point).argmax(1) != y

    found = bl.attack(model, (x, y), "bim", eps=0.03, steps=steps, step_size=0.004)

    assert 0 < found.success_rate < 1
    assert torch.equal(found.success, fooled)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.2)])
@pytest.mark.parametrize("shape", [(24,), (1, 4, 6), (2, 3, 4)])
@pytest.mark.parametrize(
    ("method", "options", "share"),
    [
        ("fgsm", {}, 0.9),
        ("bim", {}, 0.97),
        ("pgd", {"restarts": 2, "steps": 20}, 0.9),
        ("square", {"queries": 120}, 0.3),
    ],
)
def test_two_linear_classes(norm, eps, shape, method, options, share):
    model = linear_model(classes=2)
    x, y = rows_for(model, shape=shape)

    found = bl.attack(model, (x, y), method, norm=norm, eps=eps, **options)

    assert (found.success >= truly_broken(model, x, y, norm, eps * share)).all()
    assert (found.success <= truly_broken(model, x, y, norm, eps)).all()
    assert torch.equal(model(found.adversarial).argmax(1) != y, found.success)
    assert found.distance[found.success].max() <= eps * (1 + 1e-6)


def test_square_reaches_a_target_from_scores_alone_within_its_queries():
    model = linear_model()
    x, y = rows_for(model, rows=20)
    weight, bias = (value.detach().numpy() for value in model.parameters())

    found = bl.attack(
        lambda x: x.numpy() @ weight.T + bias, (x, y), "square", eps=0.4, targets=3, queries=200
    )

    assert (model(found.adversarial).argmax(1) == 3).all()
    assert found.cost.forward_passes < 200 * 20


@pytest.mark.parametrize("method", ["pgd", "square"])
def test_examples_follow_the_seed_and_not_the_batch_size(method):
    model = linear_model()
    options = {"eps": 0.1} | ({"queries": 100, "screen": False} if method == "square" else {})
    first, small_batches, reseeded = (
        bl.attack(model, rows_for(model, rows=16), method, **options, **more).adversarial
        for more in ({}, {"batch_size": 3}, {"seed": 1})
    )
    torch.testing.assert_close(first, small_batches)
    assert not torch.allclose(first, reseeded)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("fgms", {"eps": 0.1}, "unknown attack"),
        ("pgd", {}, "needs a radius"),
        ("pgd", {"eps": 0.1, "iterations": 3}, "no option 'iterations'; it has: steps"),
        ("pgd", {"eps": 0.1, "steps": 0}, "steps must be a whole number"),
        ("bim", {"eps": 0.1, "step_size": -1}, "step_size must be"),
    ],
)
def test_bad_options_name_their_cause(method, options, cause):
    model = linear_model()
    with pytest.raises(bl.InputError, match=cause):
        bl.attack(model, rows_for(model), method, **options)
