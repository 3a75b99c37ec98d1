"""A file of weights into a module."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.formats.trust import refusal

# Where training scripts keep the weights, and what wrappers put before their names.
_ENTRIES = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def unpickle(path: Path, trust_code: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust_code)
    except pickle.UnpicklingError as error:
        if trust_code or not (zipfile.is_zipfile(path) or "GLOBAL" in str(error)):
            raise
        raise refusal(path, "holds Python objects besides tensors") from None


def read_weights(path: Path, trust_code: bool) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"the weights file {path} does not exist")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        held = safetensors.torch.load_file(path) if is_safetensors else unpickle(path, trust_code)
    except InputError:
        raise
    except Exception as error:  # the file may hold anything
        raise InputError(f"{path} is neither safetensors nor a torch checkpoint") from error
    if isinstance(held, Mapping):
        held = next((held[k] for k in _ENTRIES if isinstance(held.get(k), Mapping)), held)
    held = held.state_dict() if isinstance(held, nn.Module) else held
    if not (isinstance(held, Mapping) and any(isinstance(v, Tensor) for v in held.values())):
        entries = f"the entries {list(held)}" if isinstance(held, Mapping) else "no state dict"
        raise InputError(f"{path} holds {entries}; save the model's state_dict()")
    return {str(name): value for name, value in held.items()}


def without_prefixes(weights: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    for prefix in _PREFIXES * 2:
        if weights.keys().isdisjoint(own) and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    return weights


def put_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Every weight must be given and used: a partly loaded model would get a figure of its own."""
    # Filled in place, since it carries the layers' versions, which some read as they load.
    state = model.state_dict(keep_vars=True)
    weights = without_prefixes(weights, state)
    given = {id(state[name]): value for name, value in weights.items() if name in state}
    for name, own in list(state.items()):
        if id(own) in given:  # safetensors holds a tied weight under one of its names
            state[name] = given[id(own)]
        elif not name.endswith("num_batches_tracked"):
            del state[name]
    state.update(weights)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        lines = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise InputError(f"the weights do not fit the model. {' '.join(lines)}") from error
