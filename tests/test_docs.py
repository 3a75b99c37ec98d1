"""Every example in the docs runs, and every link between pages leads somewhere.

A page's examples run in order, in one folder and one namespace. They may use `bl`, `torch`,
`numpy`, `model`, `x`, `y` and targets `t`, the files model.py (with `build`), train.npz and
test.npz, and the service at SERVICE. A comment on the line above an example changes that:
<!-- file: NAME --> saves it, and <!-- not run: the reason --> checks only its syntax and options.
"""

import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import numpy
import pytest
import torch
from models import linear_model, rows_for, truly_broken

import brinkline as bl
from brinkline.attacks.table import METHODS, Method
from brinkline.cli.main import main

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "papers"))
from bb_service import served  # noqa: E402

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"(?ms)^(?:<!-- (not run|file): ([^\n]+) -->\n)?```(python|sh)\n(.*?)^```")
SERVICE = "https://example.org/v2/models/digits"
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


def command(arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    return end.value.code


def check_script(path, arguments):
    """Benchmarks and papers take minutes, so their options are only looked up."""
    script = (ROOT / path).read_text()
    helpers = re.findall(r"(?m)^(?:from|import) (\w+)", script)
    files = [(ROOT / path).with_name(f"{name}.py") for name in helpers]
    source = script + "".join(file.read_text() for file in files if file.exists())
    for option in (word for word in arguments if word.startswith("--")):
        assert re.search(rf'"(--)?{option[2:]}"', source), (path, option)


def run_line(words, is_run, monkeypatch):
    match words:
        case ["brinkline", *arguments] if is_run:
            assert not any("://" in word and "127.0.0.1" not in word for word in arguments)
            assert command(arguments) in ((0, 1) if "--fail-under" in words else (0,)), words
        case ["brinkline", *arguments]:
            assert command([*arguments, "--help"]) == 0, words
        case ["torchrun", *arguments] if not is_run:
            run_line(arguments[arguments.index("-m") + 1 :], is_run, monkeypatch)
        case ["export", setting]:
            monkeypatch.setenv(*setting.split("="))
        case ["python", path, *arguments]:
            check_script(path, arguments)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", requirement]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert requirement in [f".[{extra}]" for extra in project["optional-dependencies"]]
        case _:
            assert words == ["source", ".venv/bin/activate"]


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRINKLINE_ANSWERS", "answers")
    Path("model.py").write_text(MODEL_FILE)
    with torch.random.fork_rng([]):
        model = runpy.run_path("model.py")["build"]()
    x, y = rows_for(model, rows=12, shape=(3, 8, 8))
    other_x, other_y = rows_for(model, rows=12, shape=(3, 8, 8), seed=1)
    numpy.savez("train.npz", x=other_x, y=other_y)
    numpy.savez("test.npz", x=x, y=y)
    libraries = {"bl": bl, "torch": torch, "numpy": numpy}
    return libraries | {"model": model, "x": x, "y": y, "t": (y + 1) % 10}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, names, monkeypatch):
    model = names["model"]
    with served(lambda rows: model(torch.from_numpy(rows)).detach()) as server:
        stand_ins = PLACEHOLDERS | {SERVICE: server.address}
        for mark, name, language, code in EXAMPLE.findall(page.read_text()):
            if mark == "file":
                Path(name).write_text(code)
            elif language == "python":
                program = compile(code, page.name, "exec")
                if not mark:
                    exec(program, names)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    words = [stand_ins.get(word, word) for word in shlex.split(line, comments=True)]
                    run_line(words, not mark, monkeypatch)


def test_the_attack_of_the_architecture_page_finds_every_break(monkeypatch):
    ((*_, code),) = EXAMPLE.findall((ROOT / "docs" / "architecture.md").read_text())
    names = {}
    exec(code, names)
    monkeypatch.setitem(METHODS, "downhill", Method(names["downhill"], ("linf", "l2")))
    model = linear_model(classes=2)
    x, y = rows_for(model)

    found = bl.attack(model, (x, y), "downhill", eps=0.05, steps=20)

    assert 0 < found.success_rate < 1
    assert torch.equal(found.success, truly_broken(model, x, y, "linf", 0.05))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchors.count(anchor) == 1, (file, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert all(f"](docs/{page.name}) |" in readme for page in PAGES[1:])
