"""Training with noise, which randomized smoothing needs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.fitting import Step
from brinkline.training.job import Job


def noise(job: Job, *, sigma: float = 0.25) -> nn.Module:
    """Cohen et al. (2019): fresh, unclipped Gaussian noise on every row of every batch.

    The net that comes back adds no noise of its own. Certify it with the same `sigma`.
    """
    if not 0 < sigma < torch.inf:
        raise InputError("sigma must be above zero")
    network = job.new_network()

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        (x, y), generator = batch, torch.Generator(job.device).manual_seed(step.seed)
        noisy = torch.empty_like(x).normal_(0, sigma, generator=generator).add_(x)
        return F.cross_entropy(job.logits(network, noisy), y)

    return job.fit(network, loss)
