"""How much of a model's work is done in torch."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

_LEAVES_TORCH = {"numpy", "__array__", "__dlpack__", "tolist"}
_LAYERS = ("linear", "conv", "mm", "matmul", "einsum", "cdist", "tensordot", "embedding")


class TorchUse(TorchFunctionMode):
    """Collects the names of the torch operations that run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if output is not NotImplemented:  # as for a tensor times an array
            self.names.add(getattr(func, "__name__", ""))
        return output

    @property
    def is_opaque(self) -> bool:
        """The rows left torch and met no layer, so that there is nothing to mend."""
        has_layer = any(layer in name for name in self.names for layer in _LAYERS)
        return bool(self.names & _LEAVES_TORCH) and not has_layer

    @property
    def wants_arrays(self) -> bool:
        """NumPy had to convert the rows by itself."""
        return self.is_opaque and "__array__" in self.names and "detach" not in self.names
