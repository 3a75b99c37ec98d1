"""Fold each batch norm into the convolution that feeds it."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_batch_norms(network: nn.Module, try_out: Callable[[nn.Module], object]) -> None:
    """In place. Wrong if a convolution's output also goes elsewhere, so check the result."""
    for convolution, norm in _adjacent_pairs(network, try_out):
        fused = fuse_conv_bn_eval(convolution, norm)
        convolution.weight, convolution.bias = fused.weight, fused.bias
        norm.forward = lambda input: input  # type: ignore[method-assign]


def _adjacent_pairs(
    network: nn.Module, try_out: Callable[[nn.Module], object]
) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Found by watching a forward pass, which works however the layers are wired."""
    layers = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in layers):
        return []
    calls: list[tuple[nn.Module, Any, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: calls.append(call)))
        try_out(network)
    uses = Counter(layer for layer, _, _ in calls)
    return [
        (first, second)
        for (first, _, output), (second, inputs, _) in pairwise(calls)
        if isinstance(first, nn.Conv2d)
        and isinstance(first.weight, nn.Parameter)
        and isinstance(second, nn.BatchNorm2d)
        and second.running_mean is not None
        and not (first.training or second.training)
        and uses[first] == uses[second] == 1
        and any(given is output for given in inputs)
    ]
