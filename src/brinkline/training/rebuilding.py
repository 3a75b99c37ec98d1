"""Plain data back to a module. Names are looked up in the vocabulary, and no text is run."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.training.describing import Tree
from brinkline.training.vocabulary import FUNCTIONS, LAYERS

NewNetwork = Callable[[], nn.Module]
_DTYPES = {
    str(kind).removeprefix("torch."): kind
    for kind in (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool)
}


def rebuild(tree: Tree, given: NewNetwork) -> nn.Module:
    """With untrained weights. `given` makes each part that the tree leaves to the user."""
    if "given" in tree:
        return given()
    if "sequence" in tree:
        parts = {name: rebuild(part, given) for name, part in tree["sequence"].items()}
        return nn.Sequential(OrderedDict(parts))
    if "steps" in tree:
        return Graph(tree, given)
    arguments = {name: _value(plain, (), given) for name, plain in tree["arguments"].items()}
    return LAYERS[tree["layer"]](**arguments)


class Graph(nn.Module):
    """A traced forward pass, step by step, on real layers and functions."""

    def __init__(self, tree: Tree, given: NewNetwork) -> None:
        super().__init__()
        self.steps, self.reject_class = tree["steps"], tree["reject_class"]
        self.layers = nn.ModuleDict({n: rebuild(part, given) for n, part in tree["layers"].items()})
        self.constants = nn.Module()
        for index, declared in enumerate(tree["constants"]):
            blank = torch.zeros(declared["shape"], dtype=_value(declared["dtype"], ()))
            holder = nn.Parameter if declared["learned"] else nn.Buffer
            setattr(self.constants, str(index), holder(blank))
        for step in self.steps:
            if "function" in step and step["function"] not in FUNCTIONS:
                raise KeyError(step["function"])

    def forward(self, x: Tensor) -> Any:
        values: list[Any] = [x]
        for step in self.steps:
            arguments = _value(step["arguments"], values)
            keywords = {name: _value(plain, values) for name, plain in step["keywords"].items()}
            if "layer" in step:
                values.append(self.layers[step["layer"]](*arguments, **keywords))
            elif "function" in step:
                values.append(FUNCTIONS[step["function"]](*arguments, **keywords))
            elif "constant" in step:
                values.append(getattr(self.constants, str(int(step["constant"]))))
            else:
                values.append(arguments[0])
        return values[-1]


def _value(plain: Any, values: Sequence[Any], given: NewNetwork | None = None) -> Any:
    if isinstance(plain, list):
        return [_value(item, values, given) for item in plain]
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    match kind:
        case "value":
            return values[content]
        case "tuple":
            return tuple(_value(content, values, given))
        case "dict":
            return dict(_value(content, values, given))
        case "slice":
            return slice(*_value(content, values, given))
        case "float":
            return float(content)
        case "dtype":
            return _DTYPES[content]
        case "ellipsis":
            return ...
        case "module" if given is not None:
            return rebuild(content, given)
    raise KeyError(kind)
