"""The default evaluation against known answers."""

import gc
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear_model, rows_for, true_distance, truly_broken
from torch import nn

import brinkline as bl
from brinkline.demo import assets
from brinkline.evaluation.preparing import setting
from brinkline.evaluation.racing.field import Field

NORMS = [("linf", 0.04), ("l2", 0.15)]


def size(change, norm):
    return change.double().flatten(1).norm(p={"linf": torch.inf, "l2": 2}[norm], dim=1)


def kinds(result):
    return {finding.kind for finding in result.findings}


@pytest.mark.parametrize(("norm", "eps"), NORMS)
@pytest.mark.parametrize("classes", [2, 3, 10, 40, 1000])
def test_linear_models_give_the_closed_form(norm, eps, classes):
    model = linear_model(classes=classes)
    x, y = rows_for(model)
    eps = eps / 2 if classes == 1000 else eps
    expected = truly_broken(model, x, y, norm, eps)
    assert 0 < expected.sum() < len(x)

    result = bl.evaluate(model, (x, y), norm=norm, eps=eps)

    assert torch.equal(result.broken, expected)
    assert result.robust_accuracy == pytest.approx(1 - expected.float().mean().item())
    assert (result.clean_accuracy, result.findings) == (1, [])
    assert torch.equal(result.certified, ~expected)
    assert torch.equal(model(result.adversarial).argmax(1) != y, expected)
    assert torch.equal(result.adversarial[~expected], x[~expected])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10, 300])
@pytest.mark.parametrize(("share", "breaks"), [(0.99, True), (1.01, False)])
def test_rows_at_the_edge_of_the_radius(norm, classes, share, breaks):
    model = linear_model(classes=classes, seed=1)
    x, _ = rows_for(model, rows=6)
    x = (1.6 * x - 0.3).clamp(0, 1)  # many values on the box, which the optimum must respect
    y = model(x).argmax(1)
    for row, distance in enumerate(true_distance(model, x, y, norm).tolist()):
        data = (x[row : row + 1], y[row : row + 1])
        assert bl.evaluate(model, data, norm=norm, eps=distance / share).broken.item() is breaks


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [12, 500])
def test_the_least_likely_class_is_found_when_it_is_the_nearest(norm, classes):
    model = linear_model(classes=classes)
    x, y = rows_for(model, rows=1)
    far = int(model(x).argmin())
    with torch.no_grad():
        model[1].weight[far] *= 3000
        model[1].bias[far] = -model[1].weight[far] @ x[0] - 40
    assert int(model(x).argmin()) == far

    result = bl.evaluate(model, (x, y), norm=norm, eps=true_distance(model, x, y, norm)[0] / 0.99)

    assert int(model(result.adversarial).argmax()) == far


@given(
    seed=st.integers(0, 1000),
    features=st.integers(1, 30),
    classes=st.integers(2, 8),
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.floats(1e-4, 0.5),
)
def test_any_linear_model(seed, features, classes, norm, eps):
    model = linear_model(features, classes, seed)
    x, y = rows_for(model, rows=12, seed=seed)

    result = bl.evaluate(model, (x, y), norm=norm, eps=eps, seed=seed)

    assert (result.broken >= truly_broken(model, x, y, norm, eps * 0.999)).all()
    assert (result.broken <= truly_broken(model, x, y, norm, eps)).all()
    assert (size(result.adversarial.double() - x.double(), norm) <= eps * (1 + 1e-9)).all()
    assert torch.equal(result.adversarial, result.adversarial.clamp(0, 1))
    assert result.trustworthy


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("targets", [None, 2])
def test_a_tiny_net_against_brute_force(norm, targets):
    torch.manual_seed(3)
    model = nn.Sequential(
        nn.Linear(2, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 4)
    )
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight.normal_()
        x = torch.rand(80, 2)
        model[-1].bias -= model(x).mean(0)
        y, eps = model(x).argmax(1), 0.12
        grid = torch.tensor(list(itertools.product(torch.linspace(-eps, eps, 41), repeat=2)))
        answers = model((x[:, None] + grid[size(grid, norm) <= eps]).clamp(0, 1)).argmax(2)
    reachable = (answers != y[:, None] if targets is None else answers == targets).any(1)
    reachable &= y != targets if targets else True
    assert 5 < reachable.sum() < 75

    result = bl.evaluate(model, (x, y), norm=norm, eps=eps, targets=targets)

    assert (result.broken >= reachable).all()
    assert result.broken.sum() <= reachable.sum() + 2  # the grid misses thin slivers


def test_a_rejection_is_no_break():
    # Class 0 below 0.4, class 1 above 0.6, and "no answer" between them.
    model = nn.Linear(1, 3)
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[-1.0], [1.0], [0.0]]))
        model.bias.copy_(torch.tensor([0.4, -0.6, 0.0]))
    data = (torch.tensor([[0.05], [0.2], [0.35]]), torch.zeros(3))

    assert bl.evaluate(model, data, eps=0.3, reject=2).broken.tolist() == [False, False, True]
    assert bl.evaluate(model, data, eps=0.3).broken.tolist() == [False, True, True]


class Gate(nn.Module):
    """Answers 1 only if 8 of its 20 inputs each rise by 0.09. Until then its gradient misleads."""

    def forward(self, x):
        opened = torch.relu(x[:, :8] - 0.59).sum(1) * 100 + torch.relu(0.41 - x[:, 8:]).sum(1)
        return torch.stack([7.5 + 0.01 * x[:, :8].sum(1), opened], 1)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("scripted", [False, True])
def test_dead_units_do_not_hide_a_break(scripted):
    data = (torch.full((12, 20), 0.5), torch.zeros(12))
    assert not bl.attack(Gate(), data, "bim", eps=0.1).success.any()

    model = torch.jit.trace(Gate(), data[0]) if scripted else Gate()

    result = bl.evaluate(model, data, eps=0.1, prove=False)

    assert result.robust_accuracy == 0
    assert result.cost.passes < 200 * len(result)


def test_the_race_widens_only_where_the_loss_is_rugged():
    linear = linear_model(classes=10)
    smooth = bl.evaluate(linear, rows_for(linear, rows=200), eps=0.02)
    rugged = bl.evaluate(assets.adversarially_trained(), assets.DIGITS, norm="l2", eps=2, limit=30)

    assert "rugged-loss" not in kinds(smooth)
    assert smooth.cost.passes < 100 * len(smooth)
    assert "rugged-loss" in kinds(rugged)
    assert rugged.trustworthy


def test_it_is_stronger_than_the_classic_attacks_together():
    net, options = assets.adversarially_trained(), {"eps": 0.26, "limit": 60}
    classic = bl.attack(net, assets.DIGITS, "pgd", steps=100, **options).success
    classic |= bl.attack(net, assets.DIGITS, "square", queries=300, **options).success

    broken = bl.evaluate(net, assets.DIGITS, **options).broken

    assert (broken >= classic).all()
    assert broken.sum() > classic.sum()


def test_one_seed_gives_one_result_at_any_batch_size():
    net, options = assets.adversarially_trained(), {"eps": 0.24, "limit": 12, "effort": "quick"}
    first, again = (bl.evaluate(net, assets.DIGITS, **options) for _ in range(2))
    assert 0 < first.robust_accuracy < 1
    assert torch.equal(first.adversarial, again.adversarial)
    for batch_size in (1, 4, 16):
        other = bl.evaluate(net, assets.DIGITS, batch_size=batch_size, **options)
        assert torch.equal(other.broken, first.broken)


def test_more_effort_spends_more():
    model = linear_model()
    results = [
        bl.evaluate(model, rows_for(model), eps=0.04, effort=effort)
        for effort in ("quick", "standard", "thorough")
    ]
    assert results[0].cost.passes < results[1].cost.passes < results[2].cost.passes


def test_parts_join_up_and_report_progress(monkeypatch):
    monkeypatch.setattr(setting, "_PART_ROWS", (8, 25))
    model, reports = linear_model(), []
    x, y = rows_for(model)

    result = bl.evaluate(model, (x, y), eps=0.04, progress=lambda *report: reports.append(report))

    assert torch.equal(result.broken, truly_broken(model, x, y, "linf", 0.04))
    assert reports == [(0, 60), (20, 60), (40, 60), (60, 60)]


def test_a_parts_memory_is_freed_without_the_garbage_collector():
    model = linear_model()
    gc.collect()
    gc.disable()
    try:
        bl.evaluate(model, rows_for(model), eps=0.04)
        assert not any(type(thing) is Field for thing in gc.get_objects())
    finally:
        gc.enable()


def test_the_cost_is_what_the_model_saw():
    model, rows = linear_model(), []
    data = rows_for(model)
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))

    assert bl.evaluate(model, data, eps=0.04).cost.forward_passes == sum(rows)


@pytest.mark.parametrize(
    ("eps", "shift", "clean", "robust"), [(0, 0, 1, 1), (0.04, 1, 0, 0), (1, 0, 1, 0)]
)
def test_plain_answers_at_the_extremes(eps, shift, clean, robust):
    model = linear_model()
    x, y = rows_for(model)

    result = bl.evaluate(model, (x, (y + shift) % 5), eps=eps)

    assert (result.clean_accuracy, result.robust_accuracy) == (clean, robust)


@pytest.mark.parametrize(
    ("standing", "rows", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_the_interval_is_wilsons(standing, rows, interval):
    """The figures are from Newcombe (1998), table I."""
    model = linear_model()
    x, y = rows_for(model, rows)
    y[standing:] = (y[standing:] + 1) % 5

    assert bl.evaluate(model, (x, y), eps=0).robust_interval == pytest.approx(interval, abs=1e-4)


class FreesWhatItKept(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = torch.ones_like(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * vars(ctx).pop("kept")


def test_a_backward_pass_that_works_only_once_serves_every_class():
    model = linear_model(classes=10)
    x, y = rows_for(model)

    result = bl.evaluate(Wrapped(model, FreesWhatItKept.apply), (x, y), eps=0.03, prove=False)

    assert torch.equal(result.broken, truly_broken(model, x, y, "linf", 0.03))


def test_a_compiled_model_runs_without_compiling():
    model, graphs = linear_model(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    x, y = rows_for(model)

    result = bl.evaluate(compiled, (x, y), eps=0.03, prove=False)

    assert torch.equal(result.broken, truly_broken(model, x, y, "linf", 0.03))
    assert not graphs
    compiled(x)
    assert graphs


def test_a_hopeless_class_costs_two_passes():
    model = linear_model(features=200, classes=10)
    x, y = rows_for(model, rows=400)
    keep = true_distance(model, x, y, "linf") > 0.004

    result = bl.evaluate(model, (x[keep], y[keep]), eps=0.001, prove=False)

    (scouting,) = (stage for stage in result.details["stages"] if stage["name"] == "scouting")
    assert scouting["passes"] == (3 + 1 + 2 * 9) * len(result)


def test_a_printed_result_shows_that_it_is_in_doubt():
    model = linear_model()
    result = bl.evaluate(model, rows_for(model, rows=4), eps=0.01, prove=False)
    assert "trustworthy" not in repr(result)

    result.findings.append(bl.Finding("masked-gradient", "Signs remain.", casts_doubt=True))

    assert "trustworthy=False" in repr(result)


def test_slips_of_a_first_call_are_named():
    model = linear_model()
    data = rows_for(model, rows=4)
    with pytest.raises(bl.InputError, match="did you mean 'targets'"):
        bl.evaluate(model, data, eps=0.01, target=1)
    with pytest.raises(bl.InputError, match="call it"):
        bl.evaluate(lambda: model, data, eps=0.01)
