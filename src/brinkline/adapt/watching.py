"""Visit the tensors of a forward pass as they are used, and swap them if need be.

A tensor is met when something first uses it, not when it is made. That way it does not matter
whether it came from an operation, a custom autograd function, TorchScript or NumPy.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from brinkline.adapt.thresholds import Thresholds

# The shape for one row, and how many tensors of that shape came before. It holds from batch to
# batch. The shape begins with the number of entries per row, since some nets fold crops or
# patches into the batch.
Place = tuple[tuple[int, ...], int]
Visit = Callable[[Place, Tensor], Tensor]

_LEAVE_TORCH = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist}
_LEAVE_TORCH |= {Tensor.item, Tensor.__float__, Tensor.__int__}
_READ_NO_VALUES = {Tensor.size, Tensor.dim, Tensor.__len__, Tensor.numel, Tensor.stride}


class Event(Enum):
    OPERATION = auto()
    THRESHOLD = auto()  # a comparison, or a cast to whole numbers, of values with a history
    NO_GRAD = auto()  # an operation on such values with gradients turned off


class Watcher:
    def __init__(self, x: Tensor, visit: Visit) -> None:
        self.rows, self.visit = len(x), visit
        self.counts: Counter[tuple[int, ...]] = Counter()
        # Holding each original keeps its id from being reused.
        self.met: dict[int, tuple[Tensor, Tensor, int]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor to use in place of this one."""
        original = tensor
        if id(tensor) in self.met:
            _, tensor, version = self.met[id(tensor)]
            if tensor._version == version:
                return tensor
        elif not self._holds_rows(tensor):
            return tensor
        shape = (len(tensor) // self.rows, *tensor.shape[1:])
        self.counts[shape] += 1
        with torch.inference_mode(False), torch.enable_grad():
            tensor = tensor.clone() if tensor.is_inference() else tensor
            swapped = self.visit((shape, self.counts[shape] - 1), tensor)
        for alias in (original, swapped):
            self.met[id(alias)] = (alias, swapped, swapped._version)
        return swapped

    def _holds_rows(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
            return False
        return tensor.ndim > 1 and len(tensor) > 0 and len(tensor) % self.rows == 0


@dataclass
class Operations:
    """Watches every torch operation, so it sees inline code. It also overrules `no_grad`."""

    smooths_thresholds: bool = False
    observer: Callable[[Event, Any], None] | None = None  # also told the operation's output
    met_thresholds: bool = field(default=False, init=False)

    @contextmanager
    def watch(self, watcher: Watcher) -> Iterator[None]:
        thresholds = Thresholds(self.smooths_thresholds)
        with _EveryOperation(watcher, thresholds, self.observer):
            yield
        self.met_thresholds |= thresholds.met > 0


@dataclass
class Submodules:
    """Watches only what submodules are given, and leaves their insides, such as loops, alone."""

    network: nn.Module

    @contextmanager
    def watch(self, watcher: Watcher) -> Iterator[None]:
        called: set[nn.Module] = set()

        def before(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
            if module in called or not torch.is_grad_enabled():
                return None
            called.add(module)
            return tree_map_only(Tensor, watcher, inputs)

        with ExitStack() as hooks:
            for module in self.network.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(before))
            yield


class _EveryOperation(TorchFunctionMode):
    def __init__(
        self,
        watcher: Watcher,
        thresholds: Thresholds,
        observer: Callable[[Event, Any], None] | None,
    ) -> None:
        super().__init__()
        self.watcher, self.thresholds = watcher, thresholds
        self.observe = observer or (lambda event, output: None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LEAVE_TORCH:
            self.observe(Event.OPERATION, None)
            return func(self.watcher(args[0]).detach(), *args[1:], **kwargs)
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs)))
        if is_attribute or func in _READ_NO_VALUES or not tensors:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self.watcher, (args, kwargs))
        was_off, thresholds_before = not torch.is_grad_enabled(), self.thresholds.met
        with torch.inference_mode(False), torch.set_grad_enabled("out" not in kwargs):
            output = self.thresholds.call(func, args, kwargs)
            self.observe(Event.OPERATION, output)
            if self.thresholds.met > thresholds_before:
                self.observe(Event.THRESHOLD, output)
            if was_off and isinstance(output, Tensor) and output.requires_grad:
                self.observe(Event.NO_GRAD, output)
                # A custom autograd function overwrites its output's history. A copy keeps the
                # true derivative of its forward pass, for a bridge to start from.
                self.watcher(output.clone())
        return output
