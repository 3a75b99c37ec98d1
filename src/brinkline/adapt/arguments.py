"""The tensors among an operation's arguments.

This runs for every operation that is watched, and torch's own pytrees are private and cost more
than a small layer does.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(change, entry) for entry in value])
    if type(value) is dict:
        return {name: map_tensors(change, entry) for name, entry in value.items()}
    return value
