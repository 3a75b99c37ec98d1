"""A model folder: model.json for the settings and the structure, weights.safetensors beside it."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.files import digest, read_tensors, write_tensors, write_whole
from brinkline.inputs import loading
from brinkline.inputs.borrowing import first_weight, in_eval_mode, on_device, own_process_state
from brinkline.inputs.classifier import Classifier
from brinkline.training.declaring import declare
from brinkline.training.describing import Tree, describe
from brinkline.training.rebuilding import NewNetwork, rebuild

FORMAT_VERSION = 1
RECORD, WEIGHTS, CHECKPOINTS = "model.json", "weights.safetensors", "checkpoints"


def load_model(
    model: Any, architecture: Any = None, *, weights: Any = None, trust_code: bool = False
) -> Callable[..., Any]:
    """Any MODEL of the command line, such as a folder written by `train`, as a callable.

    A folder whose structure could not be stored needs its `architecture`: a module, a factory or
    "file.py:factory". "file.py:factory@DIR" names both.
    """
    is_address = isinstance(model, str) and "://" in model
    if isinstance(model, str) and architecture is None and not (is_address or is_folder(model)):
        file, _, rest = model.partition(".py:")
        factory, _, folder = rest.partition("@")
        if folder:
            model, architecture = folder, f"{file}.py:{factory}"
    if architecture is None and not is_folder(model):
        is_bare = isinstance(model, str | PathLike) and ":" not in str(model)
        if is_bare and not Path(model).suffix and not Path(model).expanduser().exists():
            raise InputError(f"there is no model folder {model}; or write file.py:factory")
        return loading.load_model(model, weights=weights, trust_code=trust_code)
    if weights is not None:
        raise InputError(f"the folder {model} holds its own weights, so it takes no others")
    with own_process_state(0), in_float32():
        return _read(Path(model).expanduser(), architecture)


@contextmanager
def in_float32() -> Iterator[None]:
    """New layers get the precision of the stored ones, whatever the caller's default."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def is_folder(model: Any) -> bool:
    return (
        isinstance(model, str | PathLike) and bool(str(model)) and Path(model).expanduser().is_dir()
    )


def own_network(architecture: Any) -> nn.Module:
    """A float32 network on the CPU, in eval mode, that shares nothing with the caller's."""
    try:
        if isinstance(architecture, str | PathLike):
            architecture = load_model(architecture)
        elif callable(architecture) and not isinstance(architecture, nn.Module):
            architecture = architecture()
        if isinstance(architecture, nn.Module):
            network = copy.deepcopy(architecture).to("cpu", torch.float32).eval()
            for own, given in zip(network.parameters(), architecture.parameters(), strict=True):
                own.requires_grad = given.requires_grad  # a copy of TorchScript forgets it
            return network
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"making the architecture failed with {error!r}") from error
    raise InputError(
        f"the architecture must give a torch module, not {type(architecture).__name__}"
    )


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{folder} is not a folder written by brinkline train: {error}") from error
    found = record.get("format_version") if isinstance(record, dict) else None
    if found != FORMAT_VERSION:
        raise InputError(
            f"{folder / RECORD} has format version {found}, and this brinkline reads "
            f"version {FORMAT_VERSION}"
        )
    return dict(record)


def claim(folder: Path, settings: dict[str, Any], first_outputs: Tensor) -> bool:
    """Take the folder for this run, or refuse it if it is another's. Says if the run is finished.

    The untrained net's outputs tell apart architectures that differ only in their code.
    """
    if (folder / RECORD).exists():
        record = read_record(folder)
        held = record.get("settings") or {}
        other = sorted(key for key in {*held, *settings} if held.get(key) != settings.get(key))
        if other or not _agree(torch.tensor(record.get("first_outputs", [])), first_outputs):
            raise InputError(
                f"{folder} holds a run that differs in: {', '.join(other) or 'architecture'}. "
                "Choose another folder, or delete that one"
            )
        if "structure" in record:
            return True
    elif taken := [name for name in (WEIGHTS, CHECKPOINTS) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} would be overwritten; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write_record(folder, {"settings": settings, "first_outputs": first_outputs.tolist()})
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error
    return False


def release(folder: Path) -> None:
    """After a failure: a run that has kept nothing does not stand in the way of another."""
    with suppress(OSError):
        (folder / CHECKPOINTS).rmdir()
        (folder / RECORD).unlink()


def finish(folder: Path, stored: tuple[Tree, dict[str, Tensor]], **entries: Any) -> None:
    """The record goes last, so that a folder which has a structure is complete."""
    structure, tensors = stored
    write_tensors(folder / WEIGHTS, tensors)
    entries |= {"weights_sha256": _digest(tensors), "structure": structure}
    _write_record(folder, read_record(folder) | entries)
    shutil.rmtree(folder / CHECKPOINTS)


def as_data(
    model: nn.Module, sample: Tensor, given: Sequence[nn.Module] = ()
) -> tuple[Tree, dict[str, Tensor]]:
    """The structure and tensors, once the module rebuilt from them is seen to answer alike."""
    with own_process_state(0):
        tree, tensors = describe(model, given)
        tree = json.loads(json.dumps(tree, allow_nan=False))
        twin = _assemble(tree, tensors, lambda: copy.deepcopy(given[0]).cpu())
    model = on_device(model, torch.device("cpu"))
    for rows in (sample, sample[:1], probe_rows(sample.shape[1:])):
        if not _agree(outputs_on(twin, rows), outputs_on(model, rows)):
            raise ValueError("its traced copy gives other outputs")
    return tree, tensors


def probe_rows(shape: Sequence[int]) -> Tensor:
    """Fixed noise, so that nothing of the user's rows is stored."""
    return randomness.uniform(randomness.row_keys(0, 2), shape)


def outputs_on(model: nn.Module, rows: Tensor) -> Tensor:
    weight = first_weight(model)
    with own_process_state(0), in_eval_mode(model):
        rows = rows if weight is None else rows.to(weight.device)
        return Classifier(model, torch.float32)(rows).cpu().nan_to_num()


def _read(folder: Path, architecture: Any) -> nn.Module:
    record = read_record(folder)
    if "structure" not in record:
        raise InputError(f"the training in {folder} is unfinished; run its command again to resume")
    tensors, _ = read_tensors(folder / WEIGHTS)
    if _digest(tensors) != record.get("weights_sha256"):
        raise InputError(f"{folder / WEIGHTS} is damaged, or is not the file that was trained")

    def given() -> nn.Module:
        if architecture is None:
            raise InputError(
                f"{folder} holds the weights of an architecture that is code, and no code is run "
                f"unless you name it. Give the model as file.py:factory@{folder}"
            )
        return own_network(architecture)

    try:
        model = declare(_assemble(record["structure"], tensors, given), record.get("declared", {}))
        found = outputs_on(model, probe_rows(record["row_shape"]))
        same = _agree(found, torch.tensor(record["outputs"]))
    except InputError:
        raise
    except Exception as error:  # the file may hold anything
        raise InputError(f"cannot build the model in {folder}: {error!r}") from error
    if not same:
        raise InputError(
            f"the model built from {folder} does not answer as the one that was trained"
            + ("" if architecture is None else "; is this the same architecture?")
        )
    return model


def _assemble(tree: Tree, tensors: dict[str, Tensor], given: NewNetwork) -> nn.Module:
    model = rebuild(tree, given)
    model.load_state_dict(tensors)
    return model.eval()


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1, allow_nan=False)
    write_whole(folder / RECORD, f"{text}\n".encode())


def _digest(tensors: dict[str, Tensor]) -> str:
    return digest(tensors[name] for name in sorted(tensors))


def _agree(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 * float(expected.abs().max()) + 1e-6
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance)
