"""What a fresh process costs before any work, beside a bare `import torch`.

Usage: python benchmarks/start_up.py

Each figure is the least processor time of several runs, with compiled bytecode kept as after an
ordinary install.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

_RUNS = 3
_MODEL = "from brinkline.demo.assets import adversarially_trained as build\n"
_CALL = (
    "import brinkline as bl; from brinkline.demo import assets; "
    "bl.evaluate(assets.adversarially_trained(), assets.DIGITS, eps=0.1, limit=1, prove=False)"
)
_EVALUATE = "-m brinkline evaluate model.py:build {} --eps 0.1 --limit 1 --no-prove"


def seconds(words: list[str], folder: str) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, variables = used(), os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    line = [sys.executable, *words]
    subprocess.run(line, cwd=folder, env=variables, check=True, capture_output=True)
    return used() - before


def main() -> None:
    from brinkline.demo.assets import DIGITS

    evaluate = [word.format(DIGITS) for word in _EVALUATE.split()]
    cases = {
        "`brinkline --help`": ["-m", "brinkline", "--help"],
        "`import torch`": ["-c", "import torch"],
        "`import brinkline`": ["-c", "import brinkline"],
        "The same, and `evaluate` on one row": ["-c", _CALL],
        "`brinkline evaluate` on one row": evaluate,
        "The same with `--out`": [*evaluate, "--out", "out"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(_MODEL)
        rounds = [[seconds(words, folder) for words in cases.values()] for _ in range(_RUNS)]
    print("| A fresh process | Processor seconds |\n|---|---|")
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {min(times):.2f} |")


if __name__ == "__main__":
    main()
