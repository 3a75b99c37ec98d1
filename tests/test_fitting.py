import pytest
import torch
import torch.nn.functional as F
from torch import nn

from brinkline import InputError
from brinkline.defences import fitting
from brinkline.defences.fitting import fit

X = torch.rand(33, 2, 5, 5, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, 0, 0] > 0.5).long()


def run(x=X, stop_at=None, **options):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(36, 2)
    ).to(memory_format=torch.channels_last)
    drift, steps = torch.zeros_like(x), []

    def loss(batch, step):
        if step.index == stop_at:
            raise KeyboardInterrupt
        steps.append(step)
        drift[step.rows] += 0.1 * torch.randn_like(batch[0])
        return F.cross_entropy(net(batch[0] + drift[step.rows]), batch[1])

    before = torch.get_rng_state()
    fit(net, (x, Y), loss, **{"epochs": 3, "batch_size": 8, "carried": {"d": drift}} | options)
    assert torch.equal(before, torch.get_rng_state())
    return net.state_dict(), steps


def test_each_epoch_visits_each_row_once_in_a_new_order():
    _, steps = run()
    orders = [torch.cat([s.rows for s in steps if s.epoch == e]).tolist() for e in range(3)]
    assert all(sorted(order) == list(range(33)) for order in orders)
    assert orders[0] != orders[1]
    assert min(len(step.rows) for step in steps) > 1


@pytest.mark.parametrize("autocast", [False, True])
def test_it_finds_the_least_squares_line(autocast):
    x = torch.linspace(-1, 1, 64)[:, None]
    net = nn.Linear(1, 1)
    options = {"epochs": 40, "batch_size": 16, "optimiser": fitting.adam(0.2)}

    def loss(batch, _):
        with torch.autocast("cpu", enabled=autocast):
            return F.mse_loss(net(batch[0]), batch[1])

    fit(net, (x, 2 * x + 1), loss, **options)
    assert (net.weight.item(), net.bias.item()) == pytest.approx((2, 1), abs=0.01)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    file = tmp_path / "run.safetensors"
    with pytest.raises(KeyboardInterrupt):
        run(stop_at=7, checkpoint=file)
    resumed, steps = run(checkpoint=file)
    assert steps[0].index == 7
    torch.testing.assert_close(resumed, run()[0], rtol=0, atol=0)
    again, steps = run(checkpoint=file)
    assert not steps
    torch.testing.assert_close(again, resumed, rtol=0, atol=0)


@pytest.mark.parametrize("other", [{"x": X / 2}, {"seed": 1}, {"optimiser": fitting.adam(1.0)}])
def test_another_runs_checkpoint_is_refused(tmp_path, other):
    run(checkpoint=tmp_path / "run")
    with pytest.raises(InputError, match="other settings or data"):
        run(checkpoint=tmp_path / "run", **other)


def test_divergence_is_reported():
    with pytest.raises(InputError, match="diverged"):
        run(x=X * torch.inf)
