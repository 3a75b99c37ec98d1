from pathlib import Path


def test_quick_mode_shows_textbook_attacks_failing_and_ours_not(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "papers")
    from distillation import main

    main(["--quick", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    lines = [line.strip("| ").split(" | ") for line in printed.splitlines() if line[:2] == "| "]
    distilled = {cells[0]: cells[3] for cells in lines}
    assert [share for name, share in distilled.items() if "textbook" in name] == ["0%"] * 3
    assert [distilled[f"`cw-{norm}`"] for norm in ("l0", "l2", "linf")] == ["100%"] * 3
    assert "masked-gradient" in printed
    assert (tmp_path / "quick" / "temperature.png").read_bytes().startswith(b"\x89PNG")
