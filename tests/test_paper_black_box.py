import re
from pathlib import Path

import pytest

pytest.importorskip("sklearn")


def test_quick_mode_prints_every_table(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "papers")
    from black_box import main

    main(["--size", "quick"])

    lines = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    rows = {
        name: [float(n) for n in re.findall(r"([\d.]+)%", str(cells))] for name, *cells in lines
    }
    assert [len(rows[name]) for name in ("DNN", "LR", "SVM", "Tree", "kNN")] == [5] * 5
    assert rows["LR"][1] > 90
    assert any(name.isdecimal() and int(name) <= 300 for name in rows)
    assert rows["Substitute, from its labels"] > rows["BIM on its own gradients"]
