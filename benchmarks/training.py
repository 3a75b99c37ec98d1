"""Default adversarial training beside ART's PGD trainer, on the same net, rows and evaluation.

Usage: python benchmarks/training.py TRAIN.npz TEST.npz --eps 0.3 --out DIR

Times are the CPU time of this process on one thread. ART gets a multiple of brinkline's time, Adam,
and brinkline's one-cycle rate and radius ramp, stretched over that time, unless --plain-art.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.defences.trainer import AdversarialTrainerMadryPGD
from peers import for_art
from torch import Tensor, nn

import brinkline as bl
from brinkline.defences.fitting import Step, adam, one_cycle
from brinkline.inputs.data import read_data
from brinkline.inputs.threat import read_number
from brinkline.training.adversarial import RAMP
from brinkline.training.architectures import medium
from brinkline.training.train import BUILT_IN_RATE


class OutOfTime(Exception):
    pass


@dataclass
class Pacer:
    """Takes the place of a rate scheduler, which ART's trainer steps after every batch."""

    trainer: Any
    eps: float
    seconds: float
    helped: bool
    started: float
    batches: int = 0

    def step(self) -> None:
        self.batches += 1
        share = (time.process_time() - self.started) / self.seconds
        if share >= 1:
            raise OutOfTime
        if self.helped:
            (group,) = self.trainer.classifier.optimizer.param_groups
            group["lr"] = BUILT_IN_RATE * one_cycle(Step(int(1e6 * share), 10**6, 0, Tensor(), 0))
            eps, attack = self.eps * min(1, share / RAMP), self.trainer.attack
            attack.set_params(eps=eps, eps_step=eps * attack.eps_step / attack.eps)


def by_art(
    x: Tensor, y: Tensor, eps: float, steps: int, seconds: float, helped: bool
) -> tuple[nn.Module, int]:
    """The net after `seconds`, and the batches that it has seen."""
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    net = medium(x, int(y.max()) + 1).to(memory_format=torch.channels_last)
    classifier = for_art(net, x)
    classifier.set_params(optimizer=adam(1e-3)(net.parameters()))
    trainer = AdversarialTrainerMadryPGD(
        classifier, eps=eps, eps_step=eps * min(1, 2.5 / steps), max_iter=steps
    )
    trainer.trainer.attacks[0].set_params(batch_size=trainer.batch_size)
    pacer = Pacer(trainer, eps, seconds, helped, time.process_time())
    with suppress(OutOfTime):
        trainer.fit(x.numpy(), y.numpy(), nb_epochs=10**6, scheduler=pacer)
    return net.eval(), pacer.batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--eps", type=lambda text: read_number(text, "--eps"), required=True)
    parser.add_argument("--rows", type=int, default=1000, help="test rows to attack")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--art-times", type=float, default=3.2, help="ART's multiple of our time")
    parser.add_argument("--art-seconds", type=float, help="ART's time, in place of a multiple")
    parser.add_argument("--art-steps", type=int, nargs="*", default=[7])
    parser.add_argument("--plain-art", action="store_true", help="a constant rate and radius")
    parser.add_argument("--out", type=Path, help="keep brinkline's models in a new folder here")
    given = parser.parse_args()
    torch.set_num_threads(1)
    (x, y), test = (read_data(path, None, torch.float32, []) for path in (given.train, given.test))

    def report(name: str, net: nn.Module, seconds: float) -> None:
        attack = partial(bl.evaluate, net, test, prove=False)
        clean, robust = attack(eps=0).clean_accuracy, attack(eps=given.eps, limit=given.rows)
        print(
            f"| {name} | {seconds:.0f} | {clean:.1%} | {robust.robust_accuracy:.1%} |", flush=True
        )

    print("| Trainer | CPU seconds | Clean | Under attack |\n|---|---|---|---|")
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(tempfile.mkdtemp(dir=given.out or scratch))
        for seed in range(given.seeds):
            started = time.process_time()
            net = bl.train("adversarial", (x, y), eps=given.eps, seed=seed, out=folder / str(seed))
            times.append(time.process_time() - started)
            report(f"brinkline, seed {seed}", net, times[-1])
    for steps in given.art_steps:
        seconds = given.art_seconds or given.art_times * max(times)
        net, batches = by_art(x, y, given.eps, steps, seconds, not given.plain_art)
        report(f"ART, {steps} steps, stopped after {batches:,} batches", net, seconds)


if __name__ == "__main__":
    main()
