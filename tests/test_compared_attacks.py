"""L-BFGS, DeepFool, JSMA, the smallest radii, FMN and Swap, and what spares PGD and Square."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear_model, rows_for, small_cnn
from optima import smallest_change, smallest_change_to
from torch import nn

import brinkline as bl
from brinkline.attacks.first_look import first_look
from brinkline.attacks.jsma import best_pair
from brinkline.attacks.lbfgs import _newton_step
from brinkline.attacks.screening import within_reach
from brinkline.core.judge import Judge
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.search.bracket import SecantBracket

MODEL, TWO_CLASSES = linear_model(), linear_model(classes=2)
X, Y = rows_for(MODEL, 12)
TARGETS = (Y + 1) % 5
METHODS = ["lbfgs", "deepfool", "jsma", "fgsm-min", "bim-min", "fmn", "swap"]
FEW_STEPS = {"lbfgs": 8, "bim-min": 4, "fmn": 20, "swap": 20}


def briefly(model, data, method, **options):
    """For what holds however long a search is."""
    steps = {"steps": FEW_STEPS[method]} if method in FEW_STEPS else {}
    return bl.attack(model, data, method, **steps, **options)


@pytest.mark.parametrize(
    ("method", "norm", "slack"),
    [
        ("fgsm-min", "linf", 0.01),
        ("bim-min", "linf", 0.02),
        ("bim-min", "l2", 0.02),
        ("deepfool", "l2", 0.03),
        ("deepfool", "linf", 0.03),
        ("lbfgs", "l2", 0.03),
        ("fmn", "l2", 0.01),
        ("fmn", "linf", 0.01),
        ("fmn", "l1", 0.01),
        ("swap", "l0", 0),
    ],
)
def test_two_linear_classes_get_their_optimum(method, norm, slack):
    x, y = rows_for(TWO_CLASSES, 12)
    found = bl.attack(TWO_CLASSES, (x, y), method, norm=norm)
    ratio = found.distance / smallest_change(TWO_CLASSES, x, y, norm)
    assert ratio.min() > 0.9999
    assert ratio.max() <= 1 + slack


def test_deepfool_heads_for_the_nearest_of_many_classes():
    found = bl.attack(MODEL, (X, Y), "deepfool")
    assert (found.distance < 1.03 * smallest_change(MODEL, X, Y, "l2")).all()


@pytest.mark.parametrize(("method", "norm"), [("lbfgs", "l2"), ("bim-min", "linf")])
def test_targets_are_reached_near_the_optimum(method, norm):
    found = bl.attack(MODEL, (X, Y), method, targets=TARGETS)
    assert torch.equal(MODEL(found.adversarial).argmax(1), TARGETS)
    assert (found.distance / smallest_change_to(MODEL, X, TARGETS, norm)).median() < 1.1


def test_targeted_fgsm_min_matches_a_scan_of_fgsm():
    found = bl.attack(MODEL, (X, Y), "fgsm-min", targets=TARGETS)
    x = X.clone().requires_grad_()
    nn.functional.cross_entropy(MODEL(x), TARGETS).backward()
    radii = torch.linspace(0, 1, 2001)
    points = (X[:, None] - radii[:, None] * x.grad.sign()[:, None]).clamp(0, 1)
    reached = MODEL(points.flatten(0, 1)).argmax(1).view(12, -1) == TARGETS[:, None]
    smallest = radii.masked_fill(~reached, torch.inf).amin(1)
    assert found.distance == pytest.approx(smallest, rel=0.01, abs=1e-3)


@pytest.mark.parametrize(
    ("gap_at", "most_trials"),
    [
        (lambda share: 1 - share, 4),
        (lambda share: 1 - share**2, 7),
        (lambda share: (share < 1).float() - 0.5, 12),
        (lambda share: 1 - share**30, 16),
    ],
)
def test_the_secant_closes_its_bracket_whatever_the_gaps_shape(gap_at, most_trials):
    threshold, trials = torch.linspace(0.3, 3, 50), []
    ones = torch.ones(50)
    bracket = SecantBracket(ones, 9 * ones, gap_at(0 * ones), growth=3, tolerance=0.01)

    def passes(entries, values):
        trials.append(len(entries))
        bracket.gap[entries] = gap_at(values / threshold[entries])
        return values >= threshold[entries]

    bracket.search(passes)
    assert ((threshold <= bracket.passed) & (0.99 * bracket.passed <= threshold)).all()
    assert len(trials) <= most_trials


@pytest.mark.parametrize("method", METHODS)
def test_the_scale_of_the_logits_does_not_matter(method):
    x, y = rows_for(TWO_CLASSES, 6)
    models = (Wrapped(TWO_CLASSES, after=partial(torch.mul, 2.0**n)) for n in (0, -14, 14))
    plain, small, large = (briefly(model, (x, y), method).distance for model in models)
    assert plain.isfinite().any()
    assert small == pytest.approx(plain, rel=0.02)
    assert large == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_the_batch_size_does_not_matter(method):
    model = small_cnn().double()
    x = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    data = (x, model(x).argmax(1))
    small, large = (briefly(model, data, method, batch_size=n) for n in (2, 16))
    assert large.success.any()
    assert small.distance == pytest.approx(large.distance, rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("slope", [0, 1])
def test_rows_that_cannot_be_fooled_have_no_distance(method, slope):
    model = Wrapped(TWO_CLASSES, after=lambda logits: slope * logits + torch.tensor([1000, 0]))
    found = briefly(model, (X[:2], torch.tensor([0, 1])), method)
    assert found.distance.tolist() == [torch.inf, 0]
    assert torch.equal(found.adversarial, X[:2])


@given(seed=st.integers(0, 10**6), kinship=st.sampled_from([-1.0, 0.0, 1.0]))
def test_the_best_pair_is_that_of_the_full_table(seed, kinship):
    generator = torch.Generator().manual_seed(seed)
    # Small whole numbers, for many ties.
    helps, noise = torch.randint(-8, 9, (2, 5, 30), generator=generator).double()
    hurts, free = kinship * helps + noise / 4, torch.rand(5, 30, generator=generator) < 0.6
    table = (helps[:, None] + helps[..., None]).relu() * (hurts[:, None] + hurts[..., None]).relu()
    table *= free[:, None] & free[..., None] & ~torch.eye(30, dtype=torch.bool)
    pair, found = best_pair(helps, hurts, free)
    assert torch.equal(found, table.amax((1, 2)) > 0)
    assert torch.equal(table[torch.arange(5), *pair.T][found], table.amax((1, 2))[found])


def test_the_best_pair_may_lie_beyond_the_favourites():
    helps, hurts = torch.full((1, 60), 1.0), torch.full((1, 60), -0.3)
    helps[0, :2], hurts[0, :2] = 0.3, 0.3
    pair, found = best_pair(helps, hurts, torch.ones(1, 60, dtype=torch.bool))
    assert found.all()
    assert sorted(pair[0].tolist()) == [0, 1]


def test_the_triangular_systems_give_the_step_of_the_bfgs_formula():
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    moves, gradient, root = draw(4, 9), draw(9), draw(9, 9)
    turns = moves @ (root @ root.T + torch.eye(9))
    turns[3] *= -1  # no positive curvature, so it is passed over
    inverse = torch.eye(9).double() * (moves[1] @ turns[1]) / (turns[1] @ turns[1])
    for move, turn in zip(moves[[2, 0, 1]], turns[[2, 0, 1]], strict=True):  # the oldest first
        keep = torch.eye(9) - move.outer(turn) / (move @ turn)
        inverse = keep @ inverse @ keep.T + move.outer(move) / (move @ turn)
    state = SimpleNamespace(moves=moves[None], turns=turns[None], pairs=torch.tensor([6]))
    step = _newton_step(gradient[None], state, torch.tensor([1e-3]).double())
    torch.testing.assert_close(step.flatten(), inverse @ gradient)


@pytest.mark.parametrize(("variant", "raised"), [("z", [0, 1]), ("f", [2, 3])])
def test_jsma_variants_weigh_logits_or_probabilities(variant, raised):
    # Values 2 and 3 gain most on class 0, but they raise its logit too, which Z forbids.
    model = linear_model(features=4, classes=2)
    with torch.no_grad():
        model[-1].weight.copy_(torch.tensor([[-1, -1, 2, 2], [1, 1, 6, 6]]))
        model[-1].bias.copy_(torch.tensor([3, 0]))
    found = bl.attack(model, (torch.zeros(1, 4), [0]), "jsma", targets=1, variant=variant)
    assert found.adversarial[0].nonzero().flatten().tolist() == raised


def test_jsma_stops_at_its_share_of_the_values():
    model = linear_model(features=100)
    x, y = rows_for(model, 20)
    free, held = (
        bl.attack(model, (x, y), "jsma", targets=(y + 1) % 5, gamma=gamma) for gamma in (1, 0.06)
    )
    assert torch.equal(held.distance, free.distance.masked_fill(free.distance > 6, torch.inf))
    assert 0 < held.success_rate < free.success_rate


def test_jsma_copes_with_a_photo_whose_table_of_pairs_would_take_90_gb():
    model = linear_model(features=3 * 224 * 224, classes=3)
    x, y = rows_for(model, 1, shape=(3, 224, 224), low=0.499, high=0.501)
    assert bl.attack(model, (x, y), "jsma", targets=(y + 1) % 3).success.all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variant": "g"}, "variant"),
        ({"theta": 0}, "theta"),
        ({"bounds": (0, torch.inf)}, "bounds"),
    ],
)
def test_jsma_refusals_name_their_cause(options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.attack(MODEL, (X, Y), "jsma", **options)


@pytest.mark.parametrize(
    ("method", "features", "options", "cause"),
    [("jsma", 1, {}, "pairs"), ("fgsm-min", 2, {"tolerance": 5}, "at most 1")],
)
def test_a_search_that_could_not_start_is_refused(method, features, options, cause):
    model = linear_model(features, classes=2)
    with pytest.raises(bl.InputError, match=cause):
        bl.attack(model, rows_for(model, 3), method, **options)


@pytest.mark.parametrize("method", ["bim", "pgd"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.08)])
def test_screening_saves_passes_and_loses_no_break(method, norm, eps):
    data = rows_for(MODEL, 100)
    fast, full = (
        bl.attack(MODEL, data, method, norm=norm, eps=eps, screen=screen)
        for screen in (True, False)
    )
    assert torch.equal(fast.success, full.success)
    assert fast.success.any()
    assert fast.cost.passes < 0.7 * full.cost.passes


def test_screening_keeps_rows_whose_gradient_turns():
    def turning(x):
        # Value 1 is worth nothing until value 0 has moved.
        rival = 0.1 * x[:, 0] + 100 * x[:, 0] * (x[:, 1] - 0.5)
        return torch.stack([torch.full_like(rival, 0.5), rival], 1)

    assert bl.attack(turning, (torch.tensor([[0, 0.5]]), [0]), "bim", eps=0.1).success.all()


def rippled(jump):
    """Its gradients turn, so screening rules out no row. They also miss a jump at x = 0.5."""
    inner, outer = linear_model(classes=32, seed=1), linear_model(32, classes=2)
    return lambda x: outer(inner(x).sin()) + jump(x[:, :2].detach())


@pytest.mark.parametrize("method", ["bim", "pgd"])
@pytest.mark.parametrize("can_jump", [False, True])
def test_hopeless_rows_end_early_unless_margins_jump(method, can_jump):
    model = rippled(lambda x: 2000 * (x.round() if can_jump else torch.tensor([1, 0])))
    data = rows_for(model, 200, shape=[24])
    fast, full = (
        bl.attack(model, data, method, eps=0.15, steps=20, screen=screen)
        for screen in (True, False)
    )
    assert torch.equal(fast.adversarial, full.adversarial)
    assert full.success.any() == can_jump
    assert can_jump or fast.cost.passes < 0.7 * full.cost.passes


def test_screening_stops_where_a_few_rows_show_that_it_rules_none_out():
    def model(x):
        return TWO_CLASSES((x - 0.5).mul(300).sin() / 300) + torch.tensor([100, 0])

    data = (rows_for(TWO_CLASSES, 200)[0], torch.zeros(200))
    with open_setting(model, data, "linf", 0.01) as setting:
        problem = setting.whole
        look = first_look(Judge(problem))
        before = problem.surrogate.meter.backward
        assert len(within_reach(problem, look, steps=10)) == 200
        assert problem.surrogate.meter.backward - before == 16


@pytest.mark.parametrize("options", [{}, {"steps": 100, "step_size": 0.001}])
def test_a_row_whose_unit_wakes_at_the_edge_of_the_ball_is_not_given_up(options):
    def waking(x):
        rival = 1e-3 * x[:, 0] + 1000 * (x[:, 0] - 0.095).relu()
        return torch.stack([torch.ones_like(rival), rival], 1)

    assert bl.attack(waking, (torch.zeros(1, 2), [0]), "bim", eps=0.1, **options).success.all()


@pytest.mark.parametrize("method", ["deepfool", "fgsm-min", "bim-min", "fmn", "jsma", "cw-l2"])
def test_an_example_that_the_model_disputes_is_taken_further(method):
    x, y = rows_for(TWO_CLASSES, 8)
    x, y = x[y == 0], y[y == 0]
    lead = 0.5 * float(TWO_CLASSES(x).diff().abs().min().detach())
    firmer = Wrapped(TWO_CLASSES, after=lambda logits: logits + torch.tensor([lead, 0]))
    options = {"gamma": 1} if method == "jsma" else {}
    own, guided = (
        briefly(firmer, (x, y), method, **options, **more)
        for more in ({}, {"surrogate": TWO_CLASSES})
    )
    assert own.success.all()
    assert (guided.distance < 1.45 * own.distance).all()


def test_lerp_is_exact_where_the_searches_rely_on_it():
    first, second = torch.rand(2, 1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(first.lerp(first, 1.07), first)  # or a longer change would count more in L0
    picks = (first > second).float()
    assert torch.equal(first.lerp(second, picks), first.minimum(second))


def test_square_gives_up_on_hopeless_rows_when_asked():
    model = linear_model(features=256)
    data = rows_for(model, 40, shape=(1, 16, 16))
    hasty, patient = (
        bl.attack(model, data, "square", eps=0.004, queries=300, screen=False, **options)
        for options in ({"give_up": True}, {})
    )
    assert torch.equal(hasty.adversarial, patient.adversarial)
    assert hasty.success.any()
    assert hasty.cost.passes < 0.8 * patient.cost.passes


def test_square_never_gives_up_on_a_plateau():
    flat = Wrapped(TWO_CLASSES, after=lambda logits: 0 * logits + torch.tensor([5, 0]))
    found = bl.attack(flat, (X[:1], [0]), "square", eps=0.1, queries=200, give_up=True)
    assert found.cost.forward_passes > 190
