import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch import nn

import brinkline as bl
from brinkline.cli.main import main
from brinkline.core.norms import NORMS
from brinkline.core.threat import Threat
from brinkline.defences import PCA, MedianFilter, fitting
from brinkline.training.collapse import Watch
from brinkline.training.examples import Memory
from brinkline.training.job import TrainingWarning
from brinkline.training.muon import Muon, orthogonalised


def images(rows=96, seed=0):
    generator, y = torch.Generator().manual_seed(seed), torch.arange(rows) % 3
    patterns = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(9)).round()
    return 0.8 * patterns[y] + 0.2 * torch.rand(rows, 1, 8, 8, generator=generator), y


def one_strong_column(rows, seed):
    """Thirty weak columns beat the strong one on clean rows, and a change of 0.1 reverses them."""
    generator, y = torch.Generator().manual_seed(seed), torch.arange(rows) % 2
    side = 2.0 * y[:, None] - 1
    strong = 0.4 * side * torch.where(torch.rand(rows, 1, generator=generator) < 0.9, 1, -1)
    weak = 0.03 * side + 0.03 * torch.randn(rows, 30, generator=generator)
    return 0.5 + torch.cat([strong, weak], 1), y


DATA, BRIEF = images(), {"epochs": 4, "batch_size": 32}
X = images(12, seed=1)[0]


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (x, y) in (("train", DATA), ("test", images(12, seed=1))):
        np.savez(name, x=x.numpy(), y=y.numpy())
    return tmp_path


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("standard", {"architecture": "large"}),
        ("standard", {"architecture": "mlp"}),
        *(("adversarial", {"method": m}) for m in ("pgd", "fgsm", "fast")),
        *(("adversarial", {"method": m, "steps": 2}) for m in ("trades", "cascade")),
        ("adversarial", {"norm": "l2", "carry": False, "steps": 2}),
        ("distillation", {"temperature": 2}),
        ("pca", {"components": 3}),
        ("binarisation", {}),
        ("squeezing", {}),
    ],
)
def test_each_recipe_learns_and_reads_back(tmp_path, recipe, options):
    before = torch.get_rng_state()
    model = bl.train(recipe, DATA, eps=0.05, out=tmp_path, **BRIEF, **options)
    assert model(X).argmax(1).tolist() == [0, 1, 2] * 4
    assert torch.equal(bl.load_model(tmp_path)(X), model(X))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.json", "weights.safetensors"]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "options",
    [{}, {"norm": "l2", "eps": 0.25}, {"method": "fast"}, {"method": "trades", "steps": 3}],
)
def test_adversarial_training_reaches_the_known_best_where_standard_training_fails(options):
    data, held_out = one_strong_column(512, 0), one_strong_column(200, 1)
    threat = {"norm": options.get("norm", "linf"), "eps": options.get("eps", 0.1)}
    settings = {"epochs": 12, "batch_size": 64} | threat
    plain, hardened = (
        bl.evaluate(model, held_out, effort="quick", prove=False, **threat).robust_accuracy
        for model in (
            bl.train("standard", data, **settings),
            bl.train("adversarial", data, **settings | options),
        )
    )
    best = ((held_out[0][:, 0] > 0.5) == held_out[1]).float().mean()
    assert plain < 0.1
    assert hardened == pytest.approx(float(best), abs=0.03)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 9), (7, 7), (6, 6, 3), (5,), (2, 2, 3, 3)])
def test_the_default_architecture_fits_any_rows_and_evaluates_on_them(tmp_path, shape):
    y = torch.arange(32) % 2
    x = (0.2 + 0.6 * y).view(-1, *[1] * len(shape)).expand(32, *shape)
    bl.train("standard", (x, y), out=tmp_path, epochs=15)
    assert bl.evaluate(tmp_path, (x[:2], y[:2]), eps=0).clean_accuracy == 1


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, padding="same", bias=False)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))])
        self.gain, self.head, self.unused = nn.Parameter(torch.ones(1)), nn.LazyLinear(3), nn.ELU()
        self.register_buffer("shift", torch.tensor(0.5), persistent=False)

    def forward(self, x, features=False):
        x = self.stem((x[..., :8] - self.shift) / torch.tensor([0.3]))
        for block in self.blocks:
            x = F.relu(x + self.gain * block(x), inplace=True)
        x = F.dropout(F.max_pool2d(x, 2), 0.1, self.training)
        return x if features else {"logits": self.head(x.view(x.size(0), x.shape[1] * 16))}


def test_own_architecture_is_stored_as_data_and_left_unchanged(tmp_path):
    own = Residual()
    before = own.stem.weight.clone()
    model = bl.train(
        "adversarial", DATA, architecture=own, eps=0.05, out=tmp_path, rate=0.03, **BRIEF
    )
    assert own.training
    assert torch.equal(own.stem.weight, before)
    loaded = bl.load_model(tmp_path)
    assert not any(isinstance(part, Residual) for part in loaded.modules())
    assert torch.equal(loaded(X)["logits"], model(X)["logits"])
    found = [bl.attack(m, (X, DATA[1][:12]), "deepfool").distance for m in (model, loaded)]
    torch.testing.assert_close(*found)


def test_mean_and_std_become_part_of_the_model():
    own = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.Softmax(1))
    inside = bl.train("standard", DATA, architecture=own, mean=0.5, std=0.25, **BRIEF)
    outside = bl.train("standard", ((DATA[0] - 0.5) / 0.25, DATA[1]), architecture=own, **BRIEF)
    torch.testing.assert_close(inside(X), outside((X - 0.5) / 0.25))


BRANCHING = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) * ({gain} if x.max() < 9 else 0))

def make():
    return Net(64, 3)
"""


def test_code_that_is_not_data_must_be_named_and_must_match(files, capsys):
    (files / "net.py").write_text(BRANCHING.format(gain=20))
    (files / "other.py").write_text(BRANCHING.format(gain=-20))
    train = ["train", "binarisation", "train.npz", "--out", "m", "--rate", 0.05, "--architecture"]
    assert command(*train, "net.py:make") == 0
    printed = capsys.readouterr()
    assert printed.err.index("cannot be stored as data") < printed.err.index("step")
    assert "brinkline evaluate net.py:make@m " in printed.out
    assert bl.load_model("net.py:make@m")(X).argmax(1).tolist() == [0, 1, 2] * 4
    with pytest.raises(bl.InputError, match="no code is run unless you name it"):
        bl.load_model("m")
    with pytest.raises(bl.InputError, match="same architecture"):
        bl.load_model("m", "other.py:make")
    assert command(*train, "other.py:make") == 2


def test_a_hook_that_tracing_misses_is_noticed(tmp_path):
    own = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    own[1].register_forward_hook(lambda layer, inputs, output: -output)
    with pytest.warns(TrainingWarning, match="other outputs"):
        model = bl.train("standard", DATA, architecture=own, out=tmp_path, rate=0.1, **BRIEF)
    assert torch.equal(bl.load_model(tmp_path, own)(X), model(X))


def graph_calling(name):
    step = {"function": name, "arguments": ["weights.safetensors"], "keywords": {}}
    return {"steps": [step], "layers": {}, "constants": [], "reject_class": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"weights_sha256": "0"}, "damaged"),
        ({"structure": {"layer": "DataParallel", "arguments": {}}}, "DataParallel"),
        ({"structure": graph_calling("torch.load")}, "torch.load"),
        ({"structure": 3}, "cannot build"),
    ],
)
def test_a_changed_folder_is_refused(tmp_path, change, message):
    bl.train("standard", DATA, out=tmp_path, **BRIEF)
    record = tmp_path / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(bl.InputError, match=message):
        bl.load_model(tmp_path)


KILLED = """
import os, signal
import brinkline as bl
from brinkline.defences import fitting
fitting._SECONDS_BETWEEN_CHECKPOINTS = -1
die = lambda stage, done, *_: done == 5 and os.kill(os.getpid(), signal.SIGKILL)
bl.train("adversarial", "train.npz", eps=0.1, epochs=4, batch_size=32, out="m", progress=die)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(files):
    code = f"import torch; torch.set_num_threads(1){KILLED}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    with pytest.raises(bl.InputError, match="unfinished"):
        bl.load_model("m")
    with pytest.raises(bl.InputError, match="differs in: eps"):
        bl.train("adversarial", DATA, eps=0.2, out="m", **BRIEF)
    steps = []
    bl.train("adversarial", DATA, eps=0.1, out="m", progress=lambda *p: steps.append(p[1]), **BRIEF)
    assert steps == list(range(6, 13))
    assert_same(bl.load_model("m"), bl.train("adversarial", DATA, eps=0.1, **BRIEF))


@pytest.mark.parametrize(
    ("recipe", "options", "last_stage"),
    [
        ("distillation", {"temperature": 2}, "Student"),
        ("adversarial", {"method": "cascade", "steps": 2}, "Second net"),
    ],
)
def test_a_later_stage_resumes(tmp_path, monkeypatch, recipe, options, last_stage):
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    options = options | {"eps": 0.1, "epochs": 3, "batch_size": 32}

    def interrupt(stage, done, *_):
        if (stage, done) == (last_stage, 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bl.train(recipe, DATA, out=tmp_path, progress=interrupt, **options)
    assert_same(bl.train(recipe, DATA, out=tmp_path, **options), bl.train(recipe, DATA, **options))


def test_a_finished_folder_is_reused_by_its_own_run_alone(tmp_path):
    first = bl.train("standard", DATA, out=tmp_path, **BRIEF)
    again = bl.train("standard", DATA, out=tmp_path, progress=pytest.fail, **BRIEF)
    for data, seed, message in ((images(seed=5), 0, "data"), (DATA, 1, "seed")):
        with pytest.raises(bl.InputError, match=message):
            bl.train("standard", data, out=tmp_path, seed=seed, **BRIEF)
    assert_same(first, again)
    assert_same(first, bl.load_model(tmp_path))
    (tmp_path / "model.json").unlink()
    with pytest.raises(bl.InputError, match="would be overwritten"):
        bl.train("standard", DATA, out=tmp_path, **BRIEF)


def test_a_collapse_stops_fast_training_at_its_best_weights(monkeypatch):
    figures, seen = iter([0.3, 0.6, 0.5, 0.1, 0.9]), []

    def accuracy(watch, rule):
        seen.append(watch.network(X).detach())
        return next(figures)

    monkeypatch.setattr(Watch, "_accuracy", accuracy)
    with pytest.warns(TrainingWarning, match="collapsed at step 4 of 12"):
        model = bl.train("adversarial", DATA, method="fast", eps=0.1, **BRIEF)
    torch.testing.assert_close(model(X), seen[1])


def test_a_constant_model_is_reported():
    with pytest.warns(TrainingWarning, match="one answer"):
        bl.train("standard", (torch.zeros(8, 3), torch.arange(8) % 2), epochs=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sturdy train.npz", "unknown recipe"),
        ("adversarial train.npz", "needs a radius"),
        ("adversarial train.npz --eps 8", "wider than the bounds"),
        ("adversarial train.npz --eps 1 --norm l1", "linf and l2"),
        ("adversarial train.npz --eps .1 --method free", "must be one of"),
        ("adversarial train.npz --eps .1 --beta 1", "no meaning"),
        ("distillation train.npz --temperature 0", "above zero"),
        ("pca train.npz --components 65", "at most 64"),
        ("standard train.npz --epochs 0", "whole number"),
        ("standard train.npz --limit 1", "two classes"),
        ("standard train.npz --architecture resnet", "unknown architecture"),
        ("standard train.npz --test test.npz", "needs a radius"),
        ("standard train.npz --test train.npz --eps .1", "overstate"),
    ],
)
def test_bad_input_is_refused_before_the_folder_is_made(files, capsys, words, message):
    assert command("train", *words.split(), "--out", "m") == 2
    assert message in capsys.readouterr().err
    assert not (files / "m").exists()


def test_the_command_gives_a_figure_only_from_a_real_evaluation(files, capsys):
    train = ["train", "adversarial", "train.npz", "--eps", 0.1, "--epochs", 8, "--out", "m"]
    assert command(*train) == 0
    printed = capsys.readouterr()
    assert "brinkline evaluate m TEST.npz --norm linf --eps 0.1" in printed.out
    assert "%" not in printed.out
    assert command(*train, "--test", "test.npz") == 0
    assert "Under attack" in capsys.readouterr().out
    expected = bl.evaluate("m", "test.npz", eps=0.1)
    assert torch.equal(bl.load("m/evaluation").adversarial, expected.adversarial)


def test_the_hint_after_noise_is_to_smooth(files, capsys):
    assert command("train", "noise", "train.npz", "--sigma", 0.5, "--epochs", 4, "--out", "m") == 0
    assert "brinkline smooth m TEST.npz --sigma 0.5\n" in capsys.readouterr().out


@given(st.integers(1, 5), st.integers(1, 7), st.integers(0, 99))
def test_the_median_is_scipys(size, height, seed):
    x = torch.rand(2, 2, height, 6, generator=torch.Generator().manual_seed(seed))
    expected = ndimage.median_filter(x.numpy(), (1, 1, size, size), mode="nearest")
    assert np.array_equal(MedianFilter(size)(x).numpy(), expected)


@pytest.mark.parametrize("shape", [(5, 12), (12, 5)])
def test_muons_step_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrix = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    seen = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(seen, seen.diag().diag(), atol=1e-4, rtol=0)
    assert ((seen.diag() - 1).abs() < 0.35).all()


def test_muon_takes_the_steps_of_torchs_own():
    generator = torch.Generator().manual_seed(0)
    ours, theirs, last = (nn.Parameter(torch.zeros(5, 12)) for _ in range(3))
    settings = {"weight_decay": 0, "momentum": 0.9, "ns_steps": 4}
    optimisers = Muon([ours, last], rate=0.2), torch.optim.Muon([theirs], lr=1, **settings)
    for _ in range(3):
        ours.grad = torch.randn(5, 12, generator=generator)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs is in bfloat16


def test_pca_loses_only_the_variance_of_the_dropped_components():
    x = torch.randn(300, 40, generator=torch.Generator().manual_seed(0)) * 0.8 ** torch.arange(40)
    dropped = torch.linalg.svdvals(x - x.mean(0))[5:].square().sum()
    assert (PCA.of(x + 3, 5)(x + 3) - x - 3).square().sum() == pytest.approx(
        float(dropped), rel=1e-3
    )


@given(st.sampled_from(["linf", "l2"]), st.integers(1, 5000), st.integers(0, 99))
def test_a_remembered_change_keeps_its_direction(name, width, seed):
    change = torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    threat = Threat(NORMS[name], torch.tensor(0.3).double(), torch.tensor(0), torch.tensor(1))
    memory, rows = Memory(torch.empty(5, width)), torch.tensor([4, 0, 2])
    memory.keep(rows, change, threat)
    recalled = memory.recall(rows, change, threat)
    assert F.cosine_similarity(recalled, change).min() > 0.999
    torch.testing.assert_close(threat.norm.size(recalled), torch.ones(3))


def test_a_model_trained_on_a_table_reads_others_by_name(files, capsys):
    rows = [(20 + 40 * (n % 2) + n % 5, n % 7, ("low", "high")[n % 2]) for n in range(40)]
    (files / "train.csv").write_text(
        "age,pets,risk\n" + "".join("{},{},{}\n".format(*r) for r in rows)
    )
    # Other columns first, and only the class that sorts last.
    (files / "test.csv").write_text("pets,age,risk\n1,21,low\n2,23,low\n")
    line = "train adversarial train.csv --label risk --bounds none --eps age=2 --epochs 30 --out m"
    assert command(*line.split(), "--test", "test.csv") == 0
    assert bl.load("m/evaluation").robust_accuracy == 1
    model = bl.load_model("m")
    assert (model.class_names, model.feature_names) == (["high", "low"], ["age", "pets"])
    risk = bl.risk("m", "test.csv", label="risk", bounds=None, eps=1, method="fgsm")
    assert risk.clean_right.all()


def test_a_model_trained_on_image_files_keeps_their_classes_and_framing(files):
    for place, names in (("train", ("dark", "light")), ("test", ("light",))):
        for name in names:
            (files / place / name).mkdir(parents=True)
            for n in range(4):
                image = Image.new("RGB", (9 + n, 12), (n + 200 * (name == "light"),) * 3)
                image.save(files / place / name / f"{n}.png")
    bl.train("standard", "train", resize=8, crop=6, epochs=20, out="m")
    result = bl.evaluate("m", "test", eps=0, prove=False)
    assert (result.clean_accuracy, result.adversarial.shape[2:]) == (1, (6, 6))
