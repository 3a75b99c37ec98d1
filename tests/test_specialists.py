"""The ensemble of specialists: its subsets, its vote, its recipe and its evaluation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear_model, small_cnn
from scipy.optimize import linprog
from torch import nn

import brinkline as bl
from brinkline.cli.main import main
from brinkline.defences import Specialists
from brinkline.defences.members import InTurn
from brinkline.defences.specialists import class_subsets
from brinkline.training.architectures import ARCHITECTURES
from brinkline.training.widening import widened

SEEDS, CLASSES = st.integers(0, 999), st.integers(2, 12)


def random_ensemble(seed, classes, threshold=0.5):
    """An ensemble whose input is its members' logits, and such logits, which often agree."""
    generator = torch.Generator().manual_seed(seed)
    subsets = class_subsets(torch.rand(classes, classes, generator=generator) ** 6)
    own, shared = (torch.randn(60, n, classes, generator=generator) for n in (len(subsets), 1))
    logits = (own + 4 * shared) * torch.logspace(-1, 2, 60)[:, None, None]
    return Specialists(nn.Identity(), subsets, threshold), logits.double()


def paper_vote(logits, subsets):
    """For one row: the averaged probabilities, and whether the members agreed."""
    shares = torch.zeros_like(logits)
    for member, subset in enumerate(subsets):
        shares[member, subset] = logits[member, subset].softmax(0)
    for k in range(logits.shape[1]):
        knowing = [member for member, subset in enumerate(subsets) if k in subset]
        if (shares[knowing].argmax(1) == k).all():
            return shares[knowing].mean(0), True
    return shares.mean(0), False


def blobs(classes, rows=240):
    generator, y = torch.Generator().manual_seed(0), torch.arange(rows) % classes
    centres = 0.2 + 0.6 * torch.rand(classes, 8, generator=generator)
    return (centres[y] + 0.03 * torch.randn(rows, 8, generator=generator)).clamp(0, 1), y


def test_subsets_cover_the_likeliest_confusions_once():
    fooling = torch.tensor([[0, 5, 3, 2], [1, 0, 9, 0], [0, 0, 0, 0], [0, 4, 6, 0]])

    assert class_subsets(fooling) == [[1, 2], [0, 3], [2], [0, 1, 3], [0, 1, 2, 3]]


@given(SEEDS, CLASSES)
def test_disagreement_is_never_confident(seed, classes):
    model, logits = random_ensemble(seed, classes)
    members = len(model.subsets)

    expected, agreed = zip(*(paper_vote(row, model.subsets) for row in logits), strict=True)

    shares = model.probabilities(logits)
    assert torch.allclose(shares, torch.stack(expected))
    assert (model.knows.sum(0) == (members + 1) // 2).all()
    assert (shares[~torch.tensor(agreed)] <= 0.5 + 1 / (2 * members)).all()


def test_one_dissenter_leaves_a_confidence_of_one_half():
    model = Specialists(nn.Identity(), [[0, 1], [2], [0, 1, 2]])
    logits = torch.tensor([[[0, 1e-3, 0], [0, 0, 0], [99, 0, 0]]])

    assert 0.499 < model.probabilities(logits).max() < 0.5
    assert model(logits).argmax(1) == 3


@given(SEEDS, CLASSES, st.floats(0.5, 0.99))
def test_the_scores_give_the_votes_verdict(seed, classes, threshold):
    model, logits = random_ensemble(seed, classes, threshold)

    for row, verdict in zip(logits, model(logits).argmax(1), strict=True):
        shares, agreed = paper_vote(row, model.subsets)
        assert verdict == (shares.argmax() if agreed and shares.max() >= threshold else classes)


@pytest.mark.parametrize("subsets", [[], [[0]], [[0], [0, 1]], [[0], [1]], [[0], [1], [1, 2]]])
def test_subsets_that_void_the_bound_are_refused(subsets):
    with pytest.raises(bl.InputError, match="complement"):
        Specialists(nn.Identity(), subsets)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "batch norm"])
def test_the_wide_net_computes_every_member(name):
    x = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    build = ARCHITECTURES.get(name, lambda *_: small_cnn(int(torch.randint(999, ()))).train())
    with torch.random.fork_rng([]):
        in_turn = InTurn([build(x, 4) for _ in range(3)])
        in_turn(x)  # gives each batch norm statistics of its own

    wide = widened(in_turn, x[:2])

    assert wide is not in_turn
    assert torch.allclose(wide(x), in_turn(x), atol=1e-5)


def test_members_that_have_no_wide_form_run_in_turn():
    hooked = [linear_model(seed=seed) for seed in range(2)]
    hooked[1].register_forward_hook(lambda module, inputs, output: -output)

    for members in (hooked, [Wrapped(linear_model())] * 2):
        in_turn = InTurn(members)
        assert widened(in_turn, torch.ones(2, 24)) is in_turn


def test_evaluate_finds_the_exact_robustness_of_saturated_linear_members():
    subsets = class_subsets(torch.rand(5, 5, generator=torch.Generator().manual_seed(0)))
    members = [linear_model(seed=seed + 1) for seed in range(len(subsets))]
    for member in members:
        for own, shared in zip(member.parameters(), linear_model().parameters(), strict=True):
            own.data = 100 * (shared.data + 0.5 * own.data)
    x = torch.rand(40, 24, generator=torch.Generator().manual_seed(1))
    model = Specialists(widened(InTurn(members), x), subsets)
    x = x[model(x).argmax(1) < 5]
    y = model(x).argmax(1)

    def unanimous(row, t):
        layers = [(m[1], s) for m, s in zip(members, subsets, strict=True) if t in s]
        lead = torch.cat([layer.weight[s] - layer.weight[t] for layer, s in layers]).detach()
        room = torch.cat([layer.bias[t] - layer.bias[s] for layer, s in layers]).detach()
        box = np.stack([(row - 0.06).clamp_min(0), (row + 0.06).clamp_max(1)], 1)
        return linprog(np.zeros(24), lead.numpy(), room.numpy(), bounds=box).success

    truth = [any(unanimous(x[n], t) for t in range(5) if t != y[n]) for n in range(len(x))]
    assert 0 < sum(truth) < len(x)
    assert (
        bl.evaluate(model, (x, y), eps=0.06, effort="quick", prove=False).broken.tolist() == truth
    )


def test_the_fooling_matrix_names_each_classes_neighbours():
    y = torch.arange(400) % 4
    x = torch.tensor([0.1, 0.25, 0.75, 0.9])[y, None].expand(-1, 2)

    model = bl.train("specialists", (x, y), eps=0.12, epochs=8)

    assert model.fooling.argmax(1).tolist() == [1, 0, 3, 2]
    assert model.subsets[:2] == [[1], [0, 2, 3]]


class Probabilities(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, x):
        return self.layer(20 * x - 10).softmax(1)


@pytest.mark.filterwarnings("ignore:The architecture cannot be stored")
def test_a_users_architecture_is_trained_stored_and_read_back(tmp_path):
    x, y = blobs(4)

    model = bl.train(
        "specialists", (x, y), architecture=Probabilities, epochs=15, rate=0.1, out=tmp_path
    )

    assert (model(x).argmax(1) == y).float().mean() > 0.95
    assert torch.allclose(model.members(x)[:, -1].exp(), model.members.members[-1](x), atol=1e-6)
    assert torch.allclose(bl.load_model(tmp_path, Probabilities)(x), model(x))


def test_two_classes_leave_nothing_to_disagree_about():
    with pytest.warns(UserWarning, match="only two classes"):
        model = bl.train("specialists", blobs(2), epochs=3)

    assert model.subsets == [[1], [0], [0, 1]]


@pytest.mark.parametrize("option", [{"threshold": 0.4}, {"coverage": 0}, {"norm": "l1", "eps": 1}])
def test_bad_options_are_refused_before_anything_is_written(option, tmp_path):
    with pytest.raises(bl.InputError):
        bl.train("specialists", blobs(3), out=tmp_path / "net", **option)
    assert not (tmp_path / "net").exists()


def test_the_commands_need_no_word_about_rejection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(4)
    np.savez("data.npz", x=x, y=y)

    for line in (
        "train specialists data.npz --epochs 6 --threshold 0.7 --out net",
        "attack net data.npz --eps 0.1 --limit 12 --method accepted --steps 10 --out result",
    ):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())

    model, result = bl.load_model("net"), bl.load("result")
    assert model.threshold == 0.7
    assert 0 < result.success_rate < 1
    confidence, answers = model.probabilities(result.adversarial).max(1)
    assert ((confidence >= 0.7) & (answers != y[:12]))[result.success].all()
    rejected = bl.attack(model, (x[:12], y[:12]), "pgd", eps=0.1, targets=4).success
    assert (rejected & ~result.success).any()
