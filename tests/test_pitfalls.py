"""Every command reads awkward input alike, and refuses bad input alike."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, truly_broken
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import brinkline as bl

EPS = 0.04
MODEL = linear_model()
X, Y = rows_for(MODEL, rows=24)
TRUTH = truly_broken(MODEL, X, Y, "linf", EPS)

# Each gives the rows that fall within EPS.
COMMANDS = {
    "attack": lambda *given: bl.attack(*given, "confident", eps=EPS, steps=10).success,
    "distance": lambda *given: bl.distance(*given, norm="linf", effort="quick").distance < EPS,
    "certify": lambda *given: ~bl.certify(*given, eps=EPS).certified,
    "risk": lambda *given: bl.risk(*given, eps=EPS, threshold=0, method="bim").distance.isfinite(),
    "compare": lambda m, data: bl.compare({"a": m, "b": m}, data, eps=EPS).results["b"].broken,
}
each_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


def in_little_memory(x):
    if len(x) > 9:
        raise torch.OutOfMemoryError("out of memory")
    return x.mul_(2).mul(0.5)


@each_command
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_many_awkward_habits_at_once(command, mode):
    network = nn.Sequential(nn.Dropout(), copy.deepcopy(MODEL)).double()
    model = Wrapped(network, in_little_memory, lambda z: {"logits": z.log_softmax(1), "more": z})
    x, state = X.clone(), torch.get_rng_state()
    data = DataLoader(TensorDataset(x.view(-1, 1, 4, 6), F.one_hot(Y).float()), batch_size=7)

    with mode():
        assert torch.equal(command(model.train(), data), TRUTH)

    assert network[0].training
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), state)


@each_command
def test_a_single_row_and_rows_that_are_all_wrong(command, caplog):
    assert torch.equal(command(MODEL, (X[:1], Y[:1])), TRUTH[:1])
    assert command(MODEL, (X, (Y + 1) % 5)).all()
    assert "another order" in caplog.text


@each_command
@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (MODEL, (X * 255, Y), "outside the bounds"),
        (MODEL, (X.where(X < 0.99, torch.nan), Y), "holds NaN"),
        (MODEL, (X, Y + 1), "count from 1"),
        (MODEL, (X, Y[1:]), "lengths differ"),
        (MODEL, (X[:0], Y[:0]), "no rows"),
        (Wrapped(MODEL, lambda x: x - x.mean(0)), (X, Y), "rows interact"),
    ],
)
def test_bad_input(command, model, data, cause):
    with pytest.raises(bl.InputError, match=cause):
        command(model, data)


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (Wrapped(MODEL, after=lambda z: F.pad(z, (0, 1), value=-99)), (X, Y + 1), "count from 1"),
        (MODEL, (X, 4 - Y + (Y == 2)), "another order"),
        (
            Wrapped(MODEL, after=lambda z: z + 99 * torch.eye(5)[0]),
            (X, Y.clamp_min(1)),
            "to nearly all",
        ),
    ],
)
def test_labels_near_chance_are_told_before_the_attack(model, data, cause, caplog):
    told = []
    found = bl.attack(model, data, "fgsm", eps=EPS, progress=lambda *_: told.append(caplog.text))
    assert cause in told[0]
    assert [finding.kind for finding in found.findings] == ["near-chance"]
