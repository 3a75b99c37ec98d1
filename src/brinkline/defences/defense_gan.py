"""Defense-GAN (Samangouei et al. 2018)."""

import torch
from torch import Tensor, nn

from brinkline.defences.checks import check_batch, read_positive
from brinkline.defences.wgan import check_generated, read_latents
from brinkline.inputs.arguments import read_count

_MOMENTUM = 0.7
_CHUNK_STARTS = 1024


class DefenseGAN(nn.Module):
    """Replaces an image with the nearest one that descent finds in a generator's range."""

    def __init__(
        self,
        generator: nn.Module,
        latents: int | None = None,
        *,
        starts: int = 10,
        steps: int = 200,
        rate: float = 10.0,
    ) -> None:
        super().__init__()
        self.generator, self.latents = generator, read_latents(generator, latents)
        self.starts, self.steps = read_count(starts, "starts"), read_count(steps, "steps")
        self.rate = read_positive(rate, "rate")

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            nearest: Tensor = self.generator(self.encode(x))
        return nearest

    def encode(self, x: Tensor) -> Tensor:
        """For each image, the latents with the least squared error over the random starts."""
        check_batch(x)
        # The descent needs autograd, whatever mode the caller is in.
        with torch.inference_mode(False), torch.enable_grad():
            chunks = x.detach().split(max(1, _CHUNK_STARTS // self.starts))
            return torch.cat([self._descend(chunk) for chunk in chunks])

    def _descend(self, x: Tensor) -> Tensor:
        wanted = x.repeat_interleave(self.starts, 0)
        z = torch.randn(len(wanted), self.latents, dtype=x.dtype, device=x.device)
        velocity, values = torch.zeros_like(z), x.shape[1:].numel()
        for _ in range(self.steps):
            made = self.generator(z.requires_grad_())
            check_generated(made, x)
            (slope,) = torch.autograd.grad(made, z, made.detach() - wanted)
            velocity = torch.add(slope, velocity, alpha=_MOMENTUM)
            z = torch.add(z.detach(), velocity, alpha=-2 * self.rate / values)  # of the mean error
        with torch.no_grad():
            error = (self.generator(z) - wanted).square().flatten(1).sum(1)
        best = error.view(len(x), self.starts).argmin(1)
        return z.view(len(x), self.starts, self.latents)[torch.arange(len(x)), best]

    def extra_repr(self) -> str:
        return f"starts={self.starts}, steps={self.steps}, rate={self.rate:g}"
