"""Models that can reject: the threshold, the risk rates, the protocols and the attack."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear_model, rows_for, truly_broken
from scipy.optimize import linprog
from torch import nn

import brinkline as bl
from brinkline.attacks.accepted import Orthogonal
from brinkline.cli.main import main
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.running.solving import solve
from brinkline.search.loop import run
from brinkline.search.rule import Jobs

MODEL, SOURCE = linear_model(), linear_model()
SOURCE[1].weight.data += 0.3 * linear_model(seed=1)[1].weight.data
SOURCE[1].bias.data += 0.3 * linear_model(seed=1)[1].bias.data
X, Y = rows_for(MODEL, 40)
Y[:4] = (Y[:4] + 1) % 5


class Detected(nn.Module):
    """Rejects where a linear detector is positive."""

    reject_class = 5

    def __init__(self, scale=1.0):
        super().__init__()
        self.model, self.detector, self.scale = MODEL, linear_model(classes=1, seed=2), scale

    def forward(self, x):
        logits = self.model(x)
        return torch.cat([logits, logits.amax(1, True) + self.scale * self.detector(x)], 1)


def accepts_an_error(x, y, eps):
    """Exactly, by one linear program for each class."""
    layers = MODEL[1], Detected().detector[1]
    (weight, bias), (normal, offset) = (
        [p.detach().numpy() for p in one.parameters()] for one in layers
    )
    box = np.stack([(x - eps).clamp_min(0), (x + eps).clamp_max(1)], 1)
    return any(
        linprog(
            np.zeros(len(x)),
            np.vstack([weight - weight[t], normal]),
            np.hstack([bias[t] - bias, -offset]),
            bounds=box,
        ).success
        for t in range(5)
        if t != y
    )


TRUTH = torch.tensor([accepts_an_error(x, y, 0.06) for x, y in zip(X, Y, strict=True)])


@given(st.integers(0, 99), st.integers(2, 6), st.floats(0, 0.999), st.booleans())
def test_reject_below_answers_as_its_definition(seed, classes, threshold, probabilities):
    logits = 4 * torch.randn(50, classes, generator=torch.Generator().manual_seed(seed)).double()
    confidence, answer = logits.softmax(1).max(1)
    model = bl.RejectBelow(nn.Identity(), threshold, probabilities=probabilities)

    found = model(logits.softmax(1) if probabilities else logits).argmax(1)

    assert torch.equal(found, answer.masked_fill(confidence < threshold, classes))


def test_a_declared_reject_output_is_neither_a_break_nor_a_right_answer():
    result = bl.evaluate(Detected(), (X, Y), eps=0.06, effort="quick", prove=False)

    answers = Detected()(X).argmax(1)
    assert (answers == 5).any()
    assert torch.equal(result.correct, answers == Y)
    assert torch.equal(result.broken, TRUTH | (answers != Y))
    undeclared = bl.attack(Wrapped(Detected()), (X, Y), "bim", eps=0.06)
    assert (undeclared.success & ~result.broken).any()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_attack_finds_every_accepted_error(scale):
    found = bl.attack(Detected(scale), (X, Y), "accepted", eps=0.06)

    assert 0 < TRUTH.sum() < len(X)
    assert torch.equal(found.success, TRUTH)


def test_orthogonal_pgd_alone_finds_them_too():
    def work(judge):
        rows, aims = judge.problem.goal.wanted.nonzero().unbind(1)
        run(
            Orthogonal(50, model=judge.problem.surrogate), judge, Jobs.on(judge.problem, rows, aims)
        )

    with open_setting(Detected(100), (X, Y), "linf", 0.06) as setting:
        assert torch.equal(solve(setting, work).fields()["distance"].isfinite(), TRUTH)


def test_the_attack_suits_targets_and_models_that_never_reject():
    found = bl.attack(MODEL, (X, Y), "accepted", norm="l2", eps=0.2)
    aimed = bl.attack(Detected(), (X, Y), "accepted", eps=0.3, targets=2)

    assert torch.equal(found.success, truly_broken(MODEL, X, Y, "l2", 0.2))
    assert aimed.success_rate > 0.9
    assert (Detected()(aimed.adversarial[aimed.success]).argmax(1) == 2).all()


def test_white_box_rates_of_a_detector(tmp_path):
    result = bl.risk(Detected(), (X, Y), eps=0.06, effort="quick", out=tmp_path)

    right, accepted = MODEL(X).argmax(1) == Y, Detected().detector(X)[:, 0] <= 0
    expected = ((right & ~accepted) | (~right & accepted)).double().mean()
    assert result.clean_risk == pytest.approx(float(expected))
    assert torch.equal(result.distance.isfinite(), TRUTH)
    assert result.at(0.5).figures() == result.figures() == bl.load(tmp_path).figures()
    assert torch.equal(result.answer, Detected()(result.adversarial).argmax(1))
    with pytest.raises(bl.InputError, match="differs in the radius"):
        bl.risk(Detected(), (X, Y), eps=0.07, out=tmp_path, progress=pytest.fail)


@pytest.mark.parametrize("form", [torch.sigmoid, lambda z: torch.cat([0 * z, z], 1)])
def test_the_white_box_curve_holds_at_every_threshold(form):
    logit = linear_model(classes=1)
    y = (logit(X)[:, 0] > 0).long()
    model = Wrapped(logit, after=form)

    thresholds, clean, attacked = bl.risk(
        model, (X, y), eps=0.15, threshold=0.7, effort="quick"
    ).curve()

    pull = logit[1].weight.detach() * (1 - 2 * y[:, None])
    worst = logit((X + 0.15 * pull.sign()).clamp(0, 1))[:, 0] * (1 - 2 * y)
    for threshold, e_d, e_a in zip(thresholds, clean, attacked, strict=True):
        assert e_d == (logit(X).abs().sigmoid() < threshold).sum().item() / 40
        assert e_a == (worst.sigmoid() >= max(threshold, 0.5)).sum().item() / 40
    assert len(set(attacked)) > 4


def test_the_curve_starts_at_the_share_of_rows_that_can_be_fooled_at_all():
    model = linear_model(classes=10)
    x, y = rows_for(model, 60)
    timid = Wrapped(model, after=lambda z: z / 4)

    result = bl.risk(timid, (x, y), eps=0.04, threshold=0.9, effort="quick")

    assert result.adversarial_risk == 0
    assert torch.equal(~result.right, truly_broken(model, x, y, "linf", 0.04))


def test_the_race_finds_errors_as_confident_as_a_descent_for_every_class_does():
    model = linear_model(classes=10)
    x, y = (values[28:] for values in rows_for(model, 40))
    aims = (y[:, None] + torch.arange(1, 10)).flatten() % 10
    origin = point = x.repeat_interleave(9, 0)
    for step in range(200):
        loss = nn.functional.cross_entropy(model(point.requires_grad_()), aims)
        point = point.detach() - 0.02 * 0.97**step * torch.autograd.grad(loss, point)[0].sign()
        point = point.clamp(origin - 0.08, origin + 0.08).clamp(0, 1)
    best = model(point).softmax(1).gather(1, aims[:, None]).view(12, 9).amax(1)

    result = bl.risk(model, (x, y), eps=0.08, effort="quick")

    assert 4 < (best > 0.5).sum() < 12
    assert (result.confidence > best - 0.005)[best > 0.5].all()


def test_rows_that_cannot_be_fooled_at_all_get_no_descents():
    result = bl.risk(MODEL, (X[4:], Y[4:]), eps=1e-4, effort="quick")

    spent = {stage["name"]: stage["passes"] for stage in result.details["stages"]}
    assert spent["accepted errors"] == 0
    assert spent["confident errors"] <= 4 * 36


@pytest.mark.parametrize("options", [{"effort": "quick"}, {"method": "pgd"}])
def test_a_time_limit_gives_an_unfinished_result_that_the_same_call_finishes(tmp_path, options):
    def call(**limit):
        return bl.risk(Detected(), (X, Y), eps=0.06, out=tmp_path, **options, **limit)

    cut = call(time_limit=1e-9)

    answers = Detected()(X).argmax(1)
    assert (cut.finished, cut.trustworthy) == (False, False)
    assert torch.equal(cut.accepted & ~cut.right, (answers != Y) & (answers != 5))
    assert call().adversarial_risk > cut.adversarial_risk
    assert bl.load(tmp_path).finished


def test_black_box_counts_only_changes_that_fooled_the_source(tmp_path):
    found = bl.attack(SOURCE, (X, Y), "fgsm", eps=0.1)
    found.save(tmp_path)

    live = bl.risk(MODEL, (X, Y), source=SOURCE, method="fgsm", eps=0.1, threshold=0.6)
    stored = bl.risk(MODEL, (X, Y), source=tmp_path, threshold=0.6)

    tried = found.success & (SOURCE(X).argmax(1) == Y)
    confidence, answer = MODEL(found.adversarial[tried]).softmax(1).max(1)
    errors = (answer != Y[tried]) & (confidence >= 0.6)
    assert 0 < errors.sum() < tried.sum() < found.success.sum()
    assert live.figures() == stored.figures()
    assert live.adversarial_risk == errors.sum().item() / len(errors)
    assert live.rejection_rate == (confidence < 0.6).sum().item() / len(errors)
    assert stored.details["threat"]["eps"] == 0.1
    assert stored.details["settings"]["protocol"] == "black"


def test_the_gray_box_attacker_knows_the_threshold():
    options = {"source": SOURCE, "eps": 0.1, "threshold": 0.9, "effort": "quick"}
    black = bl.risk(MODEL, (X, Y), **options)
    gray = bl.risk(MODEL, (X, Y), protocol="gray", method="bim", **options)

    def least_confidence(result):
        return SOURCE(result.adversarial[result.tried]).softmax(1).amax(1).min()

    assert least_confidence(black) < 0.9 <= least_confidence(gray)
    assert [r.details["settings"]["protocol"] for r in (black, gray)] == ["black", "gray"]


def test_a_rejection_that_hides_the_class_counts_against_the_model():
    y = Y + 1

    def labels(x):
        return (Detected()(x).argmax(1) + 1) % 6

    shifted = Wrapped(SOURCE, after=lambda z: nn.functional.pad(z, (1, 0), value=-99))
    result = bl.risk(labels, (X, y), reject=0, source=shifted, method="fgsm", eps=0.1)

    assert result.clean_risk == (labels(X) != y).sum().item() / 40
    rejected = labels(result.adversarial[result.tried]) == 0
    assert 0 < result.rejection_rate == rejected.sum().item() / len(rejected)


def test_bad_requests_name_their_cause():
    found, too_wide = bl.attack(SOURCE, (X, Y), "fgsm", eps=0.1), Detected()
    too_wide.probabilities = lambda x: too_wide(x).softmax(1)
    for model, options, cause in [
        (MODEL, {}, "needs a radius"),
        (MODEL, {"eps": 0.1, "threshold": 50}, "a probability"),
        (MODEL, {"eps": 0.1, "steps": 5}, "unknown option 'steps'"),
        (MODEL, {"eps": 0.1, "protocol": "gray"}, "needs a source"),
        (MODEL, {"eps": 0.1, "protocol": "white", "source": SOURCE}, "no source"),
        (MODEL, {"eps": 0.1, "source": found}, "eps has no effect"),
        (MODEL, {"source": found, "limit": 9}, "other rows"),
        (MODEL, {"eps": 0, "source": SOURCE, "method": "fgsm"}, "no example fooled"),
        (too_wide, {"source": found}, "returns 6 columns"),
        (Detected(), {"eps": 0.1, "threshold": 0.5}, "a rule of its own"),
        (lambda x: MODEL(x).argmax(1), {"eps": 0.1}, "returns labels"),
    ]:
        with pytest.raises(bl.InputError, match=cause):
            bl.risk(model, (X, Y), **options)


def test_the_command_prints_and_stores_the_rates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("from models import linear_model\n")
    np.savez("data.npz", x=X, y=Y)
    line = "risk net.py:linear_model data.npz --eps 0.1 --threshold 0.8 --out out"

    with pytest.raises(SystemExit, match="0"):
        main([*line.split(), "--method", "accepted", "--steps", "5"])

    direct = bl.risk(MODEL, (X, Y), eps=0.1, threshold=0.8, method="accepted", steps=5)
    assert f"E_A             {direct.adversarial_risk:.2%} of 40" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/result.json").read_text())["clean_risk"] == direct.clean_risk
    assert bl.load("out").curve() == direct.curve()


def test_rejecting_every_row_is_not_taken_for_wrong_labels():
    model = linear_model()
    timid = bl.RejectBelow(lambda x: 1e-3 * model(x), 0.9)

    found = bl.attack(timid, rows_for(model), "fgsm", eps=0.01)

    assert "near-chance" not in [finding.kind for finding in found.findings]
