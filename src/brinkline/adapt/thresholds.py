"""Give comparisons and whole numbers a smooth twin, whose gradient later operations inherit."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.adapt.arguments import map_tensors, tensors_in
from brinkline.core.graft import graft

_ABOVE = {"gt", "ge", "__gt__", "__ge__", "greater", "greater_equal"}
_BELOW = {"lt", "le", "__lt__", "__le__", "less", "less_equal"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "byte", "float", "double", "half"}
_CASTS |= {"_to_copy"}
_CHOICES = {"argmax": 1, "argmin": -1}
_STEPS = {*_ABOVE, *_BELOW, *_CASTS, *_CHOICES}
_WIDTH = 0.15  # of a smoothed step, as a share of the mean distance to the threshold
_TEMPERATURE = 2  # of a smoothed choice, as a share of the spread of its scores
_HARD_VOTE = 0.1


class Thresholds:
    def __init__(self, smooths: bool, classes: int) -> None:
        self.smooths, self.classes = smooths, classes
        self.met = 0
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}
        # For the index of a largest or smallest score: each index's soft share, in the last axis.
        self.shares: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        if not isinstance(output, Tensor) or (output.is_floating_point() and not self.twins):
            return output
        tensors = tensors_in((args, kwargs))
        inherits = any(id(tensor) in self.twins for tensor in tensors)
        name = getattr(func, "__name__", "").partition(".")[0]  # exported ones end in an overload
        steps = not output.is_floating_point() and name in _STEPS
        begins = steps and any(tensor.requires_grad for tensor in tensors)
        self.met += begins
        if self.smooths and begins and name in _CHOICES:
            self._choose(name, args, kwargs, output)
            return output
        if name == "one_hot" and id(args[0]) in self.shares:
            shares = self.shares[id(args[0])][1]
            shares = F.pad(shares, (0, output.shape[-1] - shares.shape[-1]))
            if output.shape[-1] == self.classes:
                # A count of votes moves in whole steps, so no search could see its progress.
                return shares.lerp(output.to(shares.dtype), _HARD_VOTE)
            self.twins[id(output)] = (output, graft(output.to(shares.dtype), shares))
            return output
        if not (self.smooths and (begins or inherits)) or any(output is t for t in tensors):
            return output
        # An operation that cannot take fractions, such as indexing, ends the twin's line.
        with suppress(RuntimeError, TypeError, IndexError):
            twin = _smooth(name, func, map_tensors(self._twin, args), kwargs, output)
            if twin.requires_grad and twin.shape == output.shape:
                if output.is_floating_point():
                    return graft(output, twin.to(output.dtype))
                self.twins[id(output)] = (output, graft(output.to(twin.dtype), twin))
        return output

    def _choose(self, name: str, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        if dim is not None and output.ndim < args[0].ndim and args[0].shape[dim] > 1:
            scores = _CHOICES[name] * args[0].movedim(dim, -1)
            spread = scores.detach().std(-1, keepdim=True).nan_to_num().clamp_min(1e-20)
            self.shares[id(output)] = (output, (scores / (_TEMPERATURE * spread)).softmax(-1))

    def _twin(self, tensor: Tensor) -> Tensor:
        return self.twins.get(id(tensor), (tensor, tensor))[1]


def _smooth(name: str, func: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    twin: Tensor
    if name in _ABOVE | _BELOW:
        beyond = args[0] - args[1] if name in _ABOVE else args[1] - args[0]
        size = beyond.detach().abs().mean(list(range(1, beyond.ndim)), keepdim=True)
        twin = torch.sigmoid(beyond / (_WIDTH * size).clamp_min(1e-20))
    elif name in _CASTS:
        twin = args[0].to(output.device)
    elif name == "where":
        twin = args[0] * args[1] + (1 - args[0]) * args[2]
    elif name == "one_hot":
        levels = torch.arange(output.shape[-1], device=output.device)
        twin = (-(args[0][..., None] - levels).square()).softmax(-1)
    else:
        twin = func(*args, **kwargs)
    return twin
