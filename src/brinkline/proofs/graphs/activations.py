"""The two functions that are not linear, and the lines that enclose them over a range."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_TANGENTS = 12


@dataclass(frozen=True)
class Line:
    slope: Tensor
    offset: Tensor


@dataclass(frozen=True)
class Activation:
    """A rising function with a slope of at most 1."""

    apply: Callable[[Tensor], Tensor]
    bends: Callable[[Tensor, Tensor], Tensor]  # whether it is not linear over a range
    lines: Callable[[Tensor, Tensor], tuple[Line, Line]]  # below it and above it


def _spans_zero(lower: Tensor, upper: Tensor) -> Tensor:
    return (lower < 0) & (upper > 0)


def _relu_lines(lower: Tensor, upper: Tensor) -> tuple[Line, Line]:
    """The chord above; below, whichever of the two pieces is the longer."""
    lower, upper = lower.clamp_max(0), upper.clamp_min(0)
    chord = upper / (upper - lower).clamp_min_(torch.finfo(upper.dtype).tiny)
    return Line(chord.round(), torch.zeros_like(chord)), Line(chord, -chord * lower)


def _tanh_lines(lower: Tensor, upper: Tensor) -> tuple[Line, Line]:
    mirrored = _below_tanh(-upper, -lower)
    return _below_tanh(lower, upper), Line(mirrored.slope, -mirrored.offset)


def _below_tanh(lower: Tensor, upper: Tensor) -> Line:
    """Of the chord's slope and some tangents', the line that is highest in mid-range.

    Each offset is the exact minimum of tanh(z) - slope * z, so every slope is sound.
    """
    middle, tiny = (lower + upper) / 2, torch.finfo(lower.dtype).tiny
    shares = torch.linspace(0, 1, _TANGENTS).to(lower).view(-1, *[1] * lower.ndim)
    touches = torch.lerp(lower.clamp(-4, 0), middle.clamp_max(0), shares)
    chord = (upper.tanh() - lower.tanh()) / (upper - lower).clamp_min(tiny)
    slope = torch.cat([chord[None], touches.cosh().pow(-2)]).clamp_(tiny, 1)
    turn = (-slope.rsqrt().acosh()).clamp(lower, upper)  # the only local minimum
    offset = torch.minimum(turn.tanh() - slope * turn, upper.tanh() - slope * upper)
    best = (offset + slope * middle).argmax(0, keepdim=True)
    return Line(slope.gather(0, best)[0], offset.gather(0, best)[0])


RELU = Activation(torch.relu, _spans_zero, _relu_lines)
TANH = Activation(torch.tanh, torch.lt, _tanh_lines)
