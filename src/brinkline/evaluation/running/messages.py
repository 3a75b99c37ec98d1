"""Tensors as bytes, and bytes of any length through a key-value store of torch.distributed."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import Store

PAUSE = 0.02
_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
_NOTES, _IMAGE = "notes", "image/"


def pack(notes: Any, tensors: Mapping[str, Tensor], images: Mapping[str, bytes]) -> bytes:
    """`notes` are JSON. No pickle, since what comes from a store or a file must run no code."""
    raw = {_IMAGE + name: content for name, content in images.items()}
    raw[_NOTES] = json.dumps(notes).encode()
    return safetensors.torch.save(
        # Copies, since safetensors refuses tensors that share memory.
        {name: one.clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
        | {name: torch.tensor(np.frombuffer(one, np.uint8)) for name, one in raw.items()}
    )


def unpack(content: bytes) -> tuple[Any, dict[str, Tensor], dict[str, bytes]]:
    tensors = safetensors.torch.load(content)
    notes = json.loads(tensors.pop(_NOTES).numpy().tobytes())
    names = [name for name in tensors if name.startswith(_IMAGE)]
    images = {name.removeprefix(_IMAGE): tensors.pop(name).numpy().tobytes() for name in names}
    return notes, tensors, images


def put(store: "Store", key: str, content: bytes) -> None:
    """`key` exists only once all of `content` is there."""
    starts = range(0, len(content), _PIECE_BYTES)
    for piece, start in enumerate(starts):
        store.set(f"{key}/{piece}", content[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def get(store: "Store", key: str) -> bytes:
    return b"".join(map(store.get, _pieces(store, key)))


def remove(store: "Store", key: str) -> None:
    for name in (*_pieces(store, key), key):
        store.delete_key(name)


def _pieces(store: "Store", key: str) -> list[str]:
    return [f"{key}/{piece}" for piece in range(int(store.get(key)))]


def first_of(store: "Store", *keys: str) -> str:
    """Waits for one of `keys`. The store's own wait has a time limit, and ignores Ctrl-C."""
    while True:
        for key in keys:
            if store.check([key]):
                return key
        time.sleep(PAUSE)


@contextmanager
def polling(store: "Store", look: Callable[["Store"], None]) -> Iterator[None]:
    """Calls `look` over and over from another thread, and once more at the end."""
    own, stop, failures = store.clone(), threading.Event(), list[Exception]()

    def repeat() -> None:
        try:
            while not stop.wait(PAUSE):
                look(own)
            look(own)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if failures:
        raise failures[0]
