"""Verdicts against closed forms and an exact solver, through the public calls."""

import json

import numpy as np
import pytest
import torch
from models import Wrapped, linear_model, lowest_margins, rows_for, truly_broken
from provable import SHAPE, dense_net, exact_margin, net_with
from torch import nn

import brinkline as bl
from brinkline.cli.main import main
from brinkline.core.judge import Judge
from brinkline.evaluation.effort import EFFORTS
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.proving import PLANS, Prover
from brinkline.proofs.bounding.precision import coarse_products
from brinkline.proofs.budget import Budget
from brinkline.proofs.graphs.convolution import Conv
from brinkline.proofs.graphs.maps import Dense
from brinkline.proofs.plan import Method, Plan
from brinkline.proofs.refining.refiner import Refiner


def proofs_alone(model, x, y, eps, norm="linf", strongest=Method.BRANCHING, work=1e11):
    """With no attack before them, which would hide a false proof. Each row's method, and breaks."""
    with open_setting(model, (x, y), norm, eps) as setting:
        judge = Judge(setting.part(setting.whole.all_rows()))
        return Prover(setting, Plan(strongest, work=work)).prove(judge), judge.success


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.04), ("l2", 0.2), ("linf", 0)])
def test_a_linear_model_gets_its_closed_form(norm, eps):
    model = linear_model()
    x, y = rows_for(model, 200)
    x = (1.4 * x - 0.2).clamp(0, 1)  # many values on the box
    methods, _ = proofs_alone(model, x, y, eps, norm)
    assert torch.equal(methods > 0, ~truly_broken(model, x, y, norm, eps))


def test_bounds_and_radii_for_each_feature_hold():
    model, eps = linear_model(), torch.linspace(0, 0.1, 24)
    x, y = rows_for(model, 100, low=0.3, high=0.7)
    bounds = x.amin(0), x.amax(0)
    proof = bl.certify(model, (x, y), eps=eps, bounds=bounds)
    assert torch.equal(proof.certified, ~truly_broken(model, x, y, "linf", eps, bounds))
    assert 0 < proof.certified_accuracy == proof.robust_accuracy < 1


def test_a_target_or_a_reject_class_narrows_what_must_be_proved():
    model = linear_model()
    x, y = rows_for(model, 100)
    x, y = x[y < 4], y[y < 4]
    margins = lowest_margins(model, x, y, "linf", 0.05)
    to_four = torch.stack(
        [lowest_margins(model, x, y * 0 + c, "linf", 0.05)[:, 4] for c in range(4)]
    )
    assert torch.equal(
        bl.certify(model, (x, y), eps=0.05, targets=4).certified, to_four.amax(0) > 0
    )
    rejecting = bl.certify(model, (x, y), eps=0.05, reject=4).certified
    by_reject = lowest_margins(model, x, y * 0 + 4, "linf", 0.05)
    assert torch.equal(rejecting, (margins.maximum(by_reject)[:, :4] > 0).all(1))
    assert rejecting.sum() > (margins > 0).all(1).sum()


@pytest.mark.parametrize("seed", range(2))
def test_branching_agrees_with_an_exact_solver(seed):
    """The true margin is moved to just above zero, and to just below."""
    net = dense_net(4, 8, 7, 2, seed=seed)
    x, y = rows_for(net, 3, seed, shape=[4])
    for row, label in zip(x[:, None], y[:, None], strict=True):
        lowest = exact_margin(net, row[0], int(label), 1 - int(label), 0.3)
        for margin in (2e-3, -2e-3):
            shift = (margin - lowest) * (torch.arange(2) == label).float()
            moved = Wrapped(net, after=lambda z, shift=shift: z + shift)
            method, broken = proofs_alone(moved, row, label, 0.3)
            assert (bool(method > 0), bool(broken)) == (margin > 0, margin < 0)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.07), ("l2", 0.17)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_stronger_methods_prove_more_and_nothing_that_breaks(norm, eps, activation):
    net = dense_net(12, 20, 20, 3, activation=activation)
    net[1] = nn.ReLU()
    x, y = rows_for(net, 12, shape=[12])
    methods, _ = proofs_alone(net, x, y, eps, norm, work=3e8)
    assert (methods > Method.CROWN).any()
    assert not (
        bl.evaluate(net, (x, y), norm=norm, eps=eps, prove=False).broken & (methods > 0)
    ).any()


def test_rounding_cannot_turn_a_tie_into_a_proof():
    x, y = torch.full((1, 1), 0.5), torch.tensor([1])

    def proved(edge, before=lambda x: x, after=lambda z: z):
        scores = Wrapped(lambda x: torch.cat([0 * x, x - edge], 1), before, after)
        return bool(proofs_alone(scores, x, y, 0.25)[0] > 0)

    assert proved(0.249)
    assert not proved(0.25)
    assert not proved(0.25 - 1e-8)
    # In exact arithmetic each of these changes nothing. In float32 it makes a tie or worse.
    assert not proved(0.249, after=lambda z: z + 1e5)
    assert not proved(0.2499, after=lambda z: (z * 1e-4).softmax(1))
    assert not proved(0.249, after=lambda z: (z + 12).sigmoid())
    assert not proved(0.2, before=lambda x: (x + 2.0**22) - 2.0**22)


@pytest.mark.parametrize("eps", [0.13, 0.17, 0.21])
def test_a_long_sum_of_equal_terms_cannot_round_its_way_past_a_proof(eps):
    """The threshold is just what the pool makes of the darkest corner, which is a tie."""
    x, y = torch.full((1, 1, 64, 64), 0.5), torch.tensor([1])
    pool = nn.Sequential(nn.AvgPool2d(64), nn.Flatten())
    tie = pool(x - eps + 1e-7)
    for edge, holds in ((tie, False), (tie - 1e-3, True)):
        model = Wrapped(pool, after=lambda z, edge=edge: torch.cat([0 * z, z - edge], 1))
        assert bool(proofs_alone(model, x, y, eps)[0] > 0) == holds


def test_each_further_softmax_hides_a_larger_lead():
    x, y, rest = torch.full((1, 1), 0.5), torch.tensor([1]), torch.zeros(1, 998)

    def proved(lead):
        def model(x):
            logits = torch.cat([0 * x, (x - 0.25) * 1e-2 + lead, rest.expand(len(x), -1) - 0.1], 1)
            return logits.softmax(1).softmax(1)

        return bool(proofs_alone(model, x, y, 0.25)[0] > 0), int(model(x - 0.25).argmax())

    assert (proved(1e-5), proved(1e-2)) == ((False, 0), (True, 1))


def test_products_in_fewer_bits_are_allowed_for(monkeypatch):
    """In bfloat16, 0.2505 is 0.25."""
    layer = nn.Linear(1, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0], [1]]), torch.tensor([0, -0.25])
    data = torch.full((2, 1), 0.5), torch.tensor([1, 1])
    assert bl.certify(layer, data, eps=0.2495).certified.all()
    for user in ("proofs.bounding.rounding", "evaluation.proving"):
        monkeypatch.setattr(f"brinkline.{user}.coarse_products", lambda _: {Dense: 2.0**-7})
    near, far = (bl.certify(layer, data, eps=eps) for eps in (0.2495, 0.1))
    assert (near.certified_accuracy, far.certified_accuracy) == (0, 1)
    assert any("TF32" in found.message for found in near.findings)


def test_coarse_products_are_noticed():
    gpu, cpu, fine = torch.device("cuda"), torch.device("cpu"), torch.full((99, 99), 1 + 2**-12)
    assert (list(coarse_products(gpu)), coarse_products(cpu)) == ([Conv], {})  # torch's defaults
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert list(coarse_products(gpu)) == [Dense]
        # Only some processors take up the offer.
        assert bool(coarse_products(cpu)) != torch.equal(fine @ torch.eye(99), fine)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_frozen_features_need_no_proof():
    model, frozen = linear_model(), list(range(12))
    x, y = rows_for(model, 100)
    proof = bl.certify(model, (x, y), eps=0.08, frozen=frozen, method="crown")
    eps = 0.08 * (torch.arange(24) >= 12)
    assert torch.equal(proof.certified, ~truly_broken(model, x, y, "linf", eps))


def test_evaluate_proves_by_default_and_branches_at_thorough_effort(monkeypatch):
    monkeypatch.setitem(EFFORTS, "thorough", EFFORTS["quick"])  # only the attack's budget
    net = dense_net(12, 20, 20, 3)
    data = [each[:3] for each in rows_for(net, 16, shape=[12])]
    usual, thorough = (bl.evaluate(net, data, eps=0.07, effort=e) for e in ("standard", "thorough"))
    assert 0 < usual.certified_accuracy < thorough.certified_accuracy == thorough.robust_accuracy
    assert sum(thorough.details["proofs"].values()) == thorough.certified.sum()
    assert bl.evaluate(net, data, eps=0.07, prove=False).certified_accuracy is None


def test_evaluate_stops_bounding_after_a_run_of_wide_misses_and_loses_no_row(monkeypatch):
    net = dense_net(12, 30, 30, 30, 3)
    x, y = rows_for(net, 200, shape=[12])
    monkeypatch.setattr("brinkline.proofs.verifier.CACHED_VALUES", 1 << 12)  # small batches
    with open_setting(net, (x, y), "linf", 0.04) as setting:
        found, whole = (
            Prover(setting, plan).verifier.bound(Judge(setting.whole))
            for plan in (PLANS["standard"], Plan(Method.CROWN))
        )
    assert whole.method.any()
    assert torch.equal(found.method, whole.method)
    assert found.needed.isfinite().sum() < 0.8 * whole.needed.isfinite().sum()


def test_a_model_without_a_proof_is_still_attacked(monkeypatch):
    def reason(net, **options):
        result = bl.evaluate(net, rows_for(net, 8, shape=[12]), effort="quick", **options)
        assert result.certified_accuracy is None
        assert result.robust_accuracy < 1
        return next(found.message for found in result.findings if found.kind == "no-proof")

    assert "layer 1 (GELU)" in reason(dense_net(12, 9, 3, activation=nn.GELU), eps=0.2)
    assert "not L1" in reason(dense_net(12, 9, 3), eps=2, norm="l1")
    monkeypatch.setitem(PLANS, "quick", Plan(Method.CROWN, room=100))
    assert "too large" in reason(dense_net(12, 9, 3), eps=0.2)
    monkeypatch.setitem(PLANS, "quick", Plan(Method.CROWN, crown_work=100))
    assert "too large" in reason(dense_net(12, 30, 30, 30, 30, 3), eps=0.2)


def test_certify_without_a_proof_says_why_and_passes_no_gate(tmp_path, capsys):
    net = dense_net(12, 9, 3, activation=nn.GELU)
    x, y = rows_for(net, 4, shape=[12])
    file, data, out = (str(tmp_path / name) for name in ("gelu_net.py", "rows.npz", "out"))
    (tmp_path / "gelu_net.py").write_text(
        "import provable, torch\n"
        "def build(): return provable.dense_net(12, 9, 3, activation=torch.nn.GELU)"
    )
    np.savez(data, x=x.numpy(), y=y.numpy())

    def status(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(arguments))
        return stopped.value.code

    assert status("certify", f"{file}:build", data, "--eps", "0.9", "--out", out) == 2
    assert "layer 1 (GELU)" in capsys.readouterr().err
    proof = bl.load(out)
    assert proof.certified_accuracy is None
    assert not proof.certified.any()
    assert proof.robust_accuracy < proof.clean_accuracy == 1
    assert [status("report", out, "--fail-under", bar) for bar in ("0.1", "0")] == [1, 3]


def test_a_bound_that_is_not_a_number_proves_nothing(monkeypatch):
    """Of two open margins, slopes prove one, and the other is NaN by every method."""
    net = dense_net(12, 20, 20, 3)
    x, y = (each[:1] for each in rows_for(net, 16, shape=[12]))
    with open_setting(net, (x, y), "linf", 0.2) as setting:
        judge = Judge(setting.whole)
        verifier = Prover(setting, Plan(Method.CUTS)).verifier
        margins, bounds = verifier.by_crown(judge.problem, net(x).detach(), Budget())
        assert margins.open_rivals.sum() == 2
        margins.allowance += torch.tensor([torch.nan, -1e3])
        monkeypatch.setattr(Refiner, "_refute", lambda *_: False)
        margins.lowest[:] = -torch.inf
        refiner = Refiner(judge, torch.tensor([0]), bounds, Method.CUTS)
        assert refiner.prove(margins) is Method.NONE


def test_a_row_that_runs_out_of_time_is_not_proved():
    net = dense_net(12, 20, 20, 3)
    proof = bl.certify(net, rows_for(net, 16, shape=[12]), eps=0.07, seconds=1e-9)
    assert proof.details["proofs"].keys() - {"intervals"} == {"out_of_budget"}


@pytest.mark.parametrize(
    "options", [{"seconds": 0}, {"seconds": "9"}, {"method": "magic"}, {"eps": None}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(bl.InputError, match=next(iter(options))):
        bl.certify(linear_model(), rows_for(linear_model()), **{"eps": 0.1, **options})


@pytest.mark.filterwarnings("ignore")
def test_the_command_proves_an_onnx_file_as_it_does_the_module(tmp_path, capsys):
    net = net_with("max")
    x, y = rows_for(net, 8, shape=SHAPE)
    file, data, out = (str(tmp_path / name) for name in ("net.onnx", "rows.npz", "out"))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(net, (x,), file, dynamo=False, **axes)
    np.savez(data, x=x.numpy(), y=y.numpy())
    with pytest.raises(SystemExit) as stopped:
        main(["certify", file, data, "--eps", "0.02", "--method", "crown", "--out", out])
    assert not stopped.value.code
    wanted = bl.certify(net, (x, y), eps=0.02, method="crown")
    assert wanted.certified.any()
    assert torch.equal(bl.load(out).certified, wanted.certified)
    stored = json.loads((tmp_path / "out" / "result.json").read_text())
    assert stored["certified_accuracy"] == wanted.certified_accuracy
    assert "roved" in capsys.readouterr().out
