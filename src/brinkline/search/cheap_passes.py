"""A copy of the user's network that computes the same function in less time.

Every choice here follows from the network's shape and none from a clock, so that two runs with
one seed agree.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.model import Model
from brinkline.search.first_layer import speed_up_backward
from brinkline.search.folding import fold_layers

_CPU_BATCH_BYTES = 12 << 20  # about what stays in a processor's last cache
_CPU_MOST_BYTES = 512 << 20
_CPU_BATCH_ROWS = (16, 512)  # with fewer, each call's fixed cost shows
_GPU_MOST_ROWS = 4096


def faster_copies(
    network: Callable[..., Any], try_out: Callable[[nn.Module], object]
) -> Iterator[nn.Module]:
    """Candidates, the fastest first, for the caller to check. `try_out` runs one on a sample."""
    if not isinstance(network, nn.Module):
        return
    for folds, channels_last in ((True, True), (True, False), (False, True), (False, False)):
        try:
            twin = _deep_copy(network).requires_grad_(False)
        except Exception:  # modules may hold anything, such as locks and open files
            return
        for tensor in (*twin.parameters(), *twin.buffers()):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()  # half-precision gradients underflow
        convolutions = [layer for layer in twin.modules() if type(layer) is nn.Conv2d]
        for layer in convolutions if channels_last else ():
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
        if folds:
            fold_layers(twin, try_out)
        for layer in convolutions:
            speed_up_backward(layer)
        for dense in [layer for layer in twin.modules() if type(layer) is nn.Linear][-1:]:
            _exempt_from_autocast(dense)
        yield twin


def _deep_copy(network: nn.Module) -> nn.Module:
    """Left alone, `deepcopy` spends most of its time on each module's empty tables of hooks."""
    empty_copies = {
        id(table): type(table)()
        for module in network.modules()
        for table in vars(module).values()
        if type(table) in (dict, OrderedDict, set) and not table
    }
    return copy.deepcopy(network, empty_copies)


def _exempt_from_autocast(dense: nn.Linear) -> None:
    """Logits in bfloat16 would have three digits, which is most of a rough pass's error."""
    stock, dtype = dense.forward, dense.weight.dtype

    def forward(input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return stock(input)
        with torch.autocast("cpu", enabled=False):
            return stock(input.to(dtype))

    dense.forward = forward  # type: ignore[method-assign]


def fitting_batch_size(model: Model, row: Tensor) -> int:
    """From the memory that a backward pass keeps for each row."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        model(row.clone().requires_grad_(model.differentiable))
    row_bytes = sum(kept.values()) + 3 * row.nbytes
    if row.is_cuda:
        budget = torch.cuda.get_device_properties(row.device).total_memory // 8
        return max(1, min(int(budget) // row_bytes, _GPU_MOST_ROWS))
    least, most = _CPU_BATCH_ROWS
    return max(
        1, min(max(_CPU_BATCH_BYTES // row_bytes, least), most, _CPU_MOST_BYTES // row_bytes)
    )


def keep_freed_memory() -> None:
    """Spare each step the page faults of getting its activations back from the system.

    glibc keeps up to twice the largest block that was ever freed, for blocks up to 32 MiB: see
    M_MMAP_THRESHOLD in mallopt(3). Elsewhere this does nothing.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
