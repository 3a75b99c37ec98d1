"""What a recipe works with: the checked data, new networks, and the one training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.threat import Threat
from brinkline.defences.fitting import Loss, NewOptimiser, Step, adam, fit
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Classifier
from brinkline.training.blueprint import Blueprint

Progress = Callable[[str, int, int, float], None]  # the stage, steps done, steps in all, the loss

# Small data gets more epochs than a recipe's usual number, up to this many steps an epoch's worth.
_STEPS_PER_USUAL_EPOCH = 150
_MOST_EPOCHS = 100


class TrainingWarning(UserWarning):
    """Something about a training run that the user should know."""


@dataclass
class Job:
    x: Tensor  # on the CPU, laid out as the networks take it
    y: Tensor
    blueprint: Blueprint
    given_threat: Threat | None
    epochs: int | None
    batch_size: int
    rate: float
    seed: int
    device: torch.device
    progress: Progress | None = None
    checkpoints: Path | None = None
    # Called before the first step, once the recipe has accepted its options.
    before_training: Callable[[], None] = lambda: None
    warnings: list[str] = field(default_factory=list)
    _networks: int = 0
    _stages: int = 0

    @property
    def classes(self) -> int:
        return self.blueprint.reader.classes

    @property
    def threat(self) -> Threat:
        if self.given_threat is None:
            raise InputError("this recipe needs a radius: give eps= (--eps)")
        return self.given_threat.to(self.device)

    def new_network(self) -> nn.Module:
        """Each call draws other weights, unless the user's architecture comes with its own."""
        self._networks += 1
        with own_process_state(self._seed(-self._networks)):
            return self.blueprint.new_network().to(self.device)

    def logits(self, network: nn.Module, x: Tensor) -> Tensor:
        return self.blueprint.reader.logits(Classifier(network, torch.float32)(x))

    def by_batch(self, compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`compute` on the device, a batch of each tensor at a time, gathered on the CPU."""
        batches = zip(*(tensor.split(self.batch_size) for tensor in tensors), strict=True)
        return torch.cat([compute(*(t.to(self.device) for t in batch)).cpu() for batch in batches])

    def fit(
        self,
        network: nn.Module,
        loss: Loss | None = None,
        tensors: Sequence[Tensor] | None = None,
        *,
        stage: str = "Training",
        usual_epochs: int = 5,
        optimiser: Callable[[float], NewOptimiser] = adam,
        carried: Mapping[str, Tensor] | None = None,
    ) -> nn.Module:
        """One stage, with its own seed and checkpoint. By default, cross-entropy on all rows."""
        if self._stages == 0:
            self.before_training()
        self._stages += 1
        tensors = tensors or (self.x, self.y)
        per_epoch = -(-len(tensors[0]) // self.batch_size)
        wanted = min(usual_epochs * _STEPS_PER_USUAL_EPOCH // per_epoch, _MOST_EPOCHS)

        def report(step: Step, value: float) -> None:
            if self.progress is not None:
                self.progress(stage, step.index + 1, step.total, value)

        fit(
            network,
            tensors,
            loss or partial(self._cross_entropy, network),
            epochs=self.epochs or max(usual_epochs, wanted),
            batch_size=self.batch_size,
            optimiser=optimiser(self.rate),
            seed=self._seed(self._stages),
            progress=report,
            checkpoint=self.checkpoints and self.checkpoints / f"{self._stages}.safetensors",
            identity=stage,  # the folder vouches for the data and the settings
            carried=carried,
        )
        return network

    def _cross_entropy(self, network: nn.Module, batch: Sequence[Tensor], step: Step) -> Tensor:
        return F.cross_entropy(self.logits(network, batch[0]), batch[1])

    def _seed(self, purpose: int) -> int:
        return int(randomness.derive(randomness.row_keys(self.seed, 1), purpose)) % (1 << 63)
