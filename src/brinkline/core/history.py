"""Which variables a tensor's history leads back to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class LeadsTo:
    """Says whether a tensor's history holds a variable of some kind. No node is walked twice."""

    def __init__(self, is_wanted: Callable[[Tensor], bool]) -> None:
        self.is_wanted = is_wanted
        self.known: dict[Any, bool] = {}

    def __call__(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad:
            return False
        known, last = self.known, get_gradient_edge(tensor).node
        waiting = [last]
        while waiting:
            parents = [parent for parent, _ in waiting[-1].next_functions if parent is not None]
            if unknown := [parent for parent in parents if parent not in known]:
                waiting += unknown
                continue
            node = waiting.pop()
            variable = getattr(node, "variable", None)
            found = variable is not None and self.is_wanted(variable)
            known[node] = found or any(known[parent] for parent in parents)
        return known[last]
