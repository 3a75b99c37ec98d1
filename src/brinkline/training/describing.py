"""A module to plain data: a tree that JSON can hold, and its tensors by name."""

import copy
import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from brinkline.training.vocabulary import FUNCTIONS, LAYERS

Tree = dict[str, Any]
_FUNCTION_NAMES = {function: name for name, function in FUNCTIONS.items()}


def describe(module: nn.Module, given: Sequence[nn.Module] = ()) -> tuple[Tree, dict[str, Tensor]]:
    """The tensors are named as in the module that `rebuild` makes of the tree.

    Parts that are in `given` are left for the user to name. Raises if the rest cannot be described,
    with any exception, since tracing runs the user's code.
    """
    if any(module is part for part in given):
        return {"given": True}, module.state_dict()
    if type(module) is nn.Sequential:
        parts, tensors = _describe_each(dict(module._modules), given, "")
        return {"sequence": parts}, tensors
    if not _is_layer(module):
        return _describe_graph(module)
    arguments = {name: _plain(value, given) for name, value in _arguments(module).items()}
    return {"layer": type(module).__name__, "arguments": arguments}, module.state_dict()


def _is_layer(module: nn.Module) -> bool:
    return LAYERS.get(type(module).__name__) is type(module)


def _describe_each(
    parts: dict[str, Any], given: Sequence[nn.Module], prefix: str
) -> tuple[dict[str, Tree], dict[str, Tensor]]:
    trees, tensors = {}, dict[str, Tensor]()
    for name, part in parts.items():
        trees[name], own = describe(part, given)
        tensors |= {f"{prefix}{name}.{key}": tensor for key, tensor in own.items()}
    return trees, tensors


def _arguments(layer: Any) -> dict[str, Any]:
    """Those that differ from their defaults, so that an older torch reads them too."""
    if hasattr(layer, "constructor_arguments"):
        return dict(layer.constructor_arguments())
    arguments = {}
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name not in ("device", "dtype", "args", "kwargs") and hasattr(layer, name):
            value = layer.bias is not None if name == "bias" else getattr(layer, name)
            if value != parameter.default:
                arguments[name] = value
    return arguments


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_layer(m)


def _describe_graph(module: nn.Module) -> tuple[Tree, dict[str, Tensor]]:
    module = copy.deepcopy(module).eval()  # tracing adds its constants to the module
    _, *optional = inspect.signature(module.forward).parameters.values()
    root = nn.Sequential(module) if optional else module  # so that they take their defaults
    layers: dict[str, int] = {}
    constants: list[Tensor] = []
    places: dict[fx.Node, int] = {}
    steps: list[Tree] = []
    for node in _Tracer().trace(root).nodes:
        target, arguments = node.target, node.args
        step: Tree
        if node.op == "placeholder":
            places[node] = 0
            continue
        if node.op == "call_module":
            step = {"layer": str(layers.setdefault(target, len(layers)))}
        elif node.op == "get_attr":
            step = {"constant": str(len(constants))}
            constants.append(operator.attrgetter(target)(root))
        elif node.op == "output":
            step = {"output": True}
        else:
            if target is getattr:
                target, arguments = arguments[1], arguments[:1]
            name = f"Tensor.{target}" if isinstance(target, str) else _FUNCTION_NAMES.get(target)
            if name not in FUNCTIONS:
                raise ValueError(f"it uses {getattr(target, '__name__', target)}")
            step = {"function": name}
        step["arguments"] = _plain(list(arguments), (), places)
        step["keywords"] = {key: _plain(value, (), places) for key, value in node.kwargs.items()}
        steps.append(step)
        places[node] = len(steps)
    parts = {str(index): root.get_submodule(path) for path, index in layers.items()}
    trees, tensors = _describe_each(parts, (), "layers.")
    tensors |= {f"constants.{index}": constant for index, constant in enumerate(constants)}
    declared = [
        {"shape": list(c.shape), "dtype": _plain(c.dtype, ()), "learned": c.requires_grad}
        for c in constants
    ]
    tree = {"steps": steps, "layers": trees, "constants": declared}
    return tree | {"reject_class": _plain(getattr(module, "reject_class", None), ())}, tensors


def _plain(value: Any, given: Sequence[nn.Module], places: dict[fx.Node, int] | None = None) -> Any:
    def each(items: Any) -> list[Any]:
        return [_plain(item, given, places) for item in items]

    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case dict():
            return {"dict": each(value.items())}
        case slice():
            return {"slice": each((value.start, value.stop, value.step))}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case fx.Node() if places is not None:
            return {"value": places[value]}
        case nn.Module():
            return {"module": describe(value, given)[0]}
    if value is Ellipsis:
        return {"ellipsis": True}
    raise ValueError(f"it passes a {type(value).__name__} as an argument")
