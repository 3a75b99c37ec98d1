"""Models that hide their gradients, on a linear base whose true robustness is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, lowest_margins, rows_for, small_cnn, truly_broken
from torch import nn

import brinkline as bl
from brinkline.demo import assets
from brinkline.evaluation.mending import Mended, mend
from brinkline.evaluation.setting import open_setting

EPS = 0.02
MODEL = linear_model(features=96)
X, _ = rows_for(MODEL, rows=40)
LEVELS = 512  # fine enough to leave the base model's robustness all but unchanged


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def thermometer(x):
    return (x[:, :, None] > (torch.arange(LEVELS) + 0.5) / LEVELS).float()


def reads_code(encode, per_level):
    """The base model with a first layer on the code, so that no tensor looks like the input."""
    weight = (MODEL[1].weight.detach()[:, :, None] * per_level).flatten(1)
    bias = MODEL[1].bias.detach()
    return lambda x: F.linear(encode(x).flatten(1), weight, bias)


def in_the_middle(obstacle):
    rotation = torch.linalg.qr(torch.randn(128, 96, generator=torch.Generator().manual_seed(0)))[0]
    return Wrapped(MODEL, lambda x: obstacle(x @ rotation.T) @ rotation)


def purify(x):
    """An inner optimisation, as denoising defences run."""
    estimate = torch.zeros_like(x).requires_grad_()
    with torch.enable_grad():
        for _ in range(12):
            (gradient,) = torch.autograd.grad((estimate - x.detach()).square().sum(), estimate)
            with torch.no_grad():
                estimate -= 0.25 * gradient
    return estimate.detach()


def in_numpy(x):
    weight, bias = (value.detach().numpy() for value in MODEL.parameters())
    return np.asarray(x.detach()) @ weight.T + bias


TRICKS = {
    "linear model in numpy": in_numpy,
    "round": Wrapped(MODEL, lambda x: (x * LEVELS).round() / LEVELS),
    "floor in place": Wrapped(MODEL, lambda x: x.mul_(LEVELS).add_(0.5).floor_().div_(LEVELS)),
    "integer cast": Wrapped(MODEL, lambda x: (x * LEVELS + 0.5).int() / LEVELS),
    "numpy": Wrapped(MODEL, lambda x: torch.from_numpy(np.round(x.numpy(), 3))),
    "detach half": Wrapped(MODEL, lambda x: torch.cat([x[:, :60].detach(), x[:, 60:]], 1)),
    "no_grad": torch.no_grad()(lambda x: MODEL(x)),
    "inference_mode": torch.inference_mode()(lambda x: MODEL(x)),
    "zero backward": Wrapped(MODEL, lambda x: WrongBackward.apply(x, 0.0)),
    "reversed backward": Wrapped(MODEL, lambda x: WrongBackward.apply(x, -1.0)),
    "NaN backward": Wrapped(MODEL, lambda x: WrongBackward.apply(x, torch.nan)),
    "reversed at the output": Wrapped(MODEL, after=lambda z: WrongBackward.apply(z, -1.0)),
    "ripple": Wrapped(MODEL, lambda x: x + 5e-4 * torch.sin(1e5 * x)),
    "thermometer": reads_code(thermometer, torch.full((LEVELS,), 1 / LEVELS)),
    "one-hot pixels": reads_code(
        lambda x: F.one_hot((x * (LEVELS - 1) + 0.5).long(), LEVELS).float(),
        torch.linspace(0, 1, LEVELS),
    ),
    "rounded features": in_the_middle(lambda h: (h * LEVELS).round() / LEVELS),
    "detached features": in_the_middle(torch.Tensor.detach),
    "inner loop": Wrapped(MODEL, purify),
    "hot softmax": Wrapped(MODEL, after=lambda z: (1e4 * z).softmax(1)),
    "one-hot answer": Wrapped(MODEL, after=lambda z: F.one_hot(z.argmax(1), 5).float()),
    "label": Wrapped(MODEL, after=lambda z: z.argmax(1)),
    "both ends": Wrapped(
        MODEL, lambda x: (x * LEVELS).round() / LEVELS, lambda z: (1e4 * z).softmax(1)
    ),
}


@pytest.mark.parametrize("name", TRICKS)
def test_masking_is_seen_through(name):
    y = MODEL(X).argmax(1)
    surely, possibly = (truly_broken(MODEL, X, y, "linf", EPS * share) for share in (0.9, 1.1))
    assert surely.sum() > 15

    result = bl.evaluate(TRICKS[name], (X, y), eps=EPS)

    assert (result.broken >= surely).all()
    assert (result.broken <= possibly).all()
    assert "masked-gradient" in {finding.kind for finding in result.findings}
    assert result.trustworthy


def test_labels_from_outside_torch_get_queries_and_no_trust():
    y = MODEL(X).argmax(1)

    result = bl.evaluate(lambda x: in_numpy(x).argmax(1), (X, y), eps=EPS, effort="quick")

    assert result.broken.any()
    assert (result.broken <= truly_broken(MODEL, X, y, "linf", EPS)).all()
    assert not result.trustworthy


def test_a_healthy_net_is_spared_the_trial_of_remedies():
    net = small_cnn()
    branched = Wrapped(net, lambda x: 0.5 * x.relu() + 0.5 * x.tanh())
    x, y = rows_for(branched, rows=20, shape=(3, 8, 8))
    with open_setting(branched, (x, y), "linf", EPS) as setting:
        before = setting.whole.model.meter.backward
        assert mend(setting) == Mended([setting.whole.surrogate])
        assert setting.whole.model.meter.backward == before


def test_a_random_model_gets_its_true_chance():
    model, noise = linear_model(classes=2), 0.15
    x, y = rows_for(model, rows=100)
    spread = noise * (model[1].weight[0] - model[1].weight[1]).norm().item()
    clean, attacked = (
        torch.special.ndtr(lowest_margins(model, x, y, "linf", eps).amin(1) / spread).mean().item()
        for eps in (0, 0.05)
    )
    noisy = Wrapped(model, lambda x: x + noise * torch.randn_like(x))

    result = bl.evaluate(noisy, (x, y), eps=0.05)

    assert clean - attacked > 0.2
    assert result.clean_accuracy == pytest.approx(clean, abs=0.01)
    assert result.robust_accuracy == pytest.approx(attacked, abs=0.01)
    assert [finding.kind for finding in result.findings] == ["random-model", "checks-passed"]
    assert bl.evaluate(noisy, (x, y), eps=0.05).robust_accuracy == result.robust_accuracy


def test_one_lucky_draw_is_no_break():
    model = linear_model(classes=2)
    x, y = rows_for(model)
    safe = lowest_margins(model, x, y, "linf", 0.01).amin(1) > 0.8
    noisy = Wrapped(model, after=lambda z: z + 0.5 * torch.randn_like(z))
    assert not bl.attack(noisy, (x[safe], y[safe]), "pgd", eps=0.01).success.any()


def test_an_ensemble_is_not_mistaken_for_its_first_member():
    other = linear_model(features=96, seed=5)
    joint = nn.Sequential(nn.Flatten(), nn.Linear(96, 5))
    with torch.no_grad():
        for mine, first, second in zip(
            *(m.parameters() for m in (joint, MODEL, other)), strict=True
        ):
            mine.copy_(first + 0.2 * second)
    y = joint(X).argmax(1)

    result = bl.evaluate(lambda x: (MODEL(x) + 0.2 * other(x)).softmax(1), (X, y), eps=EPS)

    assert torch.equal(result.broken, truly_broken(joint, X, y, "linf", EPS))


def sealed(model):
    """Noise for a gradient, and no way to see inside."""

    class Sealed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = (1e5 * x.detach()).sin()
            with torch._C.DisableTorchFunction():
                return model(x)

        @staticmethod
        def backward(ctx, gradient):
            return ctx.noise

    return Sealed.apply


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["ripple", "round", "thermometer"])
def test_masking_is_seen_through_inside_torchscript(name):
    y = MODEL(X).argmax(1)
    surely = truly_broken(MODEL, X, y, "linf", 0.9 * EPS)
    result = bl.evaluate(torch.jit.trace(Wrapped(TRICKS[name]), X), (X, y), eps=EPS)
    assert (result.broken >= surely).all()
    assert result.trustworthy


def test_a_random_model_with_a_wrong_gradient_is_not_trusted():
    noisy = Wrapped(sealed(MODEL), after=lambda z: z + 0.1 * torch.randn_like(z))
    result = bl.evaluate(noisy, (X, MODEL(X).argmax(1)), eps=EPS, effort="quick")
    assert not result.trustworthy


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l1", 0.5)])
def test_a_wrong_gradient_that_cannot_be_reached_is_not_trusted(norm, eps):
    data = (X, MODEL(X).argmax(1))
    result = bl.evaluate(sealed(MODEL), data, norm=norm, eps=eps, effort="quick")
    assert not result.trustworthy


def test_dead_units_that_cannot_be_softened_are_not_trusted():
    net = assets.adversarially_trained()
    for layer in net:
        if isinstance(layer, nn.ReLU):
            layer.forward = lambda z: (z + z.abs()) / 2
    assert not bl.evaluate(net, assets.DIGITS, eps=0.25, limit=40, effort="quick").trustworthy
