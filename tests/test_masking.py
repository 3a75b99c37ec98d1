"""Models that hide their gradients, on a linear base whose true robustness is known."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import (
    Wrapped,
    linear_model,
    lowest_margins,
    rows_for,
    small_cnn,
    true_distance,
    truly_broken,
)
from scipy.ndimage import median_filter
from torch import nn

import brinkline as bl
from brinkline.demo import assets
from brinkline.evaluation.masking.mending import Mended, mend
from brinkline.evaluation.preparing.setting import open_setting

EPS = 0.02
MODEL = linear_model(features=96)
X, _ = rows_for(MODEL, rows=40)
LEVELS = 256  # fine enough to leave the base model's robustness all but unchanged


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


def half_in_numpy(x):
    layer = MODEL[1]
    hidden = x[:, 30:].detach().numpy() @ layer.weight[:, 30:].detach().numpy().T
    return F.linear(x[:, :30], layer.weight[:, :30], layer.bias) + torch.from_numpy(hidden)


def shuffled_gradient(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.roll(5, 1))
    return x


def voting(x):
    """Two of the three members agree with the base model, so the vote does too."""
    members = (OTHER, MODEL, MODEL)
    return sum(F.one_hot(member(x).argmax(1), 5) for member in members).float()


OTHER = copy.deepcopy(MODEL)
OTHER[1].weight.data += 0.5 * linear_model(features=96, seed=7)[1].weight.data
OTHER[1].bias.data = -0.5 * OTHER[1].weight.data.sum(1)
TABLE = nn.Parameter(torch.linspace(0, 1, LEVELS)[:, None])
TRICKS = {
    "half in numpy": half_in_numpy,
    "tensor hook": Wrapped(MODEL, shuffled_gradient),
    "trainable table": lambda x: MODEL(F.embedding((x * (LEVELS - 1) + 0.5).long(), TABLE)),
    "majority vote": voting,
    "constant margin": Wrapped(MODEL, after=lambda z: z / z.topk(2).values.diff().abs()),
    "nearest prototype": lambda x: (30 - MODEL(x)).argmin(1),
    "huge logits": Wrapped(MODEL, after=lambda z: 1e4 * z),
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

    result = bl.evaluate(TRICKS[name], (X, y), eps=EPS, prove=False)

    assert (result.broken >= surely).all()
    assert (result.broken <= possibly).all()
    assert "masked-gradient" in {finding.kind for finding in result.findings}
    assert result.trustworthy


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        (torch.round, "Shattered gradient in layer '1' (Wrapped): the output moves"),
        (lambda x: WrongBackward.apply(x, torch.nan), "the derivative is NaN"),
        (lambda x: WrongBackward.apply(x, -1e9), "Exploding gradient in layer '1'"),
        (lambda x: WrongBackward.apply(x, -1e-9), "Vanishing gradient in layer '1'"),
        (lambda x: x + 1e-3 * torch.randn_like(x), "Stochastic gradient in layer '1'"),
    ],
)
def test_a_finding_names_the_kind_the_layer_and_the_move(obstacle, words):
    middle = Wrapped(nn.Identity(), lambda x: obstacle(x * LEVELS) / LEVELS)
    x = X[:12]

    result = bl.evaluate(
        nn.Sequential(nn.Flatten(), middle, MODEL), (x, MODEL(x).argmax(1)), eps=EPS
    )

    assert words in result.findings[0].message
    assert result.findings[0].message.endswith(f"PGD leaves, to {result.robust_accuracy:.1%}.")


@pytest.mark.parametrize("how", ["activation", "resize"])
def test_an_opaque_step_in_a_net_is_learned(how):
    net = small_cnn()
    x, y = rows_for(net, rows=30, shape=(3, 8, 8))
    if how == "activation":
        opaque = Wrapped(net[3:], lambda x: torch.from_numpy(net[:2](x).detach().numpy().clip(0)))
    else:
        wide = nn.Conv2d(3, 6, 8, stride=4, padding=2)
        wide.weight.data = net[0].weight.data.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4
        wide.bias = net[0].bias
        opaque = Wrapped(
            nn.Sequential(wide, net[1:]),
            lambda x: torch.from_numpy(x.detach().numpy().repeat(2, 2).repeat(2, 3)),
        )
    bare = bl.evaluate(net, (x, y), eps=0.02)

    result = bl.evaluate(opaque, (x, y), eps=0.02)

    assert 0.2 < bare.robust_accuracy < 0.8
    assert result.broken.sum() >= bare.broken.sum() - 1
    assert "stand-in" in result.findings[0].message


def test_a_median_filter_outside_torch_is_as_weak_as_one_inside():
    def inside(x):
        patches = F.unfold(F.pad(x, [1] * 4, mode="replicate"), 3)
        return patches.view(len(x), 3, 9, 8, 8).median(2).values

    def outside(x):
        return torch.from_numpy(median_filter(x.detach().numpy(), (1, 1, 3, 3), mode="nearest"))

    plain, opaque = (Wrapped(small_cnn(), step) for step in (inside, outside))
    x, _ = rows_for(plain, rows=8, shape=(3, 8, 8))
    with open_setting(opaque, (x, torch.zeros(8)), "linf", EPS) as setting:
        found = mend(setting).surrogates[0].gradient(x, lambda logits: logits[:, 0])[2]

    (true,) = torch.autograd.grad(plain(x.requires_grad_())[:, 0].sum(), x)
    torch.testing.assert_close(found, true)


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


def test_columns_of_very_different_scales_raise_no_alarm():
    scale = torch.tensor([1, 100, 0.01, 1e4])
    x, y = rows_for(model := linear_model(features=4, classes=3), rows=30)
    scaled = Wrapped(model, lambda x: x / scale)
    with open_setting(scaled, (x * scale, y), "linf", 0.05 * scale, bounds=(0, scale)) as setting:
        assert mend(setting) == Mended([setting.whole.surrogate])


def test_our_own_threshold_is_not_reported_as_masking():
    net = assets.undefended()
    options = {"eps": 0.05, "limit": 16, "effort": "quick", "prove": False}
    rounded = Wrapped(net, lambda x: (x * 8).round() / 8)
    plain, masked = (
        bl.evaluate(bl.RejectBelow(m, 0.7), assets.DIGITS, **options) for m in (net, rounded)
    )
    assert "masked-gradient" not in {finding.kind for finding in plain.findings}
    assert "masked-gradient" in {finding.kind for finding in masked.findings}
    diagnosis = next(stage for stage in plain.details["stages"] if stage["name"] == "diagnosis")
    assert diagnosis["passes"] < 50  # no remedy was tried


def test_a_random_model_gets_its_true_chance():
    model, noise = linear_model(classes=2), 0.15
    x, y = rows_for(model, rows=100)
    spread = noise * (model[1].weight[0] - model[1].weight[1]).norm().item()
    clean, attacked = (
        torch.special.ndtr(lowest_margins(model, x, y, "linf", eps).amin(1) / spread).mean().item()
        for eps in (0, 0.05)
    )
    noisy = Wrapped(model, lambda x: x + noise * torch.randn_like(x))

    result = bl.evaluate(noisy, (x, y), eps=0.05, prove=False)

    assert clean - attacked > 0.2
    assert result.clean_accuracy == pytest.approx(clean, abs=0.01)
    assert result.robust_accuracy == pytest.approx(attacked, abs=0.01)
    assert [finding.kind for finding in result.findings] == ["random-model", "checks-passed"]
    assert bl.evaluate(noisy, (x, y), eps=0.05).robust_accuracy == result.robust_accuracy


@pytest.mark.parametrize(("norm", "eps"), [("l1", 0.6), ("l0", 1)])
def test_a_slightly_random_model_is_evaluated_in_sparse_norms(norm, eps):
    x, y = rows_for(model := linear_model(classes=2), rows=20)
    noisy = Wrapped(model, after=lambda z: z + 1e-3 * torch.randn_like(z))
    bare, result = (bl.evaluate(m, (x, y), norm=norm, eps=eps) for m in (model, noisy))
    assert 0 < bare.robust_accuracy < 1
    assert result.robust_accuracy == pytest.approx(bare.robust_accuracy, abs=0.01)


def test_noise_behind_a_label_is_noticed_and_the_scored_points_are_returned():
    x, y = rows_for(model := linear_model(classes=2), rows=20)
    noisy = Wrapped(model, after=lambda z: (z + 0.3 * torch.randn_like(z)).argmax(1))

    result = bl.evaluate(noisy, (x, y), eps=0.03)

    again = torch.stack([noisy(result.adversarial) == y for _ in range(500)]).float().mean()
    assert "random-model" in {finding.kind for finding in result.findings}
    assert result.robust_accuracy == pytest.approx(again.item(), abs=0.02)


def test_distance_on_a_random_model_is_to_its_mean_boundary():
    x, y = rows_for(model := linear_model(classes=2), rows=10)
    noisy = Wrapped(model, after=lambda z: z + 0.05 * torch.randn_like(z))
    ratio = bl.distance(noisy, (x, y)).distance / true_distance(model, x, y, "l2")
    assert ratio.min() > 0.97
    assert ratio.median() < 1.15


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
    result = bl.evaluate(sealed(MODEL), data, norm=norm, eps=eps, effort="quick", prove=False)
    assert not result.trustworthy


def test_dead_units_that_cannot_be_softened_are_not_trusted():
    net = assets.adversarially_trained()
    for layer in net:
        if isinstance(layer, nn.ReLU):
            layer.forward = lambda z: (z + z.abs()) / 2
    assert not bl.evaluate(net, assets.DIGITS, eps=0.25, limit=40, effort="quick").trustworthy
