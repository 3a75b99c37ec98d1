"""The one training loop."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.files import digest
from brinkline.defences.checkpoint import Checkpoint
from brinkline.inputs.borrowing import own_process_state


@dataclass(frozen=True)
class Step:
    """Where a run stands. It is the same in a resumed run as in an unbroken one."""

    index: int  # steps done before this one
    total: int
    epoch: int
    rows: Tensor  # the batch's positions in the data, on the CPU
    seed: int  # for this step alone

    @property
    def share(self) -> float:
        """How far along the run is, above 0 and below 1."""
        return (self.index + 0.5) / self.total


Loss = Callable[[Sequence[Tensor], Step], Tensor]
NewOptimiser = Callable[[Iterable[nn.Parameter]], Optimizer]
# A factor on the optimiser's rate, or factors on its settings by name ("lr", "momentum").
Schedule = Callable[[Step], float | Mapping[str, float]]

_WARM_UP = 0.2
_SECONDS_BETWEEN_CHECKPOINTS = 20.0


def constant(step: Step) -> float:
    return 1.0


def one_cycle(step: Step) -> float:
    """Straight up to the full rate over the first fifth, and straight down to zero."""
    return min(step.share / _WARM_UP, (1 - step.share) / (1 - _WARM_UP))


def adam(rate: float, decay: float = 0.0) -> NewOptimiser:
    return partial(torch.optim.AdamW, lr=rate, weight_decay=decay, fused=True)


def fit(
    model: nn.Module,
    tensors: Sequence[Tensor],
    loss: Loss,
    *,
    epochs: int,
    batch_size: int = 128,
    optimiser: NewOptimiser | None = None,
    schedule: Schedule = one_cycle,
    seed: int = 0,
    progress: Callable[[Step, float], None] | None = None,
    checkpoint: Path | None = None,
    identity: str | None = None,
    carried: Mapping[str, Tensor] | None = None,
) -> None:
    """Train `model` in place on shuffled batches, and leave it in eval mode.

    `loss` gets the same rows of each of `tensors`, on the model's device, and returns one number.
    It may draw from torch's global generators, which are seeded anew for each step and restored
    at the end. `progress` hears of each finished step and its loss. The default optimiser is
    `adam(3e-3)`.

    With `checkpoint`, a file, a killed run carries on to the same weights, and a finished one
    returns at once. Tensors that `loss` updates in place from step to step belong in `carried`.
    A checkpoint of another run is refused. Runs are told apart by their sizes, seed, optimiser
    and `identity`, which by default is a digest of the data and the first weights.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    stepper, device, count = (optimiser or adam(3e-3))(weights), weights[0].device, len(tensors[0])
    peaks = [dict(group) for group in stepper.param_groups]
    per_epoch = -(-count // batch_size)
    total, done, saved = epochs * per_epoch, 0, None
    if checkpoint is not None:
        identity = identity or digest([*tensors, *model.state_dict().values()])
        run = repr((identity, count, epochs, batch_size, seed, stepper.defaults))
        saved = Checkpoint(checkpoint, run, model, stepper, carried or {})
        done = saved.restore()
    model.train()
    order_key, step_key = randomness.row_keys(seed, 2)
    batches: Sequence[Tensor] = ()
    saved_at = time.monotonic()
    with own_process_state(seed), torch.enable_grad():
        for index in range(done, total):
            epoch, place = divmod(index, per_epoch)
            if place == 0 or not batches:
                shuffler = torch.Generator().manual_seed(_seed(order_key, epoch))
                # Even batches: a last one of a single row would stop a batch norm.
                batches = torch.randperm(count, generator=shuffler).tensor_split(per_epoch)
            step = Step(index, total, epoch, batches[place], _seed(step_key, index))
            _seed_generators(step.seed, device)
            value = loss([tensor[step.rows].to(device) for tensor in tensors], step)
            if not value.isfinite():
                cause = "Try a lower rate" if index else "The model fails on some rows as it is"
                raise InputError(
                    f"training diverged: the loss is {value.item()} at step {index + 1} of "
                    f"{total}. {cause}"
                )
            _follow(schedule(step), stepper, peaks)
            stepper.zero_grad()
            value.backward()
            stepper.step()
            torch.clear_autocast_cache()  # or a net that uses autocast goes on with old weights
            overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if saved is not None and (overdue or index + 1 == total):
                saved.write(index + 1)
                saved_at = time.monotonic()
            if progress is not None:
                progress(step, value.item())
    stepper.zero_grad()
    model.eval()


def _seed(key: Tensor, count: int) -> int:
    return int(randomness.derive(key, count)) % (1 << 63)


def _seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _follow(
    factors: float | Mapping[str, float], stepper: Optimizer, peaks: list[dict[str, float]]
) -> None:
    named = factors if isinstance(factors, Mapping) else {"lr": factors}
    for group, peak in zip(stepper.param_groups, peaks, strict=True):
        group.update({name: peak[name] * factor for name, factor in named.items()})
