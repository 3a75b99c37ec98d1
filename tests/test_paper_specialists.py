from pathlib import Path

import brinkline as bl


def test_quick_mode_prints_every_table_and_keeps_its_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "papers")
    from specialists import main

    def printed():
        main(["--size", "quick", "--out", str(tmp_path)])
        return capsys.readouterr().out

    first = printed()
    for text in ("black box", "gray box", "white box", "| E_D |", "| Summed member margins |"):
        assert text in first
    assert (tmp_path / "quick" / "fooling.png").read_bytes().startswith(b"\x89PNG")
    for name in ("train", "attack", "evaluate"):
        monkeypatch.setattr(bl, name, None)
    assert printed() == first
