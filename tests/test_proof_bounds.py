"""No point, sampled or attacked, lies outside any bound."""

import random
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from provable import MIDDLES, SHAPE, dense_net, net_with, random_layer
from torch import nn

from brinkline.core.model import Meter, Model
from brinkline.core.norms import EUCLIDEAN, LINF
from brinkline.core.threat import Threat
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.outputs import Form, Reader
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.budget import Budget
from brinkline.proofs.graphs.activations import RELU, TANH
from brinkline.proofs.graphs.forms import Forms
from brinkline.proofs.reading.network import read_network
from brinkline.proofs.refining.climbing import Climber, Pace, tightened
from brinkline.proofs.refining.dual import MULTIPLIER, Domains
from brinkline.proofs.refining.reduced import reduce

SLACK = 1e-9
DIFFERENCES = torch.tensor([[1.0, 0, -1], [-1, 1, 0], [0, -1, 1]]).double()


def graph_of(net, x, classes=3):
    with torch.no_grad():
        classifier, reader = Classifier(net, x.dtype), Reader(Form.LOGITS, classes)
        return read_network(classifier, reader, x, Model(net, Meter(len(x))), 1 << 20).graph


def case(middle, norm, seed):
    generator = torch.Generator().manual_seed(seed)
    net, x = net_with(middle, seed), torch.rand(2, *SHAPE, generator=generator)
    graph = graph_of(net, x)
    # A radius for each feature, some of them frozen.
    eps = (torch.rand(SHAPE, generator=generator) - 0.1).clamp_min(0).double()
    eps *= (0.03, 0.15)[seed % 2] * (1 if norm is LINF else 6)
    threat = Threat(norm, eps, torch.tensor(0.0), torch.tensor(1.0))
    return net.double(), graph, x, threat, generator


def allowed_points(net, row, threat, generator):
    """Random ones, and the ends of attacks that raise and lower each difference of two scores."""
    region = threat.around(row.double().expand(48, *SHAPE))
    start = region.project(row + 9 * torch.randn(48, *SHAPE, generator=generator) * threat.eps)
    point, pull = start, torch.cat([DIFFERENCES.T, -DIFFERENCES.T]).repeat(8, 1)
    for step in range(5):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((net(point) * pull).sum(), point)
        point = region.project(point.detach() - region.steepest(gradient) / (1 + step / 2))
    return threat.admit(row.double().expand(96, *SHAPE), torch.cat([start, point]))


@pytest.mark.parametrize(
    ("middle", "norm"),
    [*((middle, LINF) for middle in MIDDLES), *((m, EUCLIDEAN) for m in list(MIDDLES)[::4])],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_bound_holds(middle, norm):
    seed = list(MIDDLES).index(middle) + (norm is LINF)
    net, graph, x, threat, generator = case(middle, norm, seed)
    points = allowed_points(net, x[1], threat, generator)
    values = graph.values(points)
    with torch.no_grad():
        assert torch.allclose(values[-1], net(points), atol=1e-10)
    margins, forms = values[-1] @ DIFFERENCES, Forms(DIFFERENCES.T[None])
    for tighten in (False, True):
        bounds = Bounds(graph, x[1:], Reach.of(threat, x[1:]), Budget(), tighten)
        for at, seen in enumerate(values):
            assert (seen >= bounds.lower[at] - SLACK).all()
            assert (seen <= bounds.upper[at] + SLACK).all()
        for method in (bounds, bounds.exact, bounds.quickest):
            assert (margins >= method.lowest(graph.last, forms) - SLACK).all()

    together = Bounds(graph, x, Reach.of(threat, x), Budget(), tighten=True)
    assert torch.allclose(together.lower[-1][1:], bounds.lower[-1], atol=1e-4)

    problem, objective = reduce(bounds, forms)
    variables = problem.variables((points - x[1]).flatten(1).T)
    assert torch.allclose(variables.T @ objective.weights + objective.bias, margins, atol=1e-10)
    problem = tightened(problem, Budget(), Pace(3, 0.4), 30)
    inputs = torch.cat([layer.inputs(variables) for layer in problem.layers])
    assert ((problem.lower - SLACK <= inputs) & (inputs <= problem.upper + SLACK)).all()

    # Domains that each hold their own attack's best point, with multipliers that are not zero.
    climber, domains = Climber(problem, Budget(), with_cuts=True), Domains.whole(problem, 3)
    is_split = problem.splittable * (torch.rand(domains.side.shape, generator=generator) < 0.7)
    domains.side[:] = inputs[:, margins.argmin(0)].sign() * is_split
    domains.free[MULTIPLIER] = 1e-3
    climber.climb(objective, domains, Pace(12, 0.3, 0.3), enough=torch.inf)
    assert (climber.confirm(objective, domains) <= margins.amin(0) + SLACK).all()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(20))
def test_layers_with_any_options_are_read_and_bounded_as_torch_runs_them(seed):
    draw = random.Random(seed)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        x, net = torch.rand(2, 4, draw.randint(8, 11), draw.randint(8, 11)), nn.Sequential()
        while len(net) < 6:
            layer = random_layer(draw)
            with suppress(RuntimeError):  # the image has become too small for it
                if 0 < layer(net(x)).diff(dim=0).abs().max() < torch.inf:
                    net.extend([layer, nn.LeakyReLU(0.3)])
        net.extend([nn.Flatten(), nn.Linear(net(x)[0].numel(), 3)])
        points = (x[0] + 0.099 * torch.randn(32, *x.shape[1:]).sign()).clamp(0, 1)
        graph, scores = graph_of(net, x), net(points)
    threat = Threat(LINF, torch.tensor(0.1).double(), torch.tensor(0.0), torch.tensor(1.0))
    bounds, values = Bounds(graph, x, Reach.of(threat, x), Budget(), True), graph.values(points)
    assert torch.allclose(values[-1].float(), scores, atol=1e-5)
    for at, seen in enumerate(values):
        assert ((bounds.lower[at][0] - SLACK <= seen) & (seen <= bounds.upper[at][0] + SLACK)).all()


def greater_in_inference_mode(x):
    with torch.inference_mode():
        return torch.max(x, torch.zeros(()))


@pytest.mark.parametrize(
    "step",
    [
        # In float64, torch takes another pixel for one of these.
        lambda x: torch.nn.functional.interpolate(x[:, None, None], (1, 129)).flatten(1),
        lambda x: torch.addmm(x[:, :9], x, torch.eye(45)[:, 3:12], beta=-2, alpha=0.5),
        lambda x: torch.cat([x.clamp(0.3, -0.3), x.clamp(min=x.flip(1))], 1),
        lambda x: (
            x.clone().index_select(1, torch.tensor([3, 3, 0])).masked_fill(torch.eye(3)[1] > 0, 7)
        ),
        lambda x: (y := x.clone(), y[:, 2:5].fill_(3))[0],
        greater_in_inference_mode,
    ],
)
def test_the_graph_gives_what_torch_does(step):
    x = torch.randn(4, 45, generator=torch.Generator().manual_seed(0))
    wanted = step(x)
    assert torch.allclose(
        graph_of(step, x, wanted.shape[1]).values(x)[-1].float(), wanted, atol=1e-6
    )


@pytest.mark.parametrize("function", [RELU, TANH], ids=["relu", "tanh"])
@given(st.integers(0, 1000), st.sampled_from([1e-12, 1e-3, 1, 10, 1e4]))
def test_lines_enclose_their_function(function, seed, scale):
    generator = torch.Generator().manual_seed(seed)
    lower, width = torch.randn(2, 200, generator=generator).double()
    lower, width = lower * scale ** (seed % 2), width.clamp_min(0) * scale
    z = lower + width * torch.linspace(0, 1, 101).double()[:, None]
    below, above = function.lines(lower, lower + width)
    assert (below.slope * z + below.offset <= function.apply(z) + 1e-11).all()
    assert (above.slope * z + above.offset >= function.apply(z) - 1e-11).all()


def test_cuts_close_a_gap_that_slopes_cannot():
    _, graph, x, threat, _ = case("strided", LINF, 1)
    bounds = Bounds(graph, x[:1], Reach.of(threat, x[:1]), Budget(), tighten=True)
    problem, objective = reduce(bounds, Forms(DIFFERENCES.T[None, :1]))
    found = []
    for with_cuts in (False, True):
        climber, domains = Climber(problem, Budget(), with_cuts), Domains.whole(problem, 1)
        bound = climber.climb(objective, domains, Pace(40, 0.2, 0.4), enough=torch.inf)
        found.append(float(climber.confirm(objective, domains)))
    worst = problem.variables(bound.point(0).variables[: problem.inputs].double())
    reached = float(objective.weights.T @ worst + objective.bias)
    assert found[0] + 0.1 * (reached - found[0]) < found[1] <= reached


@pytest.mark.parametrize("norm", [LINF, EUCLIDEAN], ids=["linf", "l2"])
@pytest.mark.parametrize("middle", ["residual", "batch norm"])
def test_a_walk_in_float32_gives_slightly_wider_ranges_never_narrower(middle, norm, monkeypatch):
    _, graph, x, threat, _ = case(middle, norm, 0)
    second = [node.sources[0] for node in graph.nodes if node.activation][1]
    rough = Bounds(graph, x, Reach.of(threat, x), Budget(), tighten=True).range_of(second)
    monkeypatch.setattr("brinkline.proofs.bounding.bounds.can_walk_in_float32", lambda _: False)
    exact = Bounds(graph, x, Reach.of(threat, x), Budget(), tighten=True).range_of(second)
    is_open = RELU.bends(*exact)
    for widening in (exact[0] - rough[0], rough[1] - exact[1]):
        assert (widening[is_open] >= 0).all()
        assert (widening[is_open] < 1e-3 * (exact[1] - exact[0])[is_open]).all()


@pytest.mark.parametrize(
    "factors", [(1, 1e-50, 1e50, 1), (1e10, 1e-46, 1e36, 1), (1e-46, 1e36, 1, 1)]
)
def test_weights_that_underflow_in_float32_do_not_shrink_a_range(factors):
    net, scale = dense_net(6, 9, 9, 9, 3).double(), 1
    for layer, factor in zip(net[::2], factors, strict=True):
        scale *= factor
        layer.weight.data *= factor
        layer.bias.data *= scale
    points = torch.rand(50, 6, generator=torch.Generator().manual_seed(0)).double()
    graph = graph_of(net, points)
    threat = Threat(LINF, torch.tensor(1.0).double(), torch.tensor(0.0), torch.tensor(1.0))
    bounds = Bounds(graph, points[:1], Reach.of(threat, points[:1]), Budget(), tighten=True)
    for at, seen in enumerate(graph.values(points)):
        assert ((bounds.lower[at] <= seen) & (seen <= bounds.upper[at])).all()
