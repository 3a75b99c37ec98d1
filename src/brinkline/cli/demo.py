"""brinkline demo"""

from typing import Any

from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report
from brinkline.demo import assets
from brinkline.evaluation.evaluate import evaluate
from brinkline.evaluation.named import attack

_NETS = (
    ("undefended", "An undefended net", assets.undefended),
    ("adversarially-trained", "The same net, trained on attacks", assets.adversarially_trained),
    ("masked", "The undefended net, with its input rounded to 32 greys", assets.masked),
)


def demo(out: shared.Out = None, limit: shared.Limit = None) -> None:
    """Evaluate small MNIST nets on 1,000 built-in digits. Needs no network."""
    print("MNIST test digits, by Yann LeCun, Corinna Cortes and Christopher Burges.")
    options: dict[str, Any] = {"eps": assets.EPS, "limit": limit}
    for name, title, build in _NETS:
        print(f"\n{title}")
        run_and_report(evaluate, out and out / name, build(), assets.DIGITS, **options)
    fooled = attack(assets.masked(), assets.DIGITS, "pgd", steps=10, **options).success_rate
    print(f"\nPlain PGD would have reported {1 - fooled:.2%} for that last net.")
    print("For your own: brinkline evaluate model.py:factory data.npz --eps 8/255 --out out")
