"""The ONNX operators that move values about, and those that compute shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def ints(values: Any) -> list[int]:
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    """`pads` holds each axis's start, and then each axis's end."""
    widths = ints(pads)
    dims = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints(axes)]
    sides = {dim: widths[place :: len(dims)] for place, dim in enumerate(dims)}
    first = min((dim for dim, both in sides.items() if any(both)), default=None)
    if first is None:
        return x
    if mode != "constant":
        first = min(first, 2)  # torch wants every spatial dimension named
    last_first = [width for dim in range(first, x.ndim)[::-1] for width in sides.get(dim, (0, 0))]
    if mode != "constant":
        return F.pad(x, last_first, _PAD_MODES[mode])
    return F.pad(x, last_first, value=0.0 if value is None else float(value))


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[dim] for dim, n in enumerate(ints(shape))])


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(ints(axes))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    dims = ints(axes)
    for dim in sorted(dim % (x.ndim + len(dims)) for dim in dims):
        x = x.unsqueeze(dim)
    return x


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = ints(starts), ints(ends)
    axes = range(len(starts)) if axes is None else ints(axes)
    steps = [1] * len(starts) if steps is None else ints(steps)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step > 0:
            x = x[(*[slice(None)] * (axis % x.ndim), slice(taken.start, taken.stop, step))]
        else:
            x = x.index_select(axis, torch.tensor(taken, dtype=torch.int64, device=x.device))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(ints(split), axis)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.flatten() % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(1, dtype=torch.float32) if value is None else value
    return torch.full(ints(shape), value.item(), dtype=value.dtype, device=shape.device)


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    ends = start.item(), limit.item(), delta.item()
    return torch.arange(*ends, dtype=start.dtype, device=start.device)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    blocks: Tensor = F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return blocks.transpose(1, 2).flatten(1, 2)


# After their first input, these take only sizes, which are read in Python.
TAKE_SIZES = {
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Split",
    "Slice",
    "Pad",
    "Expand",
    "Tile",
    "Resize",
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "Shape": lambda x, start=0, end=None: torch.tensor(
        x.shape[start:end], dtype=torch.int64, device=x.device
    ),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": pad,
    "Gather": _gather,
    "GatherND": lambda x, indices: x[indices.unbind(-1)],
    "ScatterND": lambda x, indices, updates: x.index_put(indices.unbind(-1), updates),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, ints(shape))),
    "Tile": lambda x, repeats: x.repeat(ints(repeats)),
    "ConstantOfShape": _filled,
    "Range": _range,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
