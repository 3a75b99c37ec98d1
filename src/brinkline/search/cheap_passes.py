"""A copy of the user's network that computes the same function in less time.

Every choice here follows from the network's shape and none from a clock, so that two runs with
one seed agree.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.model import Model
from brinkline.search.strided import speed_up_backward

_CPU_BATCH_BYTES = 24 << 20  # about what stays in a processor's last cache
_CPU_BATCH_ROWS = (4, 512)
_GPU_BATCH_ROWS = (4, 4096)


def faster_copies(network: Callable[..., Any]) -> Iterator[nn.Module]:
    """Candidates, the fastest first. The caller checks each against the original."""
    if not isinstance(network, nn.Module):
        return
    for memory_format in (torch.channels_last, torch.contiguous_format):
        try:
            twin = copy.deepcopy(network).requires_grad_(False)
        except Exception:  # modules may hold anything, such as locks and open files
            return
        for tensor in (*twin.parameters(), *twin.buffers()):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()  # half-precision gradients underflow
        for layer in twin.modules():
            if type(layer) is nn.Conv2d:
                layer.weight.data = layer.weight.data.to(memory_format=memory_format)
                speed_up_backward(layer)
        yield twin


def fitting_batch_size(model: Model, row: Tensor) -> int:
    """From the memory that a backward pass keeps for each row."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        model(row.clone().requires_grad_(model.differentiable))
    # The search's own state is about eight arrays the size of a row.
    row_bytes = sum(kept.values()) + 8 * row.nbytes
    if row.is_cuda:
        budget = torch.cuda.get_device_properties(row.device).total_memory // 8
        least, most = _GPU_BATCH_ROWS
    else:
        budget, (least, most) = _CPU_BATCH_BYTES, _CPU_BATCH_ROWS
    return min(max(int(budget // row_bytes), least), most)
