"""What earlier releases wrote: results open whole, and half-finished runs go on.

The folders under stored/ are as those releases left them, less their pages. Those of version 0.2.0
were made from stored/inputs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from models import linear_model, truly_broken
from safetensors.torch import load_file

import brinkline as bl

STORED = Path(__file__).parent / "stored"
RESULTS = sorted(file.parent for file in STORED.glob("format-*/result.json"))
MODEL = linear_model(12, 3)
MODEL.load_state_dict(load_file(STORED / "inputs/weights.safetensors"))
with np.load(STORED / "inputs/rows.npz") as rows:
    X, Y = torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])


def images_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("images/*")}


@pytest.mark.parametrize("folder", RESULTS, ids=lambda path: path.name)
def test_a_result_opens_whole(folder, tmp_path):
    result = bl.load(folder)
    result.save(tmp_path)

    old, new = (json.loads((path / "result.json").read_text()) for path in (folder, tmp_path))
    assert old.pop("format_version") == int(folder.name.split("-")[1])
    assert {name: new[name] for name in old} == old
    with np.load(folder / "examples.npz") as before, np.load(tmp_path / "examples.npz") as after:
        for name in before.files:
            np.testing.assert_array_equal(after[name], before[name], strict=True)
    assert images_in(tmp_path) == images_in(folder)
    assert len(result.to_csv().splitlines()) == len(result) + 1


def test_a_half_finished_evaluation_goes_on(tmp_path):
    shutil.copytree(STORED / "half-finished-evaluation", tmp_path, dirs_exist_ok=True)
    kept = (tmp_path / "unfinished/examples.bin").read_bytes()

    result = bl.evaluate(MODEL, (X, Y), eps=0.05, out=tmp_path)

    assert "4 rows were kept" in str(result.findings)
    assert result.adversarial[:4].numpy().tobytes() == kept
    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, "linf", 0.05))
    assert torch.equal(result.certified, ~result.broken)
    assert result.details["proofs"] == bl.load(STORED / "format-2-evaluation").details["proofs"]


def test_a_half_finished_attack_on_photos_goes_on(tmp_path):
    shutil.copytree(STORED / "half-finished-attack", tmp_path, dirs_exist_ok=True)
    kept = images_in(tmp_path / "unfinished")

    found = bl.attack(MODEL, STORED / "inputs/photos", "pgd", eps=0.3, out=tmp_path)

    assert "resumed" in [finding.kind for finding in found.findings]
    assert list(found.images) == ["0.png", "1.png"]
    assert found.images["0.png"] == kept["0.png"]


def test_a_finished_run_is_still_known_for_the_same(tmp_path):
    shutil.copytree(STORED / "format-2-distance", tmp_path, dirs_exist_ok=True)

    again = bl.distance(MODEL, (X, Y), out=tmp_path)

    assert again.median == pytest.approx(bl.load(STORED / "format-2-distance").median, rel=0.01)
