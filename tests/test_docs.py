"""Every example in the docs runs, and every link between pages leads somewhere.

A page's examples run in order, in one folder and one namespace. They may use `bl`, `torch`,
`numpy`, `model`, `x`, `y` and targets `t`, and the files model.py (with `build`) and test.npz. One
that needs more says so in a comment on the line above it: <!-- not run: the reason -->.
"""

import re
import runpy
import shlex
from pathlib import Path

import numpy
import pytest
import torch
from models import rows_for

import brinkline as bl
from brinkline.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"(?ms)^(<!-- not run: [^\n]+ -->\n)?```(python|sh)\n(.*?)^```")
PLACEHOLDERS = {"MODEL": "model.py:build", "DATA": "test.npz", "DIR": "result"}
MODEL_FILE = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 10))
    net[3].bias.data -= net(torch.rand(100, 3, 8, 8)).mean(0).data
    return net.eval()
"""


def run_line(line):
    words = [PLACEHOLDERS.get(word, word) for word in shlex.split(line, comments=True)]
    words = words[: words.index(">")] if ">" in words else words
    if words[:1] == ["brinkline"]:
        with pytest.raises(SystemExit) as end:
            main(words[1:])
        assert end.value.code in ((0, 1) if "--fail-under" in words else (0,)), line
    elif words[:1] == ["python"] and words[1].endswith(".py"):
        assert (ROOT / words[1]).exists(), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL_FILE)
    with torch.random.fork_rng([]):
        model = runpy.run_path("model.py")["build"]()
    x, y = rows_for(model, rows=12, shape=(3, 8, 8))
    numpy.savez("test.npz", x=x, y=y)
    names = {"bl": bl, "torch": torch, "numpy": numpy, "model": model}
    names |= {"x": x, "y": y, "t": (y + 1) % 10}

    for is_skipped, language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            program = compile(code, page.name, "exec")
            if not is_skipped:
                exec(program, names)
        elif not is_skipped:
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
