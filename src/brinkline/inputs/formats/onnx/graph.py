"""An ONNX graph as a torch module. Weights go into torch's own layers, which searches speed up."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from brinkline.inputs.formats.onnx.operators import operators_of
from brinkline.inputs.formats.onnx.shapes import TAKE_SIZES
from brinkline.inputs.formats.onnx.windows import convolution_layer
from brinkline.inputs.formats.program import (
    Join,
    Operation,
    Program,
    Reshape,
    Step,
    Stretch,
    Unsupported,
    dense,
    holding,
    named,
)

_STANDARD = ("", "ai.onnx")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_KINDS = {"Reshape": Reshape, "Concat": Join, "Expand": Stretch}


def convert(model: Any, input_name: str, output_name: str) -> Program:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = max((one.version for one in model.opset_import if one.domain in _STANDARD), default=0)
    return _program(model.graph, [input_name], [output_name], opset)


def rounds(graph: Any) -> bool:
    """Whether any value is held in half precision or quantised, which the translation is not."""
    nodes, kinds = list(graph.node), {t.data_type for t in getattr(graph, "initializer", ())}
    attributes = [attribute for node in nodes for attribute in node.attribute]
    kinds |= {one.i if one.name == "to" else one.t.data_type for one in attributes}
    return (
        not kinds.isdisjoint(_HALVES)
        or any(node.op_type == "QuantizeLinear" for node in nodes)
        or any(rounds(one.g) for one in attributes if one.HasField("g"))
    )


def _program(graph: Any, inputs: Sequence[str], outputs: Sequence[str], opset: int) -> Program:
    constants = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
    ranks, steps, operators = dict[str, int](), list[Step](), operators_of(opset)
    for node in _needed(graph, outputs):
        attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
        given, made = list(node.input), list(node.output)
        if node.op_type == "Constant":
            constants[made[0]] = torch.as_tensor(*attributes.values())
        elif node.op_type == "If":
            steps.append(_choice(given[0], made, attributes, opset))
        elif node.domain not in _STANDARD or node.op_type not in operators:
            raise Unsupported(f"the operator {node.op_type} has no translation")
        else:
            attributes = _without_defaults(attributes, node.op_type, opset)
            if node.op_type == "Split":
                attributes["num_outputs"] = len(made)
            function = partial(operators[node.op_type], **attributes)
            known = [constants.get(name) for name in given]
            fixed = [not name or name in constants for name in given]
            if all(fixed):
                constants |= named(made, function(*known))
                continue
            layer = None
            if all(fixed[1:]):
                layer = _layer(node.op_type, ranks.get(given[0]), known[1:], attributes)
            if node.op_type == "Conv" and known[1] is not None:
                ranks[made[0]] = known[1].ndim
            kind = _kind(node.op_type, known)
            takes_sizes = node.op_type in TAKE_SIZES or node.op_type.startswith("Reduce")
            if takes_sizes and all(fixed[1:]):
                # As buffers they would follow the module to a GPU, and each read would wait for it.
                layer = kind(partial(_before, function, known[1:]))
            steps.append(
                Step(kind(function), given, made) if layer is None else Step(layer, given[:1], made)
            )
    return Program(inputs, constants, steps, outputs)


def _without_defaults(attributes: dict[str, Any], operator: str, opset: int) -> dict[str, Any]:
    """Exporters spell out defaults, also of attributes that have no translation."""
    declared = onnx.defs.get_schema(operator, opset).attributes
    defaults = {k: _value(v.default_value) for k, v in declared.items() if v.default_value.type}
    return {k: v for k, v in attributes.items() if k not in defaults or v != defaults[k]}


def _before(function: Any, others: list[Any], x: Tensor) -> Any:
    return function(x, *others)


def _kind(operator: str, known: list[Any]) -> type[Operation]:
    # torch's exporter spells a change of strides as picking every value in turn.
    if operator == "Gather" and known[1] is not None and known[1].ndim > 1:
        picked = known[1].flatten()
        return Reshape if torch.equal(picked, torch.arange(len(picked))) else Operation
    return _KINDS.get(operator, Operation)


def _layer(
    kind: str, rank: int | None, weights: list[Any], attributes: dict[str, Any]
) -> nn.Module | None:
    if kind == "Conv":
        return convolution_layer(*weights, **attributes)
    if kind == "Relu":
        return nn.ReLU()
    if kind == "Flatten" and attributes.get("axis", 1) == 1:
        return nn.Flatten()
    if kind == "MatMul" and weights[0].ndim == 2 and weights[0].is_floating_point():
        return dense(weights[0].T, None)
    if kind == "Gemm" and not attributes.get("transA"):
        weight, bias, *_ = *weights, None
        weight = attributes.get("alpha", 1) * (weight if attributes.get("transB") else weight.T)
        if bias is None:
            return dense(weight, None)
        if bias.shape in ((len(weight),), (1, len(weight))):
            return dense(weight, attributes.get("beta", 1) * bias.flatten())
    if kind == "BatchNormalization" and rank == 4 and not attributes.get("training_mode"):
        layer = nn.BatchNorm2d(len(weights[0]), attributes.get("epsilon", 1e-5), device="meta")
        names = ("weight", "bias", "running_mean", "running_var")
        return holding(layer, **dict(zip(names, weights, strict=True)), num_batches_tracked=None)
    return None


class _Choice(nn.Module):
    def __init__(self, otherwise: Program, then: Program) -> None:
        super().__init__()
        self.otherwise, self.then = otherwise, then

    def forward(self, condition: Tensor, *values: Tensor) -> Any:
        return (self.then if condition else self.otherwise)(*values)


def _choice(condition: str, made: list[str], attributes: dict[str, Any], opset: int) -> Step:
    branches = attributes["else_branch"], attributes["then_branch"]
    outer = sorted(set().union(*map(_outer_names, branches)))
    programs = [_program(g, outer, [out.name for out in g.output], opset) for g in branches]
    return Step(_Choice(*programs), [condition, *outer], made)


def _needed(graph: Any, outputs: Sequence[str]) -> list[Any]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted & set(node.output):
            nodes.append(node)
            wanted |= _read_by(node)
    return nodes[::-1]


def _read_by(node: Any) -> set[str]:
    inner = (_outer_names(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
    return set(node.input).union(*inner) - {""}


def _outer_names(graph: Any) -> set[str]:
    """What a nested graph takes from the graph around it."""
    own = {name for node in graph.node for name in node.output}
    own |= {value.name for value in (*graph.initializer, *graph.input)}
    return {out.name for out in graph.output}.union(*map(_read_by, graph.node)) - own


def _value(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _tensor(stored: Any) -> Tensor:
    array = onnx.numpy_helper.to_array(stored)
    wider = {"float16": np.float32, "bfloat16": np.float32, "int32": np.int64}
    return torch.from_numpy(array.astype(wider.get(array.dtype.name, array.dtype)))
