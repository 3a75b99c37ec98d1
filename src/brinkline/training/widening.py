"""Many trained nets of one shape to one wide net, which runs them as a single computation.

Each tensor holds the members' channels one after another. The first layer with weights sees the
shared input, and every later one is grouped.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.defences.members import GroupedLinear, InTurn
from brinkline.training.architectures import Standardise

# These hold no weights and never mix channels.
_PER_CHANNEL = {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Identity}
_PER_CHANNEL |= {nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Dropout2d}


@torch.no_grad()
def widened(ensemble: InTurn, sample: Tensor) -> nn.Module:
    """The wide net, or `ensemble` itself if a layer of its members has no wide form."""
    expected = ensemble.eval()(sample)
    stacks = [list(_layers(member)) for member in ensemble.members]
    if len({tuple(map(repr, stack)) for stack in stacks}) > 1:
        return ensemble
    net, shared, hidden = nn.Sequential().eval(), True, sample.clone()
    for layers in zip(*stacks, strict=True):
        layer = _wide_layer(layers, shared, hidden.ndim)
        if layer is None:
            return ensemble
        shared &= not isinstance(layer, nn.Conv2d | nn.Linear)
        hidden = net.append(layer.eval())[-1](hidden)
    # Hooks may change what a layer computes.
    same = hidden.numel() == expected.numel() and torch.allclose(
        hidden.view_as(expected), expected, atol=1e-4 * float(expected.abs().max())
    )
    return net.append(nn.Unflatten(1, tuple(expected.shape[1:]))).eval() if same else ensemble


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for part in module:
            yield from _layers(part)
    else:
        yield module


def _wide_layer(layers: Sequence[Any], shared: bool, dimensions: int) -> nn.Module | None:
    first, kind, count = layers[0], type(layers[0]), len(layers)
    flattens = kind is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1)
    if kind in _PER_CHANNEL or flattens or (kind is Standardise and shared):
        return copy.deepcopy(first)  # type: ignore[no-any-return]
    if kind is nn.Conv2d and dimensions == 4:
        copies = 1 if shared else count
        sizes = {"in_channels": copies, "groups": copies, "out_channels": count}
        return _joined(layers, **sizes)
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and not shared:
        return _joined(layers, num_features=count)
    if kind is nn.Linear and dimensions == 2:
        return _joined(layers, out_features=count) if shared else _grouped(layers)
    return None


def _joined(layers: Sequence[nn.Module], **factors: int) -> nn.Module:
    """The layers' tensors end to end, in a layer whose sizes are larger by `factors`."""
    wide = copy.deepcopy(layers[0])
    for name, factor in factors.items():
        setattr(wide, name, getattr(wide, name) * factor)
    for name, tensor in (*wide.named_parameters(), *wide.named_buffers()):
        if tensor.ndim:
            tensor.data = torch.cat([getattr(layer, name) for layer in layers])
    return wide


def _grouped(layers: Sequence[nn.Linear]) -> nn.Module:
    first = layers[0]
    wide = GroupedLinear(len(layers), first.in_features, first.out_features).to(first.weight)
    wide.weight.copy_(torch.stack([layer.weight.T for layer in layers]))
    if first.bias is not None:
        wide.bias.copy_(torch.stack([layer.bias[None] for layer in layers]))
    return wide
