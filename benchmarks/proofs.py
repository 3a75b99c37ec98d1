"""Measure the proofs, in processor time. Each row's time limit is in processor time too.

Usage: python benchmarks/proofs.py MODE MODEL DATA EPS [--rows FILE | --limit N]

MODE is certify, evaluate, smooth or crown. That runs beside auto_LiRPA 0.7, which must be
importable. `--rows` is a JSON list of indices.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import nn

import brinkline as bl
from brinkline.core.judge import Judge
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.proving import Prover
from brinkline.inputs.data import read_data
from brinkline.inputs.threat import read_number
from brinkline.proofs import budget
from brinkline.proofs.plan import Method, Plan

TURNS = 2  # the sides take turns, so that a busy machine slows all alike


def timed(action, *arguments, **options):
    started = time.process_time()
    return action(*arguments, **options), time.process_time() - started


def crown_alone(model, x, y, eps):
    """With no attack to spare it any rows. Reading the model is included."""
    with open_setting(model, (x, y), "linf", eps) as setting:
        judge = Judge(setting.part(setting.whole.all_rows()))
        return Prover(setting, Plan(Method.CROWN)).prove(judge) > 0


def crown_in_certify(model, x, y, eps):
    return bl.certify(model, (x, y), eps=eps, method="crown").certified


def peer_crown(model, x, y, eps):
    """At its fastest batch size, and with its set-up left out of the time."""
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    # It fails on a leading normalisation, which is therefore applied to the box.
    normalises = not list(model[0].parameters()) and list(model[0].buffers())
    before, body = (model[0], model[1:]) if normalises else (nn.Identity(), model)
    bounded, unit = BoundedModule(body, x[:1]), torch.eye(model(x[:1]).shape[1])

    def prove(x, y, eps):
        low, high = (before((x + side).clamp(0, 1)) for side in (-eps, eps))
        box = BoundedTensor(before(x), PerturbationLpNorm(x_L=low, x_U=high))
        margins = torch.stack([(unit[label] - unit)[unit[label] == 0] for label in y])
        lowest, _ = bounded.compute_bounds((box,), C=margins, method="CROWN", bound_upper=False)
        return (lowest > 0).all(1)

    def in_batches(size):
        return lambda x, y, eps: torch.cat(
            [prove(*batch, eps) for batch in zip(x.split(size), y.split(size), strict=True)]
        )

    tried = {size: timed(in_batches(size), x[:16], y[:16], eps)[1] for size in (1, 2, 4, 16)}
    size = min(tried, key=tried.get)
    return f"auto_LiRPA, batches of {size}", lambda _, *rows: in_batches(size)(*rows)


def crown(model, x, y, arguments):
    sides = dict([peer_crown(model, x, y, arguments.eps)])
    sides |= {"CROWN alone": crown_alone, "certify, method=crown": crown_in_certify}
    crown_in_certify(model, x[:2], y[:2], arguments.eps)  # imports
    proved, seconds = {name: [] for name in sides}, dict.fromkeys(sides, 0.0)
    for rows in torch.arange(len(x)).tensor_split(TURNS):
        for name, side in sides.items():
            found, taken = timed(side, model, x[rows], y[rows], arguments.eps)
            proved[name].append(found)
            seconds[name] += taken
    peer = next(iter(sides))
    for name in sides:
        found = torch.cat(proved[name])
        missed = int((torch.cat(proved[peer]) & ~found).sum())
        speed = f"{seconds[name]:.1f} s, {seconds[peer] / seconds[name]:.1f}x"
        print(f"{name}: {int(found.sum())} proved, {missed} of the peer's missed, {speed}")


def certify(model, x, y, arguments):
    options = {"norm": arguments.norm, "eps": arguments.eps, "seconds": arguments.seconds}
    report("certify", *timed(bl.certify, model, (x, y), **options))


def evaluate(model, x, y, arguments):
    options = {"norm": arguments.norm, "eps": arguments.eps, "effort": arguments.effort}
    runs = {False: [], True: []}
    for prove in [*runs] * TURNS:
        runs[prove].append(timed(bl.evaluate, model, (x, y), prove=prove, **options))
    for prove, turns in runs.items():
        report(f"prove={prove}", *min(turns, key=lambda turn: turn[1]))


def smooth(model, x, y, arguments):
    """Beside the model's bare passes, and the drawing of their noise. EPS is sigma."""
    bl.certify_smoothed(model, (x[:1], y[:1]), sigma=arguments.eps, draws=20)  # imports
    _, seconds = timed(bl.certify_smoothed, model, (x, y), sigma=arguments.eps)
    batch, batches = x[:1].repeat_interleave(202, 0), range(50 * len(x))  # 10,100 draws a row
    _, noise = timed(lambda: [batch.normal_() for _ in batches])
    _, passes = timed(lambda: [model(batch) for _ in batches])
    print(f"smooth: {seconds:.2f} s; bare passes {passes:.2f} s, bare noise {noise:.2f} s")


def report(name, result, seconds):
    figures = f"proved {int(result.certified.sum())}, standing {int((~result.broken).sum())}"
    print(f"{name}: {figures} of {len(result)}, {seconds:.1f} s, {result.details.get('proofs')}")
    print(*(found.message for found in result.findings if "proof" in found.kind), end="")


def main():
    modes = {mode.__name__: mode for mode in (crown, certify, evaluate, smooth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("eps", type=lambda text: read_number(text, "eps"))
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--effort", default="standard")
    arguments = parser.parse_args()
    x, y = read_data(arguments.data, arguments.limit, torch.float32, [])
    rows = json.loads(arguments.rows.read_text()) if arguments.rows else slice(None)
    model = bl.load_model(arguments.model).eval().requires_grad_(False)
    budget.clock = time.process_time
    with torch.no_grad():
        modes[arguments.mode](model, x[rows], y[rows], arguments)


if __name__ == "__main__":
    main()
