"""Catastrophic overfitting: a net learns to beat its one-step attack, and falls to a longer one."""

import torch
from torch import Tensor, nn

from brinkline.defences.fitting import Step
from brinkline.inputs.borrowing import in_eval_mode
from brinkline.training.examples import Strides, examples
from brinkline.training.job import Job

_PGD = Strides(20, random_start=True, stride=0.125)
_ROWS, _LOOKS = 256, 20
_DROP = 0.2


class Collapse(Exception):
    """Ends the training. The message is for the user."""


class Watch:
    """Attacks some training rows now and then, and keeps the weights that stood up best."""

    def __init__(self, job: Job, network: nn.Module, training_attack: Strides) -> None:
        self.job, self.network, self.training_attack = job, network, training_attack
        rows = torch.randperm(len(job.x), generator=torch.Generator().manual_seed(0))[:_ROWS]
        self.x, self.y = job.x[rows], job.y[rows]
        self.weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        self.best = torch.tensor(-1.0)

    @property
    def state(self) -> dict[str, Tensor]:
        return {"best": self.best} | {f"best.{name}": w for name, w in self.weights.items()}

    def look(self, step: Step) -> None:
        if (step.total - 1 - step.index) % -(-step.total // _LOOKS):
            return
        standing, best = self._accuracy(_PGD), float(self.best)
        # A net that was only weakly robust cannot fall by the full drop.
        fell = standing <= max(best - _DROP, best / 2)
        if standing >= best:
            self.best.fill_(standing)
            for name, tensor in self.network.state_dict().items():
                self.weights[name].copy_(tensor)
        elif fell and self._accuracy(self.training_attack) >= standing + _DROP:
            raise Collapse(
                f"Fast training collapsed at step {step.index + 1:,} of {step.total:,}: the net "
                "learned to beat one step and fell to PGD. Training stopped, and the best earlier "
                "weights were kept. The method pgd is the safer choice."
            )

    def go_back(self) -> None:
        self.network.load_state_dict(self.weights)

    def _accuracy(self, rule: Strides) -> float:
        job, network = self.job, self.network

        def right(x: Tensor, y: Tensor) -> Tensor:
            moved = examples(job, network, rule, x, y, job.threat, 0)
            return job.logits(network, moved).argmax(1) == y

        with torch.no_grad(), in_eval_mode(network):
            return float(job.by_batch(right, self.x, self.y).float().mean())
