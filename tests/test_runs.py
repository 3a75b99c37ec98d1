"""Resuming, time limits, overwriting and streaming."""

import errno
import json
import os
import tempfile
import time
from functools import partial

import numpy as np
import pytest
import torch
from models import Wrapped, linear_model, rows_for, truly_broken

import brinkline as bl
from brinkline.evaluation.masking.adaptive import Adaptive
from brinkline.evaluation.preparing import reading, setting
from brinkline.evaluation.running import solving
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.row_file import file_behind
from brinkline.inputs.tensors import Data

MODEL = linear_model()
X, Y = DATA = rows_for(MODEL, rows=40)
EPS = 0.04
TRUTH = truly_broken(MODEL, X, Y, "linf", EPS)


@pytest.fixture(autouse=True)
def _parts_of_ten_rows(monkeypatch):
    monkeypatch.setattr(setting, "_PART_ROWS", (10, 10))


def evaluate(model=MODEL, data=DATA, **options):
    return bl.evaluate(model, data, **{"eps": EPS, "prove": False} | options)


def interrupt_at(rows):
    def progress(done, total):
        if done >= rows:
            raise KeyboardInterrupt

    return progress


def interrupted(call, folder, rows=20):
    with pytest.raises(KeyboardInterrupt):
        call(out=folder, progress=interrupt_at(rows))


CALLS = {
    "evaluate": evaluate,
    "with proofs": lambda **options: evaluate(prove=True, **options),
    "random model": lambda **options: evaluate(
        Wrapped(MODEL, lambda x: x + 0.02 * torch.randn_like(x)), effort="quick", **options
    ),
    "attack": lambda **options: bl.attack(MODEL, DATA, "pgd", eps=0.1, targets="worst", **options),
    "distance": lambda **options: bl.distance(MODEL, DATA, effort="quick", **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_resumed_run_equals_an_unbroken_one(call, tmp_path):
    interrupted(call, tmp_path)
    seen = []

    resumed = call(out=tmp_path, progress=lambda done, total: seen.append(done))

    assert seen == [20, 30, 40]
    for name, value in vars(call()).items():
        if isinstance(value, torch.Tensor):
            for result in (resumed, bl.load(tmp_path)):
                torch.testing.assert_close(
                    getattr(result, name), value, atol=0, rtol=0, equal_nan=True
                )
    assert sorted(os.listdir(tmp_path)) == ["examples.npz", "report.html", "result.json"]


OTHER_RUNS = {
    "the radius eps": {"eps": 0.05},
    "norm": {"norm": "l2"},
    "effort": {"effort": "quick"},
    "the data": {"data": (X.flip(0), Y.flip(0))},
    "the model's weights": {"model": Wrapped(linear_model(seed=1))},
    "the model's outputs": {"model": Wrapped(MODEL, lambda x: (x * 4).round() / 4)},
}


@pytest.mark.parametrize("cause", OTHER_RUNS)
@pytest.mark.parametrize("finished", [False, True])
def test_another_run_is_refused_by_name(cause, finished, tmp_path):
    first = {"model": Wrapped(MODEL), "out": tmp_path}
    if finished:
        evaluate(**first)
    else:
        with pytest.raises(KeyboardInterrupt):
            evaluate(**first, progress=interrupt_at(10))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    with pytest.raises(bl.InputError, match=f"differs in {cause}"):
        evaluate(**first | OTHER_RUNS[cause])

    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_overwriting_starts_afresh(tmp_path):
    interrupted(evaluate, tmp_path)

    result = evaluate(eps=0.02, out=tmp_path, overwrite=True)

    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, "linf", 0.02))
    with pytest.raises(bl.InputError, match="overwrite"):
        evaluate().save(tmp_path)
    result.save(tmp_path)


def test_a_folder_of_the_users_is_never_taken_for_a_journal(tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished/thesis.tex").write_text("mine")

    with pytest.raises(bl.InputError, match="not from brinkline"):
        evaluate(out=tmp_path, overwrite=True)

    assert (tmp_path / "unfinished/thesis.tex").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(bl.InputError, match="another run is writing"):
        evaluate(out=tmp_path, progress=lambda done, total: evaluate(out=tmp_path))


@pytest.mark.parametrize("writes", range(1, 9, 2))
def test_a_full_disk_loses_no_finished_part(writes, tmp_path, monkeypatch):
    left, sync = iter(range(writes)), os.fsync

    def filling(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        with pytest.raises(bl.InputError, match="No space left"):
            evaluate(out=tmp_path)
    seen = []

    result = evaluate(out=tmp_path, progress=lambda done, total: seen.append(done))

    assert seen[0] == 10 * (writes // 2)
    assert torch.equal(result.broken, TRUTH)


def test_a_damaged_part_is_worked_out_again(tmp_path):
    interrupted(evaluate, tmp_path)
    (tmp_path / "unfinished/part-0.safetensors").write_bytes(b"torn")

    assert torch.equal(evaluate(out=tmp_path).broken, TRUTH)


def test_a_part_whose_examples_are_missing_is_worked_out_again(tmp_path):
    interrupted(evaluate, tmp_path)
    os.truncate(tmp_path / "unfinished/examples.bin", X[:15].nbytes)

    assert torch.equal(evaluate(out=tmp_path).adversarial, evaluate().adversarial)


@pytest.fixture
def clock(monkeypatch):
    """Stands still until a test moves it."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_time_limit_gives_an_unfinished_upper_bound(clock, tmp_path):
    def progress(done, total):
        clock[0] = 11.0 if done >= 20 else 0.0

    y = Y.clone()
    y[-1] = (y[-1] + 1) % 5

    result = evaluate(data=(X, y), out=tmp_path, time_limit=10, progress=progress)

    assert result.attacked.tolist() == [True] * 20 + [False] * 20
    assert result.broken.tolist() == [*TRUTH[:20].tolist(), *[False] * 19, True]
    assert torch.equal(result.adversarial[20:], X[20:])
    assert (result.finished, result.trustworthy) == (False, False)
    assert json.loads((tmp_path / "result.json").read_text())["finished"] is False
    resumed = evaluate(data=(X, y), out=tmp_path)
    assert torch.equal(resumed.broken[:-1], TRUTH[:-1])
    assert (resumed.finished, resumed.trustworthy) == (True, True)


def test_a_time_limit_ends_a_search_midway_and_keeps_its_breaks(clock, monkeypatch):
    submit = solving.Judge.submit

    def then_time_is_up(judge, rows, points):
        fools = submit(judge, rows, points)
        if fools.any():
            clock[0] = 11.0
        return fools

    monkeypatch.setattr(solving.Judge, "submit", then_time_is_up)

    result = evaluate(time_limit=10)

    assert not result.attacked.any()
    assert result.broken.any()
    assert not (result.broken & ~TRUTH).any()


@pytest.mark.parametrize("limit", [0, -1, "soon", float("nan")])
def test_a_bad_time_limit_is_refused(limit):
    with pytest.raises(bl.InputError, match="time_limit"):
        evaluate(time_limit=limit)


class Counted:
    """Rows that are read when asked for."""

    shape, dtype, fingerprint, most = X.shape, X.dtype, "rows", 0

    def __len__(self):
        return len(X)

    def __getitem__(self, rows):
        self.most = max(self.most, len(X[rows]))
        return X[rows]


@pytest.mark.parametrize("saved", [False, True])
def test_large_data_is_streamed_to_the_same_result(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_HELD_VALUES", 100)
    monkeypatch.setattr(storage, "_MAPPED_BYTES", 1000)
    rows = Counted()
    monkeypatch.setattr(reading, "open_data", lambda *_: Data(rows, Y))

    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    result = evaluate(out=tmp_path / "run" if saved else None)

    assert not os.listdir(temporary)  # so a kill leaves nothing there
    assert (file_behind(result.adversarial) is None) == saved
    assert file_behind(result.adversarial[:5]) is None
    assert rows.most < len(X)
    assert torch.equal(result.broken, TRUTH)
    result.save(tmp_path / "copy")
    monkeypatch.setattr(reading, "_HELD_VALUES", 10_000)
    held = evaluate().adversarial
    assert torch.equal(result.adversarial, held)
    assert torch.equal(bl.load(tmp_path / "copy").adversarial, held)
    assert np.array_equal(np.load(tmp_path / "copy/examples.npz")["adversarial"], held)


def test_the_stages_account_for_every_break():
    result = evaluate()

    stages = result.details["stages"]
    assert sum(stage["broken"] for stage in stages) == int(TRUTH.sum())
    assert 0.9 * result.cost.passes < sum(stage["passes"] for stage in stages) <= result.cost.passes
    assert torch.equal(result.answer, MODEL(result.adversarial).argmax(1))
    assert torch.equal(result.shown_clean, X[result.shown_rows])


def test_the_curve_is_the_true_one_on_a_linear_model():
    radii, accuracy = evaluate(eps=0.08, prove=True).curve

    assert radii.tolist() == pytest.approx([0, 0.01, 0.02, 0.04, 0.06, 0.08])
    true = [1 - truly_broken(MODEL, X, Y, "linf", radius).sum().item() / 40 for radius in radii]
    assert accuracy.tolist() == pytest.approx(true, abs=0.03)


def test_an_unfinished_result_never_replaces_the_finished_one(clock, tmp_path):
    def progress(done, total):
        clock[0] = 11.0

    evaluate(out=tmp_path)

    cut_short = evaluate(out=tmp_path, time_limit=10, progress=progress)

    assert not cut_short.finished
    assert "longer limit" in str(cut_short.findings)
    assert "not saved" in str(cut_short.findings)
    assert torch.equal(bl.load(tmp_path).broken, TRUTH)


def test_a_part_that_was_cut_short_at_its_start_is_still_classified(clock, monkeypatch):
    attack = Adaptive.attack

    def slow_to_start(adaptive, judge):
        clock[0] = 11.0
        return attack(adaptive, judge)

    monkeypatch.setattr(Adaptive, "attack", slow_to_start)
    y = torch.cat([(Y[:10] + 1) % 5, Y[10:]])

    assert evaluate(data=(X, y), time_limit=10).clean_accuracy == 0.75


@pytest.mark.parametrize("removed", [2, 5])
def test_a_run_that_is_killed_while_it_tidies_up_can_be_repeated(removed, tmp_path, monkeypatch):
    left, unlink = iter(range(removed)), os.unlink

    def until_killed(path, **where):
        if (tmp_path / "result.json").exists() and next(left, None) is None:
            raise KeyboardInterrupt
        unlink(path, **where)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", until_killed)
        with pytest.raises(KeyboardInterrupt):
            bl.attack(MODEL, DATA, "fgsm", eps=EPS, out=tmp_path)
    journal = {path.name for path in tmp_path.glob("unfinished/*")}

    assert "run.json" in journal or not journal
    assert bl.attack(MODEL, DATA, "fgsm", eps=EPS, out=tmp_path).finished


def labels_of(blend):
    def labels(x):
        return (MODEL(x) + blend * linear_model(seed=1)(x)).argmax(1).numpy()

    return labels


def with_noise(size):
    return Wrapped(MODEL, lambda x: x + size * torch.randn_like(x))


@pytest.mark.parametrize(("build", "one", "other"), [(labels_of, 0, 0.3), (with_noise, 0.1, 0.02)])
def test_labels_and_noise_do_not_hide_another_model(build, one, other, tmp_path):
    def attack(size, **options):
        return bl.attack(build(size), DATA, "rays", eps=EPS, queries=100, **options)

    interrupted(partial(attack, one), tmp_path, rows=10)

    with pytest.raises(bl.InputError, match="differs in the model's outputs"):
        attack(other, out=tmp_path)
    assert "resumed" in [finding.kind for finding in attack(one, out=tmp_path).findings]


def test_what_a_kill_leaves_of_a_result_being_saved_is_removed(tmp_path):
    (tmp_path / f"{storage.STAGING}x1").mkdir()

    evaluate(out=tmp_path)

    assert sorted(os.listdir(tmp_path)) == ["examples.npz", "report.html", "result.json"]
