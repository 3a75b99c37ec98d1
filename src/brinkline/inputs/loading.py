"""A model's name on the command line to the model."""

import copy
import importlib.util
import inspect
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from brinkline.core.errors import InputError
from brinkline.inputs.estimators import saved
from brinkline.inputs.estimators.adapter import Estimator, is_estimator
from brinkline.inputs.formats import hub
from brinkline.inputs.formats.exported import is_exported, load_exported
from brinkline.inputs.formats.onnx.model import OnnxModel
from brinkline.inputs.formats.torchscript import is_torchscript, load_torchscript
from brinkline.inputs.formats.weights import put_weights, read_weights, unpickle

_MOST_BYTES = 16 << 30
_HUBS = {"timm": hub.load_timm, "hf": hub.load_hf}
_FORMS = (
    "net.onnx, net.pt2, TorchScript, a saved scikit-learn model, file.py:factory, timm:NAME, "
    "hf:NAME or an http(s) address"
)


def load_model(model: Any, *, weights: Any = None, trust_code: bool = False) -> Callable[..., Any]:
    """`weights` is a file for a module or a hub's model. `trust_code` lets files run code."""
    if not isinstance(trust_code, bool):
        raise InputError(f"trust_code must be True or False, not {trust_code!r}")
    state = None if weights is None else read_weights(Path(weights).expanduser(), trust_code)
    if isinstance(model, str | PathLike):
        source, _, name = str(model).partition(":")
        if source.lower() in _HUBS:
            with _blaming(str(model)):
                return _HUBS[source.lower()](name, state, trust_code)
        model = _from_name(str(model), trust_code)
    elif state is not None:
        model = copy.deepcopy(model)
    if state is not None:
        if not isinstance(model, nn.Module):
            raise InputError("weights= (--weights) needs a torch module, such as file.py:factory")
        put_weights(model, state)
    if is_estimator(model):
        model = Estimator(model)
    if not callable(model):
        raise InputError(
            f"the model must be a torch module, a function that returns scores, or one of "
            f"{_FORMS}; not a {type(model).__name__}"
        )
    if inspect.isfunction(model) and not inspect.signature(model).parameters:
        raise InputError("this function takes no rows. If it builds the model, call it first")
    return model  # type: ignore[no-any-return]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Other people's files and code may fail in any way."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"loading {name} failed with {type(error).__name__}: {error}") from error


def _from_name(name: str, trust_code: bool) -> Any:
    if name.lower().startswith(("http://", "https://")):
        from brinkline.inputs.remote import RemoteModel

        return RemoteModel(name)
    file, _, factory = name.rpartition(":")
    is_factory = file.lower().endswith(".py") and bool(factory)
    path = Path(file if is_factory else name).expanduser()
    if not is_factory and ".py" in (path.suffix.lower(), Path(file).suffix.lower()):
        raise InputError(
            f"write the model {name!r} as file.py:factory, where factory is a function in that "
            "file that returns the model"
        )
    if not path.is_file():
        raise InputError(f"the model file {path} does not exist. A model is one of {_FORMS}")
    with _blaming(name):
        return _from_factory(path, factory) if is_factory else _from_file(path, trust_code)


def _from_file(path: Path, trust_code: bool) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return OnnxModel(path)
    if suffix in saved.SUFFIXES:
        return saved.load_estimator(path, trust_code)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > _MOST_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {_MOST_BYTES >> 30} GiB")
        if is_exported(names):
            return load_exported(path, trust_code)
        if is_torchscript(names):
            return load_torchscript(path, trust_code)
    if suffix not in (".pt", ".pth", ".bin", ".ckpt", ".safetensors"):
        raise InputError(f"{path} is damaged, or is none of {_FORMS}")
    held = {} if suffix == ".safetensors" else unpickle(path, trust_code)
    if not isinstance(held, nn.Module):
        raise InputError(
            f"{path} holds weights but no architecture. Give the model as file.py:factory or "
            f"timm:NAME, with weights= (--weights {path})"
        )
    return held


def _from_factory(path: Path, name: str) -> Any:
    # As when it is run as a script, the file may import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        members = _run_file(path)
        if name in members:
            named = members[name]
            return named if isinstance(named, nn.Module) or is_estimator(named) else named()
    finally:
        sys.path.remove(folder)
    defined = [
        key
        for key, value in members.items()
        if getattr(value, "__module__", None) == members["__name__"] and not key.startswith("_")
    ]
    raise InputError(f"{path} has no {name!r}; it defines: {', '.join(defined) or 'nothing'}")


def _run_file(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"_brinkline_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python source file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and copying look classes up here
    spec.loader.exec_module(module)
    return vars(module)
