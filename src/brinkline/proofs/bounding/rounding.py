"""How far the model's own float32 scores may be from those of exact arithmetic."""

import torch
from torch import Tensor

from brinkline.inputs.outputs import Form
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.graphs.activations import RELU
from brinkline.proofs.reading.network import Network

_UNIT = torch.finfo(torch.float32).eps
_SAFETY = 8


def allowances(network: Network, bounds: Bounds, scores: Tensor) -> Tensor:
    """For each row and logit. `scores` are the model's own on the clean rows."""
    seen = (network.scores(bounds.centre[-1]) - scores).abs().amax(1, keepdim=True)
    # A softmax or a sigmoid rounds logits that are this close to one number.
    floor = _UNIT if network.heads or network.reader.form is Form.ONE_PROBABILITY else 0
    return _score_noise(bounds) + _SAFETY * (seen + floor)


def _score_noise(bounds: Bounds) -> Tensor:
    """Per row and score, a generous estimate that holds over the whole region.

    Each sum errs by one unit in the last place of the total size of its terms, so cancellation
    is seen. Errors travel on as independent ones do. The worst case, in which they all pull one
    way, is orders of magnitude larger and would leave little to certify.
    """
    sizes = [
        torch.maximum(-low, high) for low, high in zip(bounds.lower, bounds.upper, strict=True)
    ]
    limits = torch.finfo(torch.float32)
    variances = [(_UNIT * sizes[0]).square()]
    for at, node in enumerate(bounds.graph.nodes[1:], 1):
        if node.activation is RELU:
            variance = variances[node.sources[0]]
            is_off = bounds.upper[node.sources[0]] < -_SAFETY * variance.sqrt()
            variance = variance * ~is_off
        elif node.activation:
            variance = variances[node.sources[0]] + (2 * _UNIT * sizes[at]).square()
        elif node.larger_of:
            variance = torch.maximum(*(variances[source] for source in node.larger_of))
        else:
            terms = node.linear(sizes, lambda each: each.absolute)
            terms = terms if node.bias is None else terms + node.bias.abs()
            own = _UNIT * terms + limits.tiny  # what underflows, a later layer may magnify
            variance = node.linear(variances, lambda each: each.squared) + own.square()
        variances.append(variance)
    stays_finite = torch.stack([size.amax(1) for size in sizes]).amax(0) < limits.max
    return (_SAFETY * variances[-1].sqrt() + limits.tiny).where(stays_finite[:, None], torch.inf)
