"""A file of weights into a module."""

import pickle
from collections.abc import Mapping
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
        if trust_code or "GLOBAL" not in str(error):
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
    return dict(held)


def put_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Every weight must be given and used: a partly loaded model would get a figure of its own."""
    own = model.state_dict().keys()
    for prefix in _PREFIXES * 2:
        if own.isdisjoint(weights) and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        lines = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise InputError(f"the weights do not fit the model. {' '.join(lines)}") from error
