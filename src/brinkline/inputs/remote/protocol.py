"""The Open Inference Protocol's addresses and JSON."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from brinkline.core.errors import InputError

_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_ANY_SIZE = -1
_WHOLE = 1e-3  # the rounding that a whole number may carry
# Of several outputs, the first of these is the answer.
_USUAL_OUTPUTS = (
    "logits",
    "scores",
    "probabilities",
    "predict_proba",
    "label",
    "labels",
    "predict",
)


def read_address(text: str) -> tuple[httpx.URL, str | None]:
    """The model's address, and the output that is named after a #. Errors never repeat it."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, TypeError):
        raise InputError("the model's address is not a valid URL") from None
    if url.userinfo or url.query:
        raise InputError(
            "the model's address holds a user name, a password or a ?query, which would be stored "
            "with the result. Put a token in the environment variable BRINKLINE_TOKEN"
        )
    path = _PATH.fullmatch(url.raw_path.decode())
    if url.scheme not in ("http", "https") or not url.host or path is None:
        raise InputError(
            "a remote model's address is http(s)://HOST/v2/models/NAME, with /versions/NUMBER "
            "after it if need be (the Open Inference Protocol)"
        )
    return url.copy_with(raw_path=path[1].encode(), fragment=None), url.fragment or None


@dataclass(frozen=True)
class Input:
    """What the model's metadata says of its input. MLServer's says nothing by default."""

    name: str = "input-0"
    datatype: str = "FP32"
    shape: tuple[int, ...] = ()
    is_batched: bool = True  # if not, the first size is one that the service does not know of

    @classmethod
    def declared(cls, metadata: Any) -> "Input":
        inputs = metadata.get("inputs") or []
        if len(inputs) > 1:
            raise ValueError(f"it takes {len(inputs)} inputs, and a classifier takes one")
        if not inputs:
            return cls()
        shape = tuple(int(size) for size in inputs[0].get("shape") or ())
        found = cls(str(inputs[0]["name"]), str(inputs[0]["datatype"]), shape)
        if not re.fullmatch("FP(16|32|64)|U?INT(8|16|32|64)", found.datatype):
            raise ValueError(f"its input is {found.datatype}, and not numbers")
        if shape[:1] not in ((), (_ANY_SIZE,), (1,)):
            # As Triton declares a model with a `max_batch_size` of 0.
            return replace(found, shape=(1, *shape), is_batched=False)
        return found

    @property
    def takes_one_row(self) -> bool:
        return self.shape[:1] == (1,)

    def fitted(self, rows: NDArray[Any]) -> NDArray[Any]:
        """`rows` in the declared shape and type."""
        rows = self._shaped(rows)
        if self.datatype.startswith("FP"):
            return rows.astype(np.float64 if self.datatype == "FP64" else np.float32)
        if np.abs(rows - rows.round()).max() > _WHOLE:
            raise InputError(
                f"the service takes whole numbers ({self.datatype}). For images, pass "
                "pixels='8bit' and std=1/255; for a table, name its columns in integer="
            )
        return rows.round().astype(np.int64)

    def _shaped(self, rows: NDArray[Any]) -> NDArray[Any]:
        wanted, own = self.shape[1:], rows.shape[1:]
        if not wanted or _fits(own, wanted):
            return rows
        if len(own) == 3 and _fits((*own[1:], own[0]), wanted):
            return np.moveaxis(rows, 1, -1)
        is_flat = wanted in ((math.prod(own),), (_ANY_SIZE,))
        if is_flat or [n for n in own if n != 1] == [n for n in wanted if n != 1]:
            return rows.reshape(len(rows), *wanted)
        raise InputError(f"the service takes rows of shape {wanted}, and the data's are {own}")

    def request(self, rows: NDArray[Any], output: str | None) -> dict[str, Any]:
        shape = rows.shape if self.is_batched else rows.shape[1:]
        tensor = {"name": self.name, "shape": shape, "datatype": self.datatype}
        asked = {} if output is None else {"outputs": [{"name": output}]}
        return {"inputs": [tensor | {"data": rows.ravel()}], **asked}


def read_answers(
    reply: Any, rows: int, output: str | None, class_names: Sequence[str] | None
) -> NDArray[Any]:
    """Scores as float64 or labels as int64, shaped (rows, columns)."""
    outputs = {entry["name"]: entry for entry in reply["outputs"]}
    if output is None:
        usual = [name for name in _USUAL_OUTPUTS if name in outputs]
        output = next(iter(outputs if len(outputs) == 1 else usual), None)
    if output not in outputs:
        raise ValueError(f"its outputs are {list(outputs)}; name one after a # in the address")
    datatype, data = outputs[output]["datatype"], outputs[output]["data"]
    if datatype == "BYTES":
        data = [_class_of(str(name), class_names) for name in np.ravel(data)]
    values = np.array(data, np.float64 if datatype.startswith(("FP", "BF")) else np.int64)
    shape = outputs[output].get("shape") or [rows]
    if values.size == 0 or values.size % rows or (rows > 1 and shape[0] != rows):
        raise ValueError(f"it gave {values.size} values, shaped {shape}, for {rows} rows")
    return values.reshape(rows, -1)


def _class_of(name: str, class_names: Sequence[str] | None) -> int:
    if class_names is not None and name in class_names:
        return class_names.index(name)
    if class_names is None and name.isdecimal():
        return int(name)
    raise ValueError(f"it answered {name!r}; list the classes in RemoteModel(..., class_names=)")


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(other in (own, _ANY_SIZE) for own, other in sizes)
