"""Fold a layer into its neighbour: batch norms into convolutions, flattening into dense layers."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_WATCHED = (nn.Conv2d, nn.BatchNorm2d, nn.Flatten, nn.Linear)


def fold_layers(network: nn.Module, try_out: Callable[[nn.Module], object]) -> None:
    """In place. Wrong if the first layer's output also goes elsewhere, so check the result."""
    for first, given, second in _adjacent_pairs(network, try_out):
        if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
            _fold_batch_norm(first, second)
        elif isinstance(first, nn.Flatten) and isinstance(second, nn.Linear):
            _fold_flattening(first, given, second)


def _fold_batch_norm(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    if isinstance(convolution.weight, nn.Parameter) and norm.running_mean is not None:
        fused = fuse_conv_bn_eval(convolution, norm)
        convolution.weight, convolution.bias = fused.weight, fused.bias
        norm.forward = lambda input: input  # type: ignore[method-assign]


def _fold_flattening(flatten: nn.Flatten, given: Tensor, dense: nn.Linear) -> None:
    """Reorder the weights once, where flattening would reorder the features on every pass."""
    if (
        isinstance(dense.weight, nn.Parameter)
        and (flatten.start_dim, flatten.end_dim, given.ndim) == (1, -1, 4)
        and given.is_contiguous(memory_format=torch.channels_last)
        and not given.is_contiguous()
    ):
        dense.weight.data = _by_pixel(dense.weight.data.unflatten(1, given.shape[1:]))
        flatten.forward = _by_pixel  # type: ignore[method-assign]


def _by_pixel(input: Tensor) -> Tensor:
    return input.movedim(1, -1).flatten(1)


def _adjacent_pairs(
    network: nn.Module, try_out: Callable[[nn.Module], object]
) -> list[tuple[nn.Module, Tensor, nn.Module]]:
    """A layer, its input, and the layer it feeds: found by watching, however they are wired."""
    layers = [layer for layer in network.modules() if type(layer) in _WATCHED]
    kinds = set(map(type, layers))
    if nn.Conv2d not in kinds or not kinds & {nn.BatchNorm2d, nn.Flatten}:
        return []
    calls: list[tuple[nn.Module, Any, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: calls.append(call)))
        try_out(network)
    uses = Counter(layer for layer, _, _ in calls)
    return [
        (first, given[0], second)
        for (first, given, output), (second, inputs, _) in pairwise(calls)
        if given
        and not (first.training or second.training)
        and uses[first] == uses[second] == 1
        and any(passed is output for passed in inputs)
    ]
