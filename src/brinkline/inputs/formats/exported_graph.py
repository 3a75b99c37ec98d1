"""The JSON graph of an exported program as a torch module."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.inputs.formats.program import (
    Join,
    Operation,
    Program,
    Reshape,
    Step,
    Stretch,
    Unsupported,
    convolution,
    dense,
    holding,
)
from brinkline.inputs.formats.trust import UNSAFE

# By their numbers in torch's export schema.
_DTYPE_NAMES = """
    uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
    bfloat16
"""
_DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name) for number, name in enumerate(_DTYPE_NAMES.split(), 1)
}
_MEMORY_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d, 4: torch.preserve_format}
_ARITHMETIC = "add sub mul floordiv truediv mod neg pos pow eq ne lt le gt ge and_ or_"
_ON_SIZES: dict[str, Any] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("max", "min", "float", "int", "not", "ite")
    },
    "math.trunc": math.trunc,
}
# Called by these names, so that the searches know them for activations.
_FUNCTIONAL = """
    relu relu6 leaky_relu prelu hardtanh celu selu gelu silu mish softplus hardswish hardsigmoid
    max_pool2d
"""
_RENAMED: dict[str, Any] = {
    **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "clamp", "clamp_min")},
    # The searches change the memory layout, which a view cannot always follow.
    **dict.fromkeys(("view", "_unsafe_view", "reshape"), Tensor.reshape),
}
_KINDS = {
    "cat": Join,
    "expand": Stretch,
    "view": Reshape,
    "reshape": Reshape,
    "_unsafe_view": Reshape,
}
_ATEN = re.compile(r"torch\.ops\.aten\.(\w+)\.(\w+)")
_MODE_WRAPPER = "torch.ops.higher_order.wrap_with_set_grad_enabled"


@dataclass(frozen=True)
class _Input:
    """Stands for the step's input at this place, or for its device."""

    place: int | None


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def __call__(self, *inputs: Any) -> Any:
        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(item) for item in value]
            if not isinstance(value, _Input):
                return value
            return inputs[-1].device if value.place is None else inputs[value.place]

        return self.function(*fill(self.args), **{k: fill(v) for k, v in self.kwargs.items()})

    def __deepcopy__(self, memo: Any) -> "_Call":
        return self


def dtype_of(number: int) -> torch.dtype:
    if number not in _DTYPES:
        raise Unsupported("holds numbers of an unusual type")
    return _DTYPES[number]


def name_of(argument: Mapping[str, Any]) -> str:
    ((_, value),) = argument.items()
    return str(value.get("name") or value.get("as_name") or "") if isinstance(value, dict) else ""


def read_graph(
    graph: dict[str, Any], inputs: Sequence[str], constants: dict[str, Tensor], outputs: list[str]
) -> Program:
    steps = []
    for node in graph["nodes"]:
        made = [name_of(one) for output in node["outputs"] for one in _items(output) or [output]]
        if node["target"] == _MODE_WRAPPER:
            _, inner, *given = (entry["arg"] for entry in node["inputs"])
            inner = inner["as_graph"]["graph"]
            takes, gives = ([name_of(one) for one in inner[key]] for key in ("inputs", "outputs"))
            steps.append(Step(read_graph(inner, takes, {}, gives), list(map(name_of, given)), made))
        elif not node["target"].startswith(("torch.ops.aten._assert", "torch.ops.aten.sym_const")):
            steps.append(_step(node, made, inputs[0], constants, graph["tensor_values"]))
    return Program(inputs, constants, steps, outputs)


def _step(
    node: dict[str, Any], made: list[str], rows: str, constants: dict[str, Tensor], shapes: Any
) -> Step:
    names: list[str] = []
    values = {place: _value(entry["arg"], names) for place, entry in enumerate(node["inputs"])}
    keywords = {e["name"]: values.pop(i) for i, e in enumerate(node["inputs"]) if e["kind"] == 2}
    args = list(values.values())
    if node["target"] in _ON_SIZES:
        return Step(Operation(_Call(_ON_SIZES[node["target"]], args, keywords)), names, made)
    aten = _ATEN.fullmatch(node["target"])
    if aten is None or UNSAFE.fullmatch(aten[1]):
        raise Unsupported(f"uses {node['target']}")
    name, stock = aten[1], getattr(getattr(torch.ops.aten, aten[1]), aten[2])
    if not isinstance(stock, torch._ops.OpOverload):
        raise Unsupported(f"uses {node['target']}")
    if names and all(other in constants for other in names[1:]):
        order = [entry["name"] for entry in node["inputs"] if entry["kind"] != 2]
        given = dict(zip(order, args, strict=True)) | keywords
        given = {k: constants.get(names[v.place]) if _is_value(v) else v for k, v in given.items()}
        layer = _layer(name, given, len(shapes.get(names[0], {}).get("sizes", ())))
        if layer is not None:
            return Step(layer, names[:1], made)
    if _Input(None) in (*args, *keywords.values()):
        names.append(rows)
    if aten[2] in ("dtype", "out"):  # overloads that share no more than the name
        name = ""
    layer = _KINDS.get(name, Operation)(_Call(_RENAMED.get(name, stock), args, keywords))
    layer.has_effects = stock._schema.is_mutable  # type: ignore[assignment]
    return Step(layer, names, made)


def _layer(name: str, given: dict[str, Any], rank: int) -> nn.Module | None:
    weights: dict[str, Any] = {key: given.get(key) for key in ("weight", "bias")}
    if name == "linear" and given["weight"].ndim == 2:
        return dense(**weights)
    if name == "conv2d":
        shape = {key: given[key] for key in given.keys() & {"stride", "padding", "dilation"}}
        shape = {k: (*v, *v)[:2] if isinstance(v, list) else v for k, v in shape.items()}
        return convolution(**weights, groups=given.get("groups", 1), **shape)
    if name == "flatten" and "start_dim" in given:
        return nn.Flatten(given["start_dim"], given.get("end_dim", -1))
    if name == "batch_norm" and rank == 4 and not given["training"]:
        running = {key: given[key] for key in ("running_mean", "running_var")}
        layer = nn.BatchNorm2d(len(given["running_mean"]), given["eps"], device="meta")
        return holding(layer, **weights, **running, num_batches_tracked=None)
    return None


def _is_value(value: Any) -> bool:
    return isinstance(value, _Input) and value.place is not None


def _items(argument: Mapping[str, Any]) -> list[Any] | None:
    """The members of a list that may hold names."""
    ((kind, value),) = argument.items()
    if kind == "as_tensors":
        return [{"as_tensor": item} for item in value]
    return list(value) if re.fullmatch("as_(sym_.*|optional_tensor)s", kind) else None


def _value(argument: Mapping[str, Any], names: list[str]) -> Any:
    """The argument, with the names in it moved to `names`."""
    ((kind, value),) = argument.items()
    if (items := _items(argument)) is not None:
        return [_value(item, names) for item in items]
    if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
        return _value(value, names)
    if kind in ("as_tensor", "as_name"):
        names.append(value["name"] if kind == "as_tensor" else value)
        return _Input(len(names) - 1)
    if kind in ("as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings"):
        return value
    if kind in ("as_float", "as_floats"):  # infinities are stored as text
        return float(value) if kind == "as_float" else list(map(float, value))
    if kind == "as_scalar_type":
        return dtype_of(value)
    if kind == "as_memory_format":
        return _MEMORY_FORMATS.get(value, torch.contiguous_format)
    plain = {"as_none": None, "as_layout": torch.strided, "as_device": _Input(None)}
    if kind not in plain:
        raise Unsupported(f"has an argument stored {kind.replace('_', ' ')}")
    return plain[kind]
