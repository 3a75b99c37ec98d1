"""brinkline demo"""

from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report
from brinkline.demo import assets
from brinkline.evaluation.evaluate import evaluate

_NETS = {
    "undefended": ("An undefended net", assets.undefended),
    "adversarially-trained": ("The same net, trained on attacked digits", assets.adversarially_trained),
}


def demo(out: shared.Out = None, limit: shared.Limit = None) -> None:
    """Evaluate small MNIST nets on 1,000 built-in digits. Needs no network."""
    print("MNIST test digits, by Yann LeCun, Corinna Cortes and Christopher Burges.")
    for name, (title, build) in _NETS.items():
        print(f"\n{title}")
        folder = None if out is None else out / name
        run_and_report(evaluate, folder, build(), assets.DIGITS, eps=assets.EPS, limit=limit)
    print("\nFor your own: brinkline evaluate model.py:factory data.npz --eps 8/255 --out out")
