"""The judge, the loop and the speed-ups, each against a plain reference."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from models import linear_model, rows_for, small_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint

from brinkline.attacks.projected import ProjectedGradient
from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.model import Meter, Model
from brinkline.core.norms import NORMS
from brinkline.core.rows import spread
from brinkline.core.threat import Threat
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.search.cheap_passes import faster_copies
from brinkline.search.first_layer import speed_up_backward
from brinkline.search.loop import run
from brinkline.search.rule import Jobs
from brinkline.search.softening import softened


def gradient_of(network, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(network(x).sin().sum(), x)[0]


def assert_same_backward(stock, size):
    fast = copy.deepcopy(stock.double().requires_grad_(False))
    x = torch.randn(2, stock.in_channels, *size, dtype=torch.float64)
    speed_up_backward(fast)

    assert "forward" in vars(fast)
    torch.testing.assert_close(gradient_of(fast, x), gradient_of(stock, x))


@given(seed=st.integers(0, 999), norm=st.sampled_from(["linf", "l2"]), eps=st.floats(1e-7, 2))
def test_admitted_points_are_inside_in_exact_arithmetic(seed, norm, eps):
    x, point = torch.rand(2, 8, 50, generator=torch.Generator().manual_seed(seed))
    threat = Threat(NORMS[norm], torch.tensor(eps, dtype=torch.float64), *torch.tensor([0.0, 1.0]))

    admitted = threat.admit(x, 3 * point - 1)

    assert (NORMS[norm].size(admitted.double() - x.double()) <= eps).all()
    assert threat.allows(x, admitted).all()
    assert not threat.allows(x, x + 1.01 * eps + 1e-6).any()


@given(seed=st.integers(0, 999), eps=st.floats(1e-4, 2) | st.sampled_from([0, 0.25, 1]))
def test_linf_admits_the_very_edge_of_the_ball_at_every_scale(seed, eps):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4, 200, generator=generator) * torch.tensor([[0], [1e-3], [1], [1e3]])
    far = x + 1e4 * torch.randn(4, 200, generator=generator).sign()
    threat = Threat(
        NORMS["linf"], torch.tensor(eps, dtype=torch.float64), *torch.tensor([-1e9, 1e9])
    )

    admitted = threat.admit(x, far)

    assert ((admitted.double() - x.double()).abs() <= eps).all()
    beyond = admitted.nextafter(far).double()
    assert ((beyond - x.double()).abs() > eps * (1 - 2e-7)).all()
    assert torch.equal(threat.admit(x, admitted), admitted)
    assert eps not in (0.25, 1) or (admitted[0].abs() == eps).all()


def test_a_gradient_is_blocked_only_at_or_beyond_the_bound_that_it_pushes_against():
    point = torch.tensor([[-1e-7, 0, 1e-7, 0.5, 1, 1 + 1e-7]])
    region = Threat(NORMS["l2"], None, *torch.tensor([0.0, 1.0])).around(point)

    assert region.unblocked(torch.full((1, 6), 9.0), point).tolist() == [[0, 0, 9, 9, 9, 9]]
    assert region.unblocked(torch.full((1, 6), -9.0), point).tolist() == [[-9, -9, -9, -9, 0, 0]]


def test_the_judge_believes_only_the_model_inside_the_ball():
    model = nn.Linear(1, 2)
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[0.0], [1.0]]))
        model.bias.copy_(torch.tensor([0.0, -0.3999]))
    data = (torch.tensor([[0.1], [0.05], [0.2]]), torch.zeros(3))
    with open_setting(model, data, "linf", 0.3) as setting:
        judge = Judge(setting.whole)
        points = torch.tensor([[0.1 + 0.3], [0.9], [torch.nan], [0.45], [0.42]])
        verdicts = judge.submit(torch.tensor([0, 1, 2, 2, 2]), points)

    assert verdicts.tolist() == [True, False, False, True, True]
    assert judge.distance.tolist() == pytest.approx([0.3, torch.inf, 0.22])
    assert judge.adversarial.flatten().tolist() == pytest.approx([0.4, 0.05, 0.42])


def test_random_numbers_follow_the_key_and_are_uniform():
    keys = randomness.row_keys(7, 4000)
    draws = randomness.uniform(keys, [6])

    assert torch.equal(randomness.uniform(keys[5:9], [6]), draws[5:9])
    assert not torch.equal(randomness.uniform(randomness.row_keys(8, 4000), [6]), draws)
    assert (draws.histc(10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.01
    assert (draws.T.corrcoef() - torch.eye(6)).abs().max() < 0.06


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 4),
    padding=st.sampled_from([0, 1, (3, 2), "valid", "same"]),
    channels=st.integers(1, 4),
    size=st.tuples(st.integers(7, 12), st.integers(7, 12)),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_first_layers_backward_equals_the_stock_one(kernel, stride, padding, channels, size):
    layer = nn.Conv2d(channels, 100, kernel, 1 if padding == "same" else stride, padding)
    assert_same_backward(layer, size)


@given(
    kernel=st.tuples(st.integers(3, 6), st.integers(3, 6)),
    stride=st.integers(2, 3),
    padding=st.sampled_from([0, 1, (3, 2), 7]),
    channels=st.sampled_from([5, 16]),
    size=st.tuples(st.integers(6, 11), st.integers(6, 11)),
)
def test_a_strided_layers_backward_equals_the_stock_one(kernel, stride, padding, channels, size):
    assert_same_backward(nn.Conv2d(channels, 3, kernel, stride, padding), size)


def test_the_fastest_copy_folds_batch_norms_and_keeps_the_function():
    model, x = small_cnn(), torch.rand(4, 3, 8, 8)
    model[1].running_var.fill_(4)
    twin = next(faster_copies(model, lambda network: network(x)))

    assert not torch.allclose(twin[0].weight, model[0].weight)
    torch.testing.assert_close(twin(x), model(x))
    torch.testing.assert_close(gradient_of(twin, x), gradient_of(model, x))


def test_a_copy_shares_no_table_of_hooks_with_the_model():
    model, calls = small_cnn(), []
    twin = next(faster_copies(model, lambda network: None))
    twin[2].register_forward_hook(lambda *call: calls.append(call))
    model(torch.rand(1, 3, 8, 8))

    assert not calls


@pytest.mark.parametrize("reused", [False, True])
def test_flattening_is_folded_only_where_that_keeps_the_function(reused):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = small_cnn()[:-1], small_cnn()[-1]

        def forward(self, x):
            features = self.body(x)
            return self.head(features) + reused * features[:, :4]

    model = Net().eval()
    x, y = rows_for(model, rows=4, shape=(3, 8, 8))
    with open_setting(model, (x, y), "linf", 0.1) as setting, torch.enable_grad():
        twin = setting.logits.classifier.network
        assert torch.equal(twin.head.weight, model.head.weight) == reused
        torch.testing.assert_close(gradient_of(twin, x), gradient_of(model, x))


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_fold_that_would_change_the_function_is_not_used(offset):
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_cnn()
            self.net[1].running_var.fill_(9)

        def forward(self, x):
            features = self.net[0](x)
            return self.net[2:](self.net[1](features) + features) + offset

    model = Reuses()
    x, y = rows_for(model, rows=4, shape=(3, 8, 8))
    with open_setting(model, (x, y), "linf", 0.1) as setting:
        torch.testing.assert_close(setting.whole.surrogate.scores(x), model(x))


@pytest.mark.parametrize(
    "activation",
    [
        F.relu,
        torch.relu_,
        nn.ReLU(inplace=True),
        nn.ReLU6(inplace=True),
        lambda z: z.clamp(min=0),
        lambda z: z.clamp_(min=0),
        lambda z: torch.max(z, torch.zeros_like(z)),
    ],
)
def test_softening_keeps_the_values_and_revives_dead_units(activation):
    x = torch.tensor([[-0.1, -0.2, 0.5, 3.0]])
    plain = Model(lambda x: activation(x.clone()), Meter(1))

    values, _, gradient = softened(plain, torch.tensor([0.3])).gradient(x, lambda z: z.sum(1))

    assert torch.equal(values, x.relu())
    assert 0 < gradient[0, 1] < gradient[0, 0] < 0.5 < gradient[0, 2] < gradient[0, 3] <= 1.0001


def test_softening_leaves_the_gradient_of_checkpointed_layers_true():
    net, x = small_cnn(), torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    model = Model(lambda x: checkpoint(net, x, use_reentrant=False), Meter(4))

    found = softened(model, torch.ones(4)).gradient(x, lambda logits: logits[:, 0])[2]

    assert torch.equal(found, Model(net, Meter(4)).gradient(x, lambda logits: logits[:, 0])[2])


def test_the_batch_stays_full_while_jobs_wait():
    model, sizes = linear_model(), []
    x, y = rows_for(model, rows=200)
    model.register_forward_hook(lambda _, given, out: sizes.append(len(out) * out.requires_grad))
    with open_setting(model, (x, y), "linf", 0.04, batch_size=8) as setting:
        sizes.clear()
        rule = ProjectedGradient(steps=5)
        run(rule, Judge(setting.whole), Jobs.on(setting.whole, setting.whole.all_rows()))

    assert set([size for size in sizes if size][:-5]) == {8}


@pytest.mark.parametrize("rows", [0, 3, 10, 19, 20, 105])
def test_a_sample_reaches_the_end_of_sorted_data(rows):
    chosen = spread(torch.arange(rows), 10)

    assert len(chosen.unique()) == min(rows, 10)
    assert rows == 0 or rows - 1 - chosen[-1] <= rows / 10
