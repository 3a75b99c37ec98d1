import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Wrapped, linear_model, rows_for, small_cnn, true_distance
from torch import nn

import brinkline as bl

ATTACKS = ["cw-l2", "cw-l0", "cw-linf"]
# The paper's schedule, cut to what a linear model needs.
SHORT_PAPER = {
    "cw-l2": {"steps": 200, "searches": 6, "first_c": 0.1},
    "cw-l0": {"steps": 40, "rate": 0.1, "first_c": 1e3},
    "cw-linf": {"steps": 100, "rate": 0.02, "first_c": 0.5},
}


@pytest.fixture
def linear():
    model = linear_model()
    return model, *rows_for(model, 12)


@pytest.fixture
def images():
    """A net whose classes all win somewhere, and 8-bit images."""
    model = small_cnn().requires_grad_(False)
    x = torch.randint(256, (8, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
    model[-1].bias -= model(x).mean(0)
    return model, x, model(x).argmax(1)


def margins(model, x, y):
    logits = model(x).detach()
    others = logits.scatter(1, y[:, None], -torch.inf)
    return others.amax(1) - logits.gather(1, y[:, None])[:, 0]


def fewest_values(model, x, y):
    """Exact for a linear model: push the most useful values to the edge of the box."""
    weight, logits = model[-1].weight.detach(), model(x).detach()
    pull = weight[None] - weight[y][:, None]
    gain = pull * ((pull > 0).float() - x[:, None])
    gap = logits.gather(1, y[:, None]) - logits
    counts = 1 + (gain.sort(descending=True).values.cumsum(2) <= gap[..., None]).sum(2)
    return counts.amin(1)


def optimum(method, model, x, y):
    if method == "cw-l0":
        return fewest_values(model, x, y).float()
    return true_distance(model, x, y, method.removeprefix("cw-")).float()


@pytest.mark.parametrize("method", ATTACKS)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-4, 1, 100]))
def test_reaches_the_optimum_of_a_linear_model_at_any_scale_of_logits(method, seed, scale):
    model = linear_model(seed=seed)
    x, y = rows_for(model, 12, seed)
    found = bl.attack(Wrapped(model, after=lambda z: scale * z), (x, y), method)
    best = optimum(method, model, x, y)
    assert (found.distance >= best * 0.9999).all()
    assert (found.distance <= best * 1.01 + 1e-5).all()


@pytest.mark.parametrize(("method", "slack"), [("cw-l2", 1.1), ("cw-l0", 2), ("cw-linf", 1.3)])
def test_the_papers_schedule_comes_close(linear, method, slack):
    model, x, y = linear
    found = bl.attack(model, (x, y), method, schedule="paper", **SHORT_PAPER[method])
    assert found.success.all()
    assert (found.distance / optimum(method, model, x, y)).median() <= slack


@pytest.mark.parametrize("method", ATTACKS)
def test_reaches_every_target_with_logits_times_100(images, method):
    model, x, y = images
    targets = (y + 1) % 4
    found = bl.attack(Wrapped(model, after=lambda z: 100 * z), (x, y), method, targets=targets)
    assert found.success.all()
    assert model(found.adversarial).argmax(1).equal(targets)
    assert found.targets.equal(targets)


@pytest.mark.parametrize("method", ATTACKS)
def test_confidence_is_met_even_where_the_clean_row_is_already_wrong(linear, method):
    model, x, y = linear
    y = torch.cat([y[:6], model(x[6:]).topk(2).indices[:, 1]])
    found = bl.attack(model, (x, y), method, confidence=3)
    assert found.success.all()
    assert (margins(model, found.adversarial, y) >= 3 - 1e-4).all()


@pytest.mark.parametrize("schedule", ["fast", "paper"])
@pytest.mark.parametrize("method", ATTACKS)
def test_a_target_out_of_reach_is_a_failure_at_infinity(linear, method, schedule):
    model, x, _ = linear
    never = Wrapped(model, after=lambda z: z - 1e3 * torch.eye(5)[0])
    y = never(x).argmax(1)
    found = bl.attack(never, (x, y), method, targets=0, schedule=schedule, steps=2)
    assert not found.success.any()
    assert found.distance.isinf().all()
    assert found.adversarial.equal(x)


@pytest.mark.parametrize("objective", [f"f{n}" for n in range(1, 8)])
def test_every_objective_finds_the_plane_between_two_classes(objective):
    model = linear_model(classes=2)
    x, y = rows_for(model, 6)
    options = {"objective": objective, "schedule": "paper", "steps": 40, "searches": 6}
    options |= {"rate": 0.03, "first_c": 0.1}
    found = bl.attack(model, (x, y), "cw-l2", targets=1 - y, **options)
    assert found.success.all()
    assert (found.distance / optimum("cw-l2", model, x, y)).median() < 1.05


@pytest.mark.parametrize("box", ["clipped", "tanh"])
@pytest.mark.parametrize("method", ATTACKS)
def test_every_box_method_works(linear, method, box):
    model, x, y = linear
    found = bl.attack(model, (x, y), method, box=box)
    assert found.success.all()
    assert (found.distance / optimum(method, model, x, y)).median() < 1.05


def test_l0_counts_a_pixels_channels_together():
    # Class 1 needs a sum of 2.5: three values, which the first pixel holds by itself.
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 2 * 2, 2)).requires_grad_(False)
    weight = torch.full((3, 2, 2), 0.1)
    weight[:, 0, 0] = 1
    model[1].weight.copy_(torch.stack([0 * weight, weight]).flatten(1))
    model[1].bias.copy_(torch.tensor([2.5, 0]))
    data = torch.zeros(1, 3, 2, 2), torch.tensor([0])
    assert bl.attack(model, data, "cw-l0").distance.item() == 1
    assert bl.attack(model, data, "cw-l0", norm="l0").distance.item() == 3


@pytest.mark.parametrize("method", ATTACKS)
def test_8_bit_examples_lie_on_the_grid_and_still_fool(images, method):
    model, x, y = images
    exact = bl.attack(model, (x, y), method)
    found = bl.attack(model, (x, y), method, pixels="8bit")
    assert found.success.all()
    assert found.adversarial.equal((found.adversarial * 255).round() / 255)
    assert (model(found.adversarial).argmax(1) != y).all()
    allowance = {"cw-l2": 4 / 255, "cw-l0": 0, "cw-linf": 1.001 / 255}[method]
    assert (found.distance <= exact.distance + allowance).all()


@pytest.mark.parametrize("method", ATTACKS)
def test_more_starts_never_do_worse_and_the_batch_size_does_not_matter(method):
    model = linear_model().double()
    x, y = rows_for(linear_model(), 3)
    data, options = (x.double(), y), {"targets": (y + 1) % 5, "steps": 4}
    once = bl.attack(model, data, method, **options)
    whole, single = (
        bl.attack(model, data, method, starts=2, batch_size=size, **options) for size in (8, 2)
    )
    assert (whole.distance <= once.distance).all()
    torch.testing.assert_close(whole.distance, single.distance)


def test_a_start_with_no_gradient_is_left_for_a_random_one():
    model = Wrapped(linear_model(), before=lambda x: x * (x > 0.1))
    x = torch.zeros(2, 24)
    assert bl.attack(model, (x, model(x).argmax(1)), "cw-l2").success.all()


@pytest.mark.parametrize("method", ATTACKS)
def test_a_half_precision_model_is_fooled_at_its_own_precision(linear, method):
    model, x, y = linear
    model = model.bfloat16()
    found = bl.attack(model, (x, y), method)
    assert found.success.all()
    assert (model(found.adversarial.bfloat16()).argmax(1) != y).all()


@pytest.mark.parametrize("bounds", [(0, 1000), (-torch.inf, torch.inf)])
@pytest.mark.parametrize("method", ["cw-l2", "cw-linf"])
def test_the_datas_units_do_not_matter(linear, method, bounds):
    model, x, y = linear
    scaled = Wrapped(model, before=lambda x: x / 1000)
    found = bl.attack(scaled, (1000 * x, y), method, bounds=bounds)
    best = true_distance(model, x, y, method[3:], (bounds[0] / 1000, min(bounds[1] / 1000, 1e9)))
    torch.testing.assert_close(found.distance.double() / 1000, best, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("method", ["cw-l2", "cw-linf"])
def test_a_radius_keeps_the_examples_inside_it(linear, method):
    model, x, y = linear
    best = optimum(method, model, x, y)
    eps = float(best.sort().values[5:7].mean())
    assert bl.attack(model, (x, y), method, eps=eps).success.equal(best < eps)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objective": "f8"}, "objective must be one of f1"),
        ({"box": "sigmoid"}, "box must be one of"),
        ({"confidence": -1}, "confidence"),
        ({"rate": 0}, "rate must be above zero"),
        ({"soft": "perhaps"}, "soft must be true or false"),
        ({"first_c": 1}, "first_c has no meaning"),
        ({"schedule": "paper", "bounds": (0, torch.inf)}, "finite bounds"),
    ],
)
def test_bad_options_are_named(linear, options, cause):
    model, x, y = linear
    with pytest.raises(bl.InputError, match=cause):
        bl.attack(model, (x, y), "cw-l2", **options)
