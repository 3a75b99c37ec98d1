"""Use the caller's model and process, and hand both back as they were."""

import copy
import itertools
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy.random as np_random
import torch
from torch import Tensor, nn


@contextmanager
def own_process_state(seed: int) -> Iterator[None]:
    """Seeded global generators, for models that draw from them, and plain autograd modes."""
    python_state, numpy_state = random.getstate(), np_random.get_state()  # noqa: NPY002
    gpus = _gpus_in_use()
    try:
        with (
            torch.random.fork_rng(devices=gpus, device_type="cuda"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda" if gpus else "cpu", enabled=False),
        ):
            random.seed(seed)
            np_random.seed(seed % (1 << 32))  # noqa: NPY002
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                generator.manual_seed(seed % (1 << 63))
            yield
    finally:
        random.setstate(python_state)
        np_random.set_state(numpy_state)  # noqa: NPY002


def generator_states() -> bytes:
    """Changes with every draw from a global generator of Python, NumPy or torch."""
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus_in_use())
    others = random.getstate(), np_random.get_state()  # noqa: NPY002
    return pickle.dumps((others, [state.numpy() for state in states]))


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


@contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    if not isinstance(model, nn.Module):
        yield
        return
    # Frozen TorchScript has no mode.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout is torch.strided
    ]
    was_training, switches = getattr(model, "training", False), any(mode for _, mode in modes)
    try:
        if switches:
            # An exported program refuses, and has its mode built in.
            with suppress(NotImplementedError):
                model.eval()
        yield
    finally:
        if switches and was_training:  # a layer's own `train` may undo what its `eval` did
            with suppress(NotImplementedError):
                model.train()
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, saved):
                buffer.data = saved


def first_weight(model: Any) -> Tensor | None:
    """The tensor that tells a module's device and precision."""
    if not isinstance(model, nn.Module):
        return None
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def on_device(model: Any, device: torch.device) -> Any:
    """The model itself if it is there already, or else a copy."""
    weight = first_weight(model)
    return model if weight is None or weight.device == device else copy.deepcopy(model).to(device)
