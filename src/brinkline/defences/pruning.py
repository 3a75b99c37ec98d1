"""Stochastic activation pruning (Dhillon et al. 2018)."""

import copy

import torch
from torch import Tensor, nn

from brinkline.defences.checks import read_positive
from brinkline.defences.layers import ACTIVATIONS, Kinds, layer_names

_TINY = 1e-12


class ActivationPruning(nn.Module):
    """Draws `samples` times as many units as a row has, each with a chance that follows its size.

    Units that were never drawn become zero, and the rest are scaled to keep their mean.
    """

    def __init__(self, samples: float = 1.0) -> None:
        super().__init__()
        self.samples = read_positive(samples, "samples")

    def forward(self, x: Tensor) -> Tensor:
        size = x.flatten(1).abs().to(torch.promote_types(x.dtype, torch.float32))
        # The factor keeps a lone active unit's share below 1, where the logarithm has no slope.
        minus_share = size * (-(1 - 1e-6) / size.sum(1, keepdim=True).clamp_min(_TINY))
        chance = -torch.expm1(self.samples * size.shape[1] * torch.log1p(minus_share))
        scale = (torch.rand_like(chance) < chance) / chance.clamp_min(_TINY)
        return (x * scale.reshape(x.shape)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"samples={self.samples:g}"


def prune_activations(
    network: nn.Module, samples: float = 1.0, after: Kinds = ACTIVATIONS
) -> nn.Module:
    """A copy of `network` with `ActivationPruning` after each layer of the kinds in `after`."""
    names, pruned = layer_names(network, after), copy.deepcopy(network)
    # By identity, since a shared block is reached under several names. Inner layers go first.
    places = {
        (pruned.get_submodule(parent), child): None
        for parent, _, child in (name.rpartition(".") for name in reversed(names))
    }
    for parent, child in places:
        layer = parent.get_submodule(child)
        both = nn.Sequential(layer, ActivationPruning(samples)).train(layer.training)
        setattr(parent, child, both)
    return pruned
