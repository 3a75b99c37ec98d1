"""Visit the tensors of a forward pass as they are used, and swap them if need be.

A tensor is met when something first uses it, not when it is made. That way it does not matter
whether it came from an operation, a custom autograd function, TorchScript or NumPy.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from brinkline.adapt.arguments import map_tensors, tensors_in
from brinkline.adapt.checkpoints import leave_checkpoint
from brinkline.adapt.thresholds import Thresholds

# The shape for one row, and how many tensors of that shape came before. It holds from batch to
# batch. The shape begins with the number of entries per row, since some nets fold crops or
# patches into the batch.
Place = tuple[tuple[int, ...], int]
Visit = Callable[[Place, Tensor], Tensor]
# Told of each tensor that is shaped like some of the batch's rows, and of how many.
OnPiece = Callable[[Tensor, int], None]

_LEAVE_TORCH = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist}
_LEAVE_TORCH |= {Tensor.item, Tensor.__float__, Tensor.__int__}
_READ_NO_VALUES = {Tensor.size, Tensor.dim, Tensor.__len__, Tensor.numel, Tensor.stride}
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]  # detaches, as an operation would


class Event(Enum):
    OPERATION = auto()
    THRESHOLD = auto()  # a comparison, or a cast to whole numbers, of values with a history
    NO_GRAD = auto()  # an operation on such values with gradients turned off
    CUSTOM_BACKWARD = auto()


class Watcher:
    def __init__(self, x: Tensor, classes: int, visit: Visit, on_piece: OnPiece | None) -> None:
        self.rows, self.row_shape, self.classes = len(x), x.shape[1:], classes
        self.visit, self.on_piece = visit, on_piece
        self.prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self.counts: Counter[tuple[int, ...]] = Counter()
        # Holding each original keeps its id from being reused.
        self.met: dict[int, tuple[Tensor, Tensor, int]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor to use in place of this one."""
        leave_checkpoint()
        original = tensor
        if id(tensor) in self.met:
            _, tensor, version = self.met[id(tensor)]
            if tensor._version == version:
                return tensor
        elif isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
            return tensor
        elif not (tensor.ndim > 1 and len(tensor) > 0 and len(tensor) % self.rows == 0):
            self._note_piece(tensor)
            return tensor
        shape = (len(tensor) // self.rows, *tensor.shape[1:])
        self.counts[shape] += 1
        with torch.inference_mode(False), torch.enable_grad():
            tensor = tensor.clone() if tensor.is_inference() else self.prepare(tensor)
            swapped = self.visit((shape, self.counts[shape] - 1), tensor)
        for alias in (original, swapped):
            self.met[id(alias)] = (alias, swapped, swapped._version)
        return swapped

    def _note_piece(self, tensor: Tensor) -> None:
        if self.on_piece is not None and self.row_shape in (tensor.shape, tensor.shape[1:]):
            rows = tensor.numel() // self.row_shape.numel()
            if rows < self.rows:
                self.on_piece(tensor, rows)


@dataclass
class Operations:
    """Watches every torch operation, so it sees inline code. It also overrules `no_grad`."""

    smooths_thresholds: bool = False
    overrules_backward: bool = False  # differentiates the forward pass of custom functions
    observer: Callable[[Event, Any], None] | None = None  # also told the operation's output
    events: set[Event] = field(default_factory=set, init=False)

    def watch(self, watcher: Watcher) -> AbstractContextManager[Any]:
        return _EveryOperation(self, watcher)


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
            return map_tensors(watcher, inputs)

        with ExitStack() as hooks:
            for module in self.network.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(before))
            yield


class _EveryOperation(TorchFunctionMode):
    def __init__(self, eyes: Operations, watcher: Watcher) -> None:
        super().__init__()
        self.eyes, self.watcher = eyes, watcher
        self.thresholds = Thresholds(eyes.smooths_thresholds, watcher.classes)
        self.histories: dict[int, tuple[Tensor, Tensor]] = {}
        watcher.prepare = self._prepare

    def observe(self, event: Event, output: Any) -> None:
        self.eyes.events.add(event)
        if self.eyes.observer is not None:
            self.eyes.observer(event, output)

    def _prepare(self, tensor: Tensor) -> Tensor:
        function = getattr(tensor.grad_fn, "_forward_cls", None)
        if function is None or function.__module__.startswith("brinkline."):
            return tensor
        self.eyes.events.add(Event.CUSTOM_BACKWARD)
        if id(tensor) not in self.histories:
            return tensor
        self.observe(Event.CUSTOM_BACKWARD, tensor)
        return self.histories[id(tensor)][1].clone()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LEAVE_TORCH:
            leaving = self.watcher(args[0]).detach()
            self.observe(Event.OPERATION, None)
            return func(leaving, *args[1:], **kwargs)
        if func is Tensor.register_hook:
            self.observe(Event.CUSTOM_BACKWARD, None)
            if self.eyes.overrules_backward:
                return func(torch.zeros((), requires_grad=True), *args[1:], **kwargs)
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__") and func != _DATA
        if is_attribute or func in _READ_NO_VALUES or not tensors_in((args, kwargs)):
            return func(*args, **kwargs)
        args, kwargs = map_tensors(self.watcher, (args, kwargs))
        was_off, thresholds_before = not torch.is_grad_enabled(), self.thresholds.met
        with torch.inference_mode(False), torch.set_grad_enabled("out" not in kwargs):
            output = self.thresholds.call(func, args, kwargs)
            self.observe(Event.OPERATION, output)
            if self.thresholds.met > thresholds_before:
                self.observe(Event.THRESHOLD, output)
            if was_off and isinstance(output, Tensor) and output.requires_grad:
                self.observe(Event.NO_GRAD, output)
                if self.eyes.overrules_backward:
                    # A custom function overwrites its output's history, but not that of a view.
                    self.histories[id(output)] = (output, output.view_as(output))
        return output
