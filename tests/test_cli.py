"""The command line, and the folders that it writes."""

import gc
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from models import linear_model, rows_for, truly_broken

import brinkline as bl
from brinkline.cli.gate import decide
from brinkline.cli.main import main
from brinkline.core.importing import collector_paused

MODEL = linear_model()
X, Y = rows_for(MODEL)
TRUTH = truly_broken(MODEL, X, Y, "linf", 8 / 255)
EVALUATE = "evaluate net.py:build data.npz --eps 8/255"
BRINKLINE = [sys.executable, "-m", "brinkline"]
NET = """
from neighbour import linear_model

def build():
    return linear_model()

def labels_only():
    weight, bias = (value.detach().numpy() for value in build().parameters())
    return lambda x: (x.numpy() @ weight.T + bias).argmax(1)

def noisy():
    import atexit, ctypes, os
    model = build()
    model.register_forward_pre_hook(lambda *_: print("print") or os.write(1, b"write") and None)
    ctypes.CDLL(None).puts(b"puts")
    atexit.register(print, "at exit")
    return model

def interrupted():
    def forward(x):
        raise KeyboardInterrupt
    return forward

def fails():
    raise KeyError("[bold]no weights")
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "neighbour.py").write_text("from models import linear_model\n")
    np.savez("data.npz", x=X, y=Y)

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code, "".join(capsys.readouterr())

    return run


def test_evaluate_prints_and_stores_the_truth(command, tmp_path):
    status, text = command(f"{EVALUATE} --norm Linf --no-prove --out out")

    standing = int((~TRUTH).sum())
    assert status == 0
    assert f"Under attack    {standing / 60:.2%} ({standing} of 60)" in text
    assert "radius 8/255" in text
    stored = json.loads((tmp_path / "out/result.json").read_text())
    assert (stored["format_version"], stored["robust_accuracy"]) == (2, standing / 60)
    assert (stored["clean_accuracy"], stored["certified_accuracy"]) == (1, None)
    assert stored["threat"]["eps"] == 8 / 255
    loaded, direct = bl.load("out"), bl.evaluate(MODEL, (X, Y), eps=8 / 255)
    assert torch.equal(loaded.adversarial, direct.adversarial)
    assert torch.equal(loaded.broken, TRUTH)
    assert loaded.details["fingerprints"] == direct.details["fingerprints"]


def test_fingerprints_tell_models_and_data_apart():
    first, other_model, other_data = (
        bl.evaluate(model, (X, Y), eps=0, limit=limit).details["fingerprints"]
        for model, limit in ((MODEL, 9), (linear_model(seed=1), 9), (MODEL, 8))
    )
    assert other_data["model"] == first["model"] != other_model["model"]
    assert other_model["data"] == first["data"] != other_data["data"]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"{EVALUATE} --fail-under 0.05", 0),
        (f"{EVALUATE} --fail-under 99%", 1),
        ("evaluate net.py:labels_only data.npz --eps 8/255 --effort quick --fail-under 0.05", 3),
        (f"{EVALUATE} --time-limit 1e-9 --fail-under 0", 3),
    ],
)
def test_the_gate(command, line, status):
    assert command(line)[0] == status


def test_the_gate_passes_at_the_figure_and_fails_just_above(command):
    command(f"{EVALUATE} --out out")
    standing = int((~TRUTH).sum()) / 60

    statuses = [command(f"report out --fail-under {bar}")[0] for bar in (standing, standing + 1e-9)]
    assert statuses == [0, 1]


def test_json_is_alone_on_standard_output_however_the_model_prints(command, tmp_path):
    line = "evaluate net.py:noisy data.npz --eps 8/255 --json --out out --fail-under 0.99"
    (tmp_path / "neighbour.py").write_text(Path(__file__).with_name("models.py").read_text())
    run = subprocess.run([*BRINKLINE, *line.split()], capture_output=True, text=True, check=False)

    printed = json.loads(run.stdout)
    assert run.returncode == printed.pop("gate")["status"] == 1
    assert printed == json.loads((tmp_path / "out/result.json").read_text())
    assert printed["command"] == f"brinkline {line}"
    assert all(word in run.stderr for word in ("print", "write", "puts", "at exit"))


def test_report_rebuilds_the_same_page_and_exports(command, tmp_path):
    command(f"{EVALUATE} --out out")
    page = (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/report.html").unlink()

    assert command("report out --format csv") == (0, bl.load("out").to_csv())
    assert not (tmp_path / "out/report.html").exists()
    assert command("report out")[0] == 0
    assert (tmp_path / "out/report.html").read_text() == page


def test_a_name_that_cannot_be_encoded_is_escaped(command):
    result = bl.evaluate(MODEL, (X, Y), eps=0.5 / 255, limit=1)
    result.details["row_names"] = ["caf\udce9.jpg"]  # as Python reads a Latin-1 file name
    result.save("out")

    assert r"caf\udce9.jpg" in command("report out --format csv")[1]
    assert "radius 0.5/255" in command("report out")[1]


def test_ctrl_c_gives_one_line(command):
    status, text = command("evaluate net.py:interrupted data.npz --eps 0.1 --out out")
    assert status == 130
    assert text.strip().startswith("Interrupted.")
    assert len(text.strip().splitlines()) == 1


def test_a_fault_is_not_mistaken_for_a_failed_gate(command, monkeypatch):
    monkeypatch.setattr("brinkline.report.summary.summary", lambda *_: 1 / 0)
    assert command(f"{EVALUATE} --fail-under 0.05")[0] == 4


def test_the_version_and_a_misspelt_command(command):
    assert command("--version") == (0, f"brinkline {bl.__version__}\n")
    assert command("evalute")[0] == 2


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "brinkline", "evaluate", "--help"]
    run = subprocess.run(line, capture_output=True, text=True, check=True)

    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "--fail-under" in run.stdout
    assert imported & {"typer", "torch", "numpy", "rich", "jinja2", "pydantic"} == {"typer"}


@pytest.mark.parametrize("is_on", [True, False])
def test_a_quick_import_leaves_the_collector_as_it_was(is_on):
    frozen = gc.get_freeze_count()
    (gc.enable if is_on else gc.disable)()
    try:
        with pytest.raises(ImportError), collector_paused():
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count()) == (is_on, frozen)
    finally:
        gc.enable()


def test_the_package_lists_its_names():
    assert {"evaluate", "RemoteModel", "defences"} <= set(dir(bl))
    assert not hasattr(bl, "evalute")


def test_certify_is_gated_on_what_was_proved(command):
    assert command("certify net.py:build data.npz --eps 8/255 --out out --fail-under 0.05")[0] == 0
    proofs = bl.load("out")
    cut_short = torch.zeros_like(proofs.broken)

    assert decide(replace(proofs, proved=cut_short), 0.05).status == 1
    assert decide(replace(proofs, proved=cut_short, attacked=cut_short), 0.05).status == 3


def test_attack_passes_on_the_methods_options(command):
    line = "attack net.py:build data.npz --method bim --eps 0.2 --target 2 --limit 20 --out out"
    assert command(f"{line} --steps 3 --step-size=8/255")[0] == 0

    direct = bl.attack(
        MODEL, (X, Y), "bim", eps=0.2, targets=2, limit=20, steps=3, step_size=8 / 255
    )
    assert torch.equal(bl.load("out").adversarial, direct.adversarial)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evaluate net.py:build none.npz --eps 0.1", "none.npz does not exist"),
        ("evaluate net.py:biuld data.npz --eps 0.1", "it defines: build, labels_only, noisy"),
        ("evaluate net.py:fails data.npz --eps 0.1", "KeyError: '[bold]no weights'"),
        ("evaluate net.py:build data.npz --eps 8/0", "must be a number"),
        (f"{EVALUATE} --bounds 0,0.5", "outside the bounds"),
        (f"{EVALUATE} --fail-under 45", "a share from 0 to 1"),
        (f"{EVALUATE} --target cat", "class index"),
        (f"{EVALUATE} --out net.py", "cannot write to the folder"),
        ("attack net.py:build data.npz --eps 0.1 --fail-under 0.5", "no option --fail-under"),
        ("report nowhere", "not the folder of a result"),
        ("attack net.py:build data.npz --method pgd --eps 0.1 --steps", "--name value"),
    ],
)
def test_bad_input_exits_with_2(command, line, cause):
    status, text = command(line)
    assert status == 2
    assert cause in text


def test_only_an_earlier_result_is_overwritten(command, tmp_path):
    lines = ("--limit 9", "--limit 9", "--limit 5", "--limit 5 --overwrite")
    assert [command(f"{EVALUATE} --out out {line}")[0] for line in lines] == [0, 0, 2, 0]
    assert len(bl.load("out")) == 5
    (tmp_path / "result.json").write_text('{"mine": 1}')

    assert command(f"{EVALUATE} --out .")[0] == 2
    assert (tmp_path / "result.json").read_text() == '{"mine": 1}'


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format_version": 99}')
    with pytest.raises(bl.InputError, match="format version 99"):
        bl.load(tmp_path)


def test_the_demo_runs_anywhere(command, tmp_path):
    status, text = command("demo --limit 50 --out out")

    undefended, trained, masked = (
        bl.load(tmp_path / "out" / name)
        for name in ("undefended", "adversarially-trained", "masked")
    )
    assert min(undefended.clean_accuracy, trained.clean_accuracy, masked.clean_accuracy) > 0.95
    assert max(undefended.robust_accuracy, masked.robust_accuracy) < 0.05
    assert 0 < trained.certified_accuracy <= trained.robust_accuracy <= trained.clean_accuracy
    assert trained.robust_accuracy > 0.8
    assert status == 0
    assert f"Robust accuracy between {trained.certified_accuracy:.2%} and" in text
    assert "masked-gradient" in {finding.kind for finding in masked.findings}
