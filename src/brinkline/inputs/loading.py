"""A model's name on the command line to the model."""

import importlib.util
import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from brinkline.core.errors import InputError


def load_model(model: Any, *, weights: Any = None, trust_code: bool = False) -> Callable[..., Any]:
    if isinstance(model, str | PathLike):
        model = _from_factory(str(model))
    if not callable(model):
        raise InputError(
            "the model must be a torch module, a function that returns scores, or "
            f"'file.py:factory', not a {type(model).__name__}"
        )
    return model  # type: ignore[no-any-return]


def _from_factory(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise InputError(
            f"cannot read the model {spec!r}: write it as file.py:factory, where factory is a "
            "function in that file that returns the model"
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"the model file {path} does not exist")
    # As when it is run as a script, the file may import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        members = _run_file(path)
        if name in members:
            return members[name] if isinstance(members[name], nn.Module) else members[name]()
    except (Exception, SystemExit) as error:
        raise InputError(f"loading {spec} failed with {type(error).__name__}: {error}") from error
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
