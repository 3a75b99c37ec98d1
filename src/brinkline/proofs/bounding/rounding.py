"""How far the model's own float32 scores may be from those of exact arithmetic."""

import torch
from torch import Tensor

from brinkline.inputs.outputs import Form
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.bounding.precision import coarse_products
from brinkline.proofs.graphs.activations import RELU
from brinkline.proofs.reading.network import Network

_UNIT = torch.finfo(torch.float32).eps
_SAFETY = 8


def allowances(network: Network, bounds: Bounds, scores: Tensor) -> Tensor:
    """For each row and logit. `scores` are the model's own on the clean rows."""
    seen = (network.scores(bounds.centre[-1]) - scores).abs().amax(1, keepdim=True)
    return _score_noise(bounds) + _SAFETY * (seen + _resolution(network))


def _resolution(network: Network) -> float:
    """A softmax or a sigmoid rounds logits that are this close to one number."""
    form, classes = network.reader.form, network.graph.nodes[-1].size
    squashes = max(len(network.heads) - (form is Form.LABELS), form is Form.ONE_PROBABILITY)
    # A softmax shrinks a lead by up to the number of classes, before the next one sees it.
    return _UNIT * classes ** (squashes - 1) if squashes else 0


def _score_noise(bounds: Bounds) -> Tensor:
    """Per row and score, a generous estimate that holds over the whole region.

    Each sum errs by one unit in the last place of the total size of its terms, so cancellation
    is seen. Errors travel on as independent ones do. The worst case, in which they all pull one
    way, is orders of magnitude larger and would leave little to certify. It is allowed for where
    it is natural: in a sum whose weights have one sign, since equal terms all round alike.
    """
    sizes = [
        torch.maximum(-low, high) for low, high in zip(bounds.lower, bounds.upper, strict=True)
    ]
    limits, coarse = torch.finfo(torch.float32), coarse_products(sizes[0].device)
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
            lean, cut = bounds.graph.leans[at], max(coarse.get(type(m), 0) for m in node.maps)
            share = _UNIT * (1 + node.fan_in * lean.square() / (4 * _SAFETY)) + cut * lean
            own = share * terms + limits.tiny  # what underflows, a later layer may magnify
            given = {
                s: variances[s].addcmul(sizes[s], sizes[s], value=2 * cut**2) for s in node.sources
            }
            variance = node.linear(given, lambda each: each.squared) + own.square()
        variances.append(variance)
    stays_finite = torch.stack([size.amax(1) for size in sizes]).amax(0) < limits.max
    return (_SAFETY * variances[-1].sqrt() + limits.tiny).where(stays_finite[:, None], torch.inf)
