"""Programs saved by torch.export (.pt2).

torch's own loader unpickles, evaluates shape expressions, generates Python from stored names and
opens stored libraries. Here the graph is read as data instead.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.formats.batches import InBatches, for_any_batch
from brinkline.inputs.formats.exported_graph import dtype_of, name_of, read_graph
from brinkline.inputs.formats.program import Unsupported
from brinkline.inputs.formats.trust import refusal
from brinkline.inputs.outputs import unwrap

_GRAPH = "models/model.json"
_TRAINING_LAYER = re.compile(r"torch\.nn\.modules\.(dropout|batchnorm)\.")
_STORED_INPUTS = ("parameter", "buffer", "tensor_constant")


class Exported(nn.Module):
    def __init__(self, program: nn.Module, input_shape: tuple[int | None, ...], path: Path) -> None:
        super().__init__()
        self.program, self.input_shape, self.training = program, input_shape, False
        self.findings: list[Finding] = []
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()

    def forward(self, x: Tensor) -> Any:
        rows = tuple(x.shape[1:])
        if len(rows) != len(self.input_shape) or any(
            size not in (None, given) for size, given in zip(self.input_shape, rows, strict=True)
        ):
            raise ValueError(f"it was exported for rows of shape {self.input_shape}")
        return self.program(x)


def is_exported(names: list[str]) -> bool:
    return any(name.endswith(("archive_format", "exported_program.json")) for name in names)


def load_exported(path: Path, trust_code: bool) -> nn.Module:
    try:
        return _read(path)
    except Unsupported as reason:
        if not trust_code:
            raise refusal(path, f"{reason}, which only torch's own loader reads") from None
    stored = torch.export.load(path)
    (given,) = (n for n in stored.graph.nodes if n.name in stored.graph_signature.user_inputs)
    batch, *shape = (n if isinstance(n, int) else None for n in given.meta["val"].shape)
    return Exported(InBatches(_MainOutput(stored.module()), batch), tuple(shape), path)


class _MainOutput(nn.Module):
    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program

    def forward(self, x: Tensor) -> Tensor:
        return unwrap(self.program(x), x)


def _read(path: Path) -> Exported:
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}

        def read(name: str) -> bytes:
            if name not in members:
                raise Unsupported(f"is compiled or in another format (it has no {name})")
            return archive.read(members[name])

        module = json.loads(read(_GRAPH))["graph_module"]
        tensors = _tensors(read, "weights") | _tensors(read, "constants")
    constants, inputs = {}, []
    for spec in module["signature"]["input_specs"]:
        ((kind, entry),) = spec.items()
        if kind in _STORED_INPUTS:
            constants[entry["arg"]["name"]] = tensors[entry[f"{kind}_name"]]
        elif kind == "user_input":
            inputs.append(name_of(entry["arg"]))
        elif kind != "constant_input":
            raise Unsupported(f"holds a {kind}")
    if len(inputs) != 1:
        raise InputError(f"{path} must take one batch of rows; it takes {inputs}")
    was_training = _leave_training(module["graph"])
    program: Any = read_graph(module["graph"], inputs, constants, [_main_output(module)])
    given = module["graph"]["tensor_values"][inputs[0]]
    batch, *shape = (size.get("as_int") for size in given["sizes"])
    program = for_any_batch(program, batch, shape, dtype_of(given["dtype"]))
    model = Exported(program.eval(), tuple(shape), path)
    if was_training:
        message = "The program was exported in train mode, and was run in eval mode."
        model.findings.append(Finding("input", message))
    return model


def _leave_training(graph: dict[str, Any]) -> bool:
    """Do to the graph what `eval` does to torch's dropout and batch norm layers."""
    changed = False
    for node in graph["nodes"]:
        given = {entry["name"]: entry["arg"] for entry in node["inputs"]}
        flag = given.get("train") or given.get("training") or {}
        is_layer = _TRAINING_LAYER.search(node["metadata"].get("nn_module_stack", ""))
        if is_layer and flag.get("as_bool") and "as_none" not in given.get("running_mean", ()):
            flag["as_bool"], changed = False, True
    return changed


def _main_output(module: dict[str, Any]) -> str:
    specs = module["signature"]["output_specs"]
    outputs = [spec["user_output"]["arg"] for spec in specs if "user_output" in spec]
    _, tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
    keys = _keys(tree, module.get("treespec_namedtuple_fields") or {})
    if len(keys) < 2 or ("logits" not in keys and tree["type"] == "collections.namedtuple"):
        return name_of(outputs[0])
    if "logits" not in keys or len(keys) != len(outputs):
        raise InputError(f"the model returns the entries {keys}; name the class scores 'logits'")
    return name_of(outputs[keys.index("logits")])


def _keys(tree: dict[str, Any], tuples: dict[str, Any]) -> list[Any]:
    """The names of the entries of a dictionary, a named tuple or a data class."""
    if tree["type"] == "collections.namedtuple":
        return list(tuples.get(tree["context"], {}).get("field_names", ()))
    context = json.loads(tree["context"] or "null") or []
    return list(context[0] if context and isinstance(context[0], list) else context)


def _tensors(read: Callable[[str], bytes], kind: str) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise Unsupported(f"holds {name} as a pickle")
        meta, content = entry["tensor_meta"], bytearray(read(f"data/{kind}/{entry['path_name']}"))
        sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
        dtype = dtype_of(meta["dtype"])
        if content:
            flat = torch.frombuffer(content, dtype=dtype).clone()
            tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        else:
            tensors[name] = torch.zeros(sizes, dtype=dtype)
    return tensors
