"""BPDA, EOT and reparameterisation, against closed forms."""

import numpy as np
import pytest
import torch
from models import Wrapped, linear_model, lowest_margins, rows_for, truly_broken
from torch import nn

import brinkline as bl
from brinkline.attacks.table import METHODS
from brinkline.core.model import Meter, Model
from brinkline.search.softening import softened

MODEL = linear_model(features=48)
X, Y = rows_for(MODEL, rows=12)


def rounded_outside_torch(x):
    return torch.from_numpy(np.round(x.detach().numpy(), 4))


def gradient(layer, x, upstream):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(layer(x), x, upstream)[0]


def test_bpda_is_exact_forwards_and_follows_the_surrogate_backwards():
    x, upstream = X.clone().requires_grad_(), torch.linspace(-1, 1, X.numel()).view_as(X)
    assert torch.equal(bl.BPDA(torch.round)(x), X.round())
    assert torch.equal(gradient(bl.BPDA(torch.round), X, upstream), upstream)
    assert torch.allclose(
        gradient(bl.BPDA(torch.round, torch.sin), X, upstream), upstream * X.cos()
    )


def test_bpda_of_a_layer_that_changes_the_shape_asks_for_a_surrogate():
    with pytest.raises(bl.InputError, match="give it a surrogate"):
        bl.BPDA(lambda x: x[:, :3])(X.clone().requires_grad_())


def test_eot_averages_gradients_over_draws_made_once_per_batch():
    factors = iter([1.0, 2.0, 6.0])
    averaged = bl.EOT(lambda x: x * next(factors), draws=3)
    assert torch.allclose(gradient(averaged, X, torch.ones_like(X)), torch.tensor(3.0))


def test_reparameterisation_gives_the_derivative_of_the_exact_projection():
    generator = torch.Generator().manual_seed(0)
    basis, upstream = (torch.randn(n, 48, generator=generator) for n in (6, len(X)))
    inverse = torch.linalg.pinv(basis)
    layer = bl.Reparameterised(lambda z: z @ basis, lambda x: x.numpy() @ inverse.numpy(), 30)

    assert torch.allclose(layer(X), X @ inverse @ basis, atol=1e-5)
    assert torch.allclose(gradient(layer, X, upstream), upstream @ inverse @ basis, atol=1e-4)


@pytest.mark.parametrize("name", [n for n, method in METHODS.items() if method.needs_gradient])
def test_every_gradient_attack_does_as_well_through_bpda_as_on_the_bare_model(name):
    options = {"eps": 0.05} if METHODS[name].needs_radius else {}
    x, y = X[:4], Y[:4]
    bare = bl.attack(MODEL, (x, y), name, **options)
    surrogate = nn.Sequential(bl.BPDA(rounded_outside_torch), MODEL)

    found = bl.attack(
        Wrapped(MODEL, rounded_outside_torch), (x, y), name, surrogate=surrogate, **options
    )

    assert bare.success.any()
    assert torch.equal(found.success, bare.success)
    assert found.distance[found.success].mean() <= 1.1 * bare.distance[bare.success].mean()


def test_only_the_model_declares_a_break():
    other = linear_model(features=48, seed=3)
    found = bl.attack(MODEL, (X, Y), "pgd", eps=0.02, surrogate=other)
    assert (found.success <= truly_broken(MODEL, X, Y, "linf", 0.02)).all()


def test_a_poor_surrogate_does_not_weaken_the_evaluation():
    result = bl.evaluate(MODEL, (X, Y), eps=0.02, surrogate=linear_model(features=48, seed=3))
    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, "linf", 0.02))


def test_the_three_compose_on_a_random_model_outside_torch():
    model, noise = linear_model(classes=2, features=48), 0.1
    x, y = rows_for(model, rows=30)
    rotation = torch.linalg.qr(torch.randn(48, 48, generator=torch.Generator().manual_seed(0)))[0]

    def noisy(x):
        return rounded_outside_torch(x + noise * torch.randn_like(x))

    projection = bl.Reparameterised(lambda z: z @ rotation, lambda x: x @ rotation.T, 2)
    surrogate = bl.EOT(nn.Sequential(projection, bl.BPDA(noisy), model), 8)
    spread = noise * (model[1].weight[0] - model[1].weight[1]).norm().item()
    margin = lowest_margins(model, x, y, "linf", 0.04).amin(1) / spread

    found = bl.attack(Wrapped(model, noisy), (x, y), "pgd", eps=0.04, surrogate=surrogate)

    assert (margin < -0.5).sum() > 5
    assert found.success[margin < -0.5].all()
    assert not found.success[margin > 0.25].any()


def test_a_surrogate_with_other_classes_is_refused():
    with pytest.raises(bl.InputError, match="the surrogate scores 3 classes, and the model 5"):
        bl.attack(MODEL, (X, Y), "fgsm", eps=0.1, surrogate=linear_model(features=48, classes=3))


@pytest.mark.parametrize("how", ["method", "attribute", "keyword"])
def test_softening_leaves_a_models_own_optimisation_alone(how):
    def purified(x):
        code = torch.full(x.shape, 0.2, requires_grad=how == "keyword")
        if how == "method":
            code.requires_grad_()
        elif how == "attribute":
            code.requires_grad = True
        (slope,) = torch.autograd.grad((code.relu() - x).square().sum(), code)
        return (x - 0.5).relu() - slope

    x = X.clone().requires_grad_()
    soft = softened(Model(purified, Meter(len(X))), torch.ones(len(X)))

    assert torch.equal(soft(x), purified(x))
    assert gradient(soft, X, torch.ones_like(X)).all()
