"""Give comparisons and whole numbers a smooth twin, whose gradient later operations inherit."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from brinkline.core.graft import graft

_ABOVE = {"gt", "ge", "__gt__", "__ge__", "greater", "greater_equal"}
_BELOW = {"lt", "le", "__lt__", "__le__", "less", "less_equal"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "byte", "float", "double", "half"}
_WIDTH = 0.15  # of a smoothed step, as a share of the mean distance to the threshold


class Thresholds:
    def __init__(self, smooths: bool) -> None:
        self.smooths = smooths
        self.met = False
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        if not isinstance(output, Tensor):
            return output
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        inherits = any(id(tensor) in self.twins for tensor in tensors)
        name = getattr(func, "__name__", "")
        steps = not output.is_floating_point() and name in _ABOVE | _BELOW | _CASTS
        begins = steps and any(tensor.requires_grad for tensor in tensors)
        self.met |= begins
        if not (self.smooths and (begins or inherits)) or any(output is t for t in tensors):
            return output
        # An operation that cannot take fractions, such as indexing, ends the twin's line.
        with suppress(RuntimeError, TypeError, IndexError):
            twin = _smooth(name, func, tree_map_only(Tensor, self._twin, args), kwargs, output)
            if twin.requires_grad and twin.shape == output.shape:
                if output.is_floating_point():
                    return graft(output, twin.to(output.dtype))
                self.twins[id(output)] = (output, graft(output.to(twin.dtype), twin))
        return output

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
    elif func is F.one_hot:
        levels = torch.arange(output.shape[-1], device=output.device)
        twin = (-(args[0][..., None] - levels).square()).softmax(-1)
    else:
        twin = func(*args, **kwargs)
    return twin
