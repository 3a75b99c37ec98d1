"""Stored models answer as the module they were made from, and run no code unless trusted."""

import collections
import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, small_cnn, truly_broken
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import brinkline as bl
from brinkline.inputs.formats import exported_graph
from brinkline.inputs.formats.batches import InBatches
from brinkline.inputs.formats.onnx.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

EPS = 0.04
LINEAR = linear_model()
X, Y = rows_for(LINEAR, rows=13)
TRUTH = truly_broken(LINEAR, X, Y, "linf", EPS)
IMAGES, _ = rows_for(small_cnn(), rows=5, shape=(3, 8, 8))
KERNEL, SCALES = np.ones((3, 3, 3, 3), "f"), np.array([1, 1, 0.6, 1.5], "f")
CEILED = {"strides": [2, 3], "ceil_mode": 1}


class Varied(nn.Module):
    """Layers that exporters spell in many ways, and a class token that is stored once a row."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            *(nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.GELU()),
            *(nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(4), nn.Hardswish()),
        )
        self.token, self.norm, self.head = (
            nn.Parameter(torch.randn(1, 1, 4)),
            nn.LayerNorm(4),
            nn.Linear(68, 3),
        )

    def forward(self, x):
        with torch.no_grad():
            x = x * 2 - 1
        patches = self.body(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1)
        return self.head(self.norm(tokens).reshape(x.shape[0], -1))


def export(model, rows, path, is_fixed, how):
    shapes = None if is_fixed else [{0: torch.export.Dim("rows")}]
    with warnings.catch_warnings(action="ignore"):
        if how == "pt2":
            torch.export.save(torch.export.export(model, (rows,), dynamic_shapes=shapes), path)
        elif how == "dynamo":
            torch.onnx.export(model, (rows,), path, dynamic_shapes=shapes, verbose=False)
        elif how == "traced":
            torch.jit.freeze(torch.jit.trace(model, rows)).save(path)
        else:
            axes = None if is_fixed else {"x": {0: "rows"}}
            options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": axes}
            torch.onnx.export(model, (rows,), path, **options)
    return path


def onnx_file(path, nodes, shape, constants=None, opset=18, kind=TensorProto.FLOAT):
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    given = helper.make_tensor_value_info("x", kind, shape)
    made = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [given], [made], tensors)
    imports = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), path)
    return path


def linear_onnx(path, first, shape=("rows", 24), **more):
    weights = {"w": LINEAR[1].weight.detach(), "b": LINEAR[1].bias.detach()}
    last = helper.make_node("Gemm", ["h", "w", "b"], ["y"], transB=1)
    return onnx_file(path, [*first, last], shape, weights | more.pop("constants", {}), **more)


def rewritten(path, change):
    """The archive, with `change` applied to each member's name and bytes."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))
    return path


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("how", "is_fixed"),
    [("legacy", True), ("legacy", False), ("dynamo", True), ("pt2", True), ("pt2", False)],
)
def test_a_stored_graph_has_the_modules_outputs_and_gradients(tmp_path, how, is_fixed):
    model = Varied().eval()
    path = tmp_path / ("net.pt2" if how == "pt2" else "net.onnx")
    loaded = bl.load_model(export(model, IMAGES[:2], path, is_fixed, how))
    twin = getattr(loaded, "surrogate", loaded)

    assert torch.allclose(loaded(IMAGES), model(IMAGES), atol=1e-5)
    assert torch.allclose(twin(IMAGES), model(IMAGES), atol=1e-5)
    assert torch.autograd.functional.vjp(lambda x: twin(x)[:, 0].sum(), IMAGES)[1].abs().sum() > 0
    # Whole batches at once, through the layers that the searches speed up.
    kinds = {type(layer) for layer in twin.modules()}
    assert kinds >= {nn.Conv2d, nn.Linear}
    assert InBatches not in kinds


@pytest.mark.parametrize(
    ("name", "how"), [("a.onnx", "legacy"), ("a.pt2", "pt2"), ("A.PT", "traced")]
)
def test_a_stored_model_gives_the_closed_form(tmp_path, name, how):
    result = bl.evaluate(export(LINEAR, X[:4], tmp_path / name, True, how), (X, Y), eps=EPS)
    assert torch.equal(result.broken, TRUTH)
    assert result.details["access"] == "gradients"


def test_a_graph_that_cannot_take_other_batches_is_fed_its_own(tmp_path):
    model = Wrapped(LINEAR, before=lambda x: x.T.reshape(12, 2, 2).permute(2, 0, 1).flatten(1))
    loaded = bl.load_model(export(model, X[:2], tmp_path / "net.onnx", True, "legacy"))
    assert torch.allclose(loaded.surrogate(X), LINEAR(X), atol=1e-5)
    assert torch.allclose(loaded(X), LINEAR(X), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "attributes", "constants", "opset"),
    [
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, [np.ones((2, 3, 3, 2), "f")], 11),
        ("Conv", {"pads": [0, 1, 2, 0], "group": 3}, [np.ones((3, 1, 2, 2), "f")], 18),
        ("MaxPool", {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "strides": [2, 2]}, [], 18),
        ("AveragePool", {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}, [], 18),
        ("Softmax", {}, [], 11),
        ("Softmax", {"axis": 1}, [], 13),
        ("Slice", {}, [[6, -100], [0, 5], [3, 2], [-2, 2]], 18),
        ("Pad", {"mode": "edge"}, [[0, 0, 0, 1, 0, 0, 0, 2]], 18),
        ("Gather", {"axis": 2}, [[[-1, 0], [2, 2]]], 18),
        ("ReduceMax", {"axes": [2], "keepdims": 0}, [], 13),
        ("Clip", {"min": 0.1, "max": 0.5}, [], 10),
        ("LRN", {"size": 3, "alpha": 0.5}, [], 18),
        ("AveragePool", {"kernel_shape": [2, 2], "dilations": [2, 3], "ceil_mode": 1}, [], 19),
        ("MaxPool", {"kernel_shape": [3, 3], "pads": [2, 0, 2, 2], **CEILED}, [], 18),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 0, 0, 2], **CEILED}, [], 18),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, [KERNEL], 18),
        ("ConvTranspose", {"pads": [0, 1, 2, 0]}, [KERNEL, np.ones(3, "f")], 18),
        ("Resize", {"mode": "linear"}, [SCALES], 10),
        ("Resize", {"nearest_mode": "ceil"}, [SCALES[:0], SCALES], 13),
        ("Resize", {"mode": "cubic", "antialias": 1}, [SCALES[:0], SCALES], 18),
        ("Upsample", {"scales": [1.0, 1.0, 2.0, 1.5]}, [], 7),
        ("ReduceSumSquare", {"noop_with_empty_axes": 1}, [], 18),
        ("SpaceToDepth", {"blocksize": 2}, [], 18),
        ("LayerNormalization", {"axis": 2, "stash_type": 1}, [np.arange(8, dtype="f")], 17),
    ],
)
def test_an_operator_agrees_with_onnxruntime(tmp_path, kind, attributes, constants, opset):
    named = {f"c{place}": value for place, value in enumerate(constants)}
    node = helper.make_node(kind, ["x", *named], ["y"], **attributes)
    loaded = bl.load_model(onnx_file(tmp_path / "a.onnx", [node], ["n", 3, 8, 8], named, opset))
    assert loaded.findings == []
    assert torch.allclose(loaded.surrogate(IMAGES).flatten(), loaded(IMAGES).flatten(), atol=1e-5)


@pytest.mark.parametrize(("translation", "cause"), [(None, "Abs has no"), (F.tanh, "differ from")])
def test_a_bad_conversion_falls_back_to_queries(tmp_path, monkeypatch, translation, cause):
    monkeypatch.delitem(OPERATORS, "Abs")
    if translation:
        monkeypatch.setitem(OPERATORS, "Abs", translation)
    path = linear_onnx(tmp_path / "net.onnx", [helper.make_node("Abs", ["x"], ["h"])])

    result = bl.evaluate(path, (X, Y), eps=EPS, queries=200)

    (finding,) = (one for one in result.findings if one.kind == "onnx-not-converted")
    assert cause in finding.message
    assert result.certified_accuracy is None
    assert result.broken.any()
    assert torch.equal(LINEAR(result.adversarial).argmax(1) != Y, result.broken)


def test_an_offset_in_the_scores_hides_no_bad_conversion(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Abs", lambda x: x.abs() * 1.1)
    first = [helper.make_node("Abs", ["x"], ["h"])]
    path = linear_onnx(tmp_path / "net.onnx", first, constants={"b": np.full(5, 1e4, "f")})
    assert bl.load_model(path).surrogate is None


def test_half_precision_inside_a_graph_gets_gradients_but_no_proof(tmp_path):
    first = [
        helper.make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", ["half"], ["h"], to=TensorProto.FLOAT),
    ]
    loaded = bl.load_model(linear_onnx(tmp_path / "net.onnx", first))
    assert loaded.surrogate is not None
    assert loaded.exact_module is None


def test_saturated_outputs_hide_no_change_to_a_program_for_one_row(tmp_path):
    offsets = torch.tensor([30.0, 0, 0, 0, 0])
    model = Wrapped(LINEAR, lambda x: x - x.mean(), lambda z: (z + offsets).softmax(1))
    loaded = bl.load_model(export(model, X[:1], tmp_path / "net.pt2", True, "pt2"))
    alone = torch.cat([model(row[None]) for row in X])
    assert torch.allclose(loaded(X).log(), alone.log(), atol=1e-4)


def test_a_program_that_returns_a_named_tuple(tmp_path):
    pair = collections.namedtuple("pair", "features logits")
    torch.utils._pytree._register_namedtuple(pair, serialized_type_name="tests.pair")
    model = Wrapped(LINEAR, after=lambda z: pair(-z, z))
    loaded = bl.load_model(export(model, X, tmp_path / "net.pt2", True, "pt2"))
    assert torch.allclose(loaded(X), LINEAR(X))


def test_a_model_that_takes_bytes_with_channels_last(tmp_path):
    first = [
        helper.make_node("Cast", ["x"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node("Div", ["levels", "top"], ["image"]),
        helper.make_node("Flatten", ["image"], ["h"]),
    ]
    more = {"constants": {"top": np.float32(255)}, "kind": TensorProto.UINT8}
    path = linear_onnx(tmp_path / "net.onnx", first, [1, 2, 4, 3], **more)
    x = (X * 255).round() / 255
    y = LINEAR(x).argmax(1)

    found = bl.attack(path, (x.view(-1, 2, 4, 3).movedim(3, 1), y), "pgd", eps=10 / 255)

    fooled = LINEAR((found.adversarial.movedim(1, 3) * 255).round() / 255).argmax(1) != y
    assert found.success.any()
    assert torch.equal(fooled, found.success)
    with pytest.raises(bl.InputError, match=r"takes images in 0\.\.1"):
        bl.attack(path, ((x * 255).view(-1, 2, 4, 3), y), "pgd", eps=10, bounds=(0, 255))


def test_a_program_exported_in_train_mode(tmp_path):
    path = export(small_cnn().train(), IMAGES, tmp_path / "net.pt2", True, "pt2")
    loaded = bl.load_model(path)
    assert torch.allclose(loaded(IMAGES), small_cnn()(IMAGES), atol=1e-6)
    assert "train mode" in loaded.findings[0].message


def test_the_numbers_of_torchs_export_schema():
    from torch._export.serde import serialize

    for number, dtype in exported_graph._DTYPES.items():
        assert serialize._SERIALIZE_TO_TORCH_DTYPE[number] is dtype
    for number, layout in exported_graph._MEMORY_FORMATS.items():
        assert serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT[number] is layout


def test_a_program_that_only_torchs_loader_reads(tmp_path):
    def autocast(x):
        with torch.autocast("cpu", enabled=False):
            return x + 0

    path = export(Wrapped(LINEAR, autocast), X[:2], tmp_path / "net.pt2", True, "pt2")
    with pytest.raises(bl.InputError, match="--trust-code"):
        bl.load_model(path)
    found = bl.attack(path, (X, Y), "pgd", eps=EPS, trust_code=True)
    assert found.success.any()
    assert not (found.success & ~TRUTH).any()


def test_an_exported_program_runs_no_code(tmp_path):
    mark, held = tmp_path / "mark", io.BytesIO()
    torch.save(Touches(mark), held)

    def planted(name, content):
        if name.endswith("models/model.json"):
            code = f"open({str(mark)!r}, 'w')"
            return json.dumps(json.loads(content.replace(b"Symbol(", f"{code} and (".encode())))
        return held.getvalue() if "sample_inputs" in name else content

    path = rewritten(export(LINEAR, X, tmp_path / "net.pt2", False, "pt2"), planted)
    assert torch.equal(bl.load_model(path)(X), LINEAR(X))
    whole = path.read_bytes()
    for old, new in [
        (b'"use_pickle": false', b'"use_pickle": true'),
        (b"torch.ops.aten.linear.default", b"torch.ops.aten.from_file.default"),
        (b"torch.ops.aten.linear.default", b"torch.os.system"),
    ]:
        path.write_bytes(whole)
        rewritten(path, lambda _, content, old=old, new=new: content.replace(old, new))
        with pytest.raises(bl.InputError, match="--trust-code"):
            bl.load_model(path)
    assert not mark.exists()


@pytest.mark.parametrize("line", ['torch.save(x, "{}")', 'getattr(torch, "sa" "ve")(x, "{}")'])
def test_torchscript_that_writes_files_needs_trust(tmp_path, line):
    mark, path = tmp_path / "mark", tmp_path / "net.pt"
    torch.jit.trace(Wrapped(LINEAR), X).save(path)
    planted = f"    _9 = {line.format(mark)}\n    model = self.model".encode()
    rewritten(path, lambda _, content: content.replace(b"    model = self.model", planted))

    with pytest.raises(bl.InputError, match="--trust-code"):
        bl.load_model(path)
    assert not mark.exists()
    if "getattr" not in line:
        bl.load_model(path, trust_code=True)(X)
        assert mark.exists()


def test_a_pickled_module_needs_trust(tmp_path):
    torch.save(LINEAR, tmp_path / "net.pth")
    with pytest.raises(bl.InputError, match="--trust-code"):
        bl.load_model(tmp_path / "net.pth")
    assert torch.equal(bl.load_model(tmp_path / "net.pth", trust_code=True)(X), LINEAR(X))


def test_weights_for_a_factory(tmp_path):
    code = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(24, 5))"
    (tmp_path / "net.py").write_text(code)
    factory, state = f"{tmp_path}/net.py:net", LINEAR.state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "b.pt")
    torch.save({"1.weight": state["1.weight"]}, tmp_path / "partial.pt")
    torch.save({"state_dict": state, "more": Touches(tmp_path / "mark")}, tmp_path / "code.pt")

    for name in ("a.safetensors", "b.pt"):
        assert torch.equal(bl.load_model(factory, weights=tmp_path / name)(X), LINEAR(X))
    for name, cause in [
        ("partial.pt", "1.bias"),
        ("code.pt", "--trust-code"),
        ("net.py", "neither"),
    ]:
        with pytest.raises(bl.InputError, match=cause):
            bl.load_model(factory, weights=tmp_path / name)
    with pytest.raises(bl.InputError, match=r"no architecture.*--weights"):
        bl.load_model(tmp_path / "b.pt")
    assert not (tmp_path / "mark").exists()
    own = linear_model(seed=1)
    assert torch.equal(bl.load_model(own, weights=tmp_path / "b.pt")(X), LINEAR(X))
    assert torch.equal(own(X), linear_model(seed=1)(X))


def test_tied_weights_and_layers_that_read_their_version(tmp_path):
    class Versioned(nn.Linear):  # as torchvision's MNASNet is
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    first, second = (nn.Sequential(Versioned(24, 24), nn.Linear(24, 24)) for _ in "12")
    for model in (first, second):
        model[1].weight = model[0].weight
    safetensors.torch.save_model(first, tmp_path / "a.safetensors")
    assert torch.equal(bl.load_model(second, weights=tmp_path / "a.safetensors")(X), first(X))


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2", "a.pt", "a.h5"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", pickle.dumps([1], 2)])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bl.InputError, match=name):
        bl.load_model(tmp_path / name)
