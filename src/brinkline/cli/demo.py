"""brinkline demo"""

from pathlib import Path
from typing import Any

import brinkline as bl
from brinkline.cli.options import DATA, OUTPUT, takes
from brinkline.cli.running import run_and_report


@takes({"out": OUTPUT["out"], "overwrite": OUTPUT["overwrite"], "limit": DATA["limit"]})
def demo(**shared: Any) -> None:
    """Evaluate three small MNIST nets. Needs no network."""
    from brinkline.demo import assets
    from brinkline.report.table import table
    from brinkline.report.verdict import figures

    nets = (
        ("undefended", "An undefended net", assets.undefended),
        ("adversarially-trained", "The same net, trained on attacks", assets.adversarially_trained),
        ("masked", "The undefended net, with its input rounded to 32 greys", assets.masked),
    )
    out: Path | None = shared.get("out")
    print("MNIST test digits, by Yann LeCun, Corinna Cortes and Christopher Burges.")
    options: dict[str, Any] = {"eps": assets.EPS, "limit": shared.get("limit")}
    lines = [["", "Clean", "Under attack", "Proved"]]
    for name, title, build in nets:
        print(f"\n{title}")
        place = {"out": out and out / name, "overwrite": shared.get("overwrite", False)}
        result = run_and_report(bl.evaluate, build(), assets.DIGITS, **place, **options)
        lines.append([name, *(figure.value for figure in figures(result))])
    fooled = bl.attack(assets.masked(), assets.DIGITS, "pgd", steps=10, **options).success_rate
    print(f"\n{table(lines)}\n")
    print("The truth lies between what was proved and what the attacks left.")
    print(f"Plain PGD would have reported {1 - fooled:.1%} for the masked net.")
    print("For your own: brinkline evaluate model.py:factory data.npz --eps 8/255 --out out")
