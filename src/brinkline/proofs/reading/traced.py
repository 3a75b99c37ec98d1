"""A tensor with no memory of its own, so that a model can reach its numbers only through torch."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from brinkline.proofs.reading.tracing import Tracer

_WAYS_OUT = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"}


class Traced(Tensor):
    numbers: Tensor
    labels: Tensor  # the names of its values; see `building`
    tracer: "Tracer"

    @staticmethod
    def __new__(cls, numbers: Tensor, names: Tensor, tracer: "Tracer") -> "Traced":
        with torch.inference_mode(False):
            traced = Tensor._make_wrapper_subclass(
                cls, numbers.shape, numbers.stride(), dtype=numbers.dtype, device=numbers.device
            )
        torch._C._set_throw_on_mutable_data_ptr(traced)
        traced.numbers, traced.labels, traced.tracer = numbers, names, tracer
        return traced

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        swaps_data = name == "__set__" and func.__self__.__name__ == "data"
        if name in _WAYS_OUT or swaps_data:
            for each in tree_leaves(args):
                if isinstance(each, Traced) and each.tracer.is_open:
                    way = "an assignment to .data" if swaps_data else f"{name}()"
                    each.tracer.refuse(f"takes values outside torch's view, with {way}")
            args = plain(args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from the model's own threads, and by a tensor that a hook has kept."""
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Traced) and each.tracer.is_open:
                each.tracer.refuse("works in another thread")
        return func(*plain(args), **plain(kwargs or {}))


def plain(tree: Any) -> Any:
    return tree_map_only(Traced, lambda each: each.numbers, tree)
