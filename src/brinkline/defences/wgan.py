"""A Wasserstein GAN with a gradient penalty (Gulrajani et al. 2017)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.checks import read_images, read_positive
from brinkline.inputs.arguments import read_count
from brinkline.inputs.borrowing import first_weight, own_process_state

_PENALTY = 10
_CRITIC_STEPS = 5
_BETAS = (0.5, 0.9)


class Generator(nn.Module):
    """A dense net from `latents` normal numbers to an image of `shape`, in 0..1."""

    def __init__(
        self, shape: Sequence[int], latents: int = 32, widths: Sequence[int] = (256, 512)
    ) -> None:
        super().__init__()
        self.shape = tuple(read_count(side, "each entry of shape") for side in shape)
        self.latents = read_count(latents, "latents")
        self.layers = _dense(self.latents, *widths, math.prod(self.shape))

    def forward(self, z: Tensor) -> Tensor:
        return torch.sigmoid(self.layers(z)).view(len(z), *self.shape)


def train_wgan(
    generator: nn.Module,
    images: Any,
    *,
    latents: int | None = None,
    critic: nn.Module | None = None,
    steps: int = 3000,
    batch_size: int = 64,
    rate: float = 1e-3,
    seed: int = 0,
) -> nn.Module:
    """Train `generator` in place, and return it in eval mode.

    The critic is a dense net unless one is given. It takes five steps to each of the generator's,
    and both rates fall linearly to zero.
    """
    real, size = read_images(images), read_latents(generator, latents)
    steps, batch_size = read_count(steps, "steps"), read_count(batch_size, "batch_size")
    rate, weight = read_positive(rate, "rate"), first_weight(generator)
    if weight is None:
        raise InputError("the generator has no weights to train")

    def fakes(rows: int) -> Tensor:
        made: Tensor = generator(torch.randn(rows, size, dtype=weight.dtype, device=weight.device))
        return made

    with own_process_state(read_count(seed, "seed", least=0)), torch.enable_grad():
        check_generated(fakes(2), real)
        if critic is None:
            critic = nn.Sequential(nn.Flatten(), _dense(real[0].numel(), 256, 256, 1)).to(weight)
        for_generator, for_critic = (
            torch.optim.Adam(net.train().parameters(), rate, _BETAS, fused=True)
            for net in (generator, critic)
        )
        for step in range(steps):
            now = rate * (1 - step / steps)
            with torch.no_grad():
                batches = fakes(_CRITIC_STEPS * batch_size).split(batch_size)
            for fake in batches:
                sample = real[torch.randint(len(real), (batch_size,))].to(weight)
                _step(for_critic, critic_loss(critic, sample, fake), now)
            _step(for_generator, -critic(fakes(batch_size)).mean(), now)
    return generator.eval()


def critic_loss(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """Minus the Wasserstein estimate, plus a penalty on slopes other than 1 between the two."""
    between = torch.lerp(real, fake, torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (torch.linalg.vector_norm(slope.flatten(1), dim=1) - 1).square().mean()
    of_fake, of_real = critic(torch.cat([fake, real])).chunk(2)
    loss: Tensor = of_fake.mean() - of_real.mean() + _PENALTY * penalty
    return loss


def read_latents(generator: nn.Module, latents: int | None) -> int:
    size = getattr(generator, "latents", None) if latents is None else latents
    return read_count(size, "latents, the size of the generator's input,")


def check_generated(made: Tensor, images: Tensor) -> None:
    if made.shape[1:] != images.shape[1:]:
        raise InputError(
            f"the generator makes images of shape {tuple(made.shape[1:])}, "
            f"not {tuple(images.shape[1:])}"
        )


def _step(optimiser: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    (group,) = optimiser.param_groups
    group["lr"] = rate
    loss.backward(inputs=[weight for weight in group["params"] if weight.requires_grad])
    optimiser.step()
    optimiser.zero_grad()


def _dense(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(read_count(width, "each width") for width in widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
