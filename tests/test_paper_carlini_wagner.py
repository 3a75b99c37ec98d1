from pathlib import Path

import torch

import brinkline as bl


def test_quick_mode_prints_every_table_and_keeps_its_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "papers")
    from carlini_wagner import main

    def printed():
        with torch.random.fork_rng([]):
            main(["--quick", "--out", str(tmp_path)])
        return capsys.readouterr().out

    first = printed()
    for heading in ("### MNIST", "### CIFAR-10", "### Transfer", "### Objectives", "| f7 |"):
        assert heading in first
    assert "### JSMA-Z" in first
    assert "| Lead |" in first
    assert (tmp_path / "quick" / "digits.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(bl, "attack", None)
    assert printed() == first
