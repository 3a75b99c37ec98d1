"""Classes by the names that people type."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from brinkline.core.errors import InputError

_MOST_SHOWN = 6


class ClassNames:
    """A name such as "tabby, tabby cat" is found by all of it, and by either synonym."""

    def __init__(self, names: Sequence[str], codes: Sequence[str] = ()) -> None:
        self.names = [str(name) for name in names]
        # The first spelling that knows a name decides.
        self._exact, self._whole, self._synonyms = (
            defaultdict[str, list[int]](list) for _ in "123"
        )
        for index, name in enumerate(self.names):
            self._exact[name].append(index)
            self._whole[_plain(name)].append(index)
            for synonym in {_plain(part) for part in name.split(",")}:
                self._synonyms[synonym].append(index)
        for index, code in enumerate(codes):
            self._whole[_plain(code)].append(index)

    def matches(self, name: str) -> list[int]:
        plain = _plain(name)
        return self._exact.get(name) or self._whole.get(plain) or self._synonyms.get(plain, [])

    def index(self, name: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            choices = "; ".join(f"{index} ({self.names[index]})" for index in found[:_MOST_SHOWN])
            raise InputError(f"{name!r} names several classes; give one index: {choices}")
        if not found:
            raise InputError(f"there is no class {name!r}. {self._hint(_plain(name))}")
        return found[0]

    def _hint(self, name: str) -> str:
        close = difflib.get_close_matches(name, self._synonyms, 3, 0.7)
        close += [known for known in self._synonyms if name in known.split() and known not in close]
        if close:
            return f"Did you mean {' or '.join(map(repr, close[:_MOST_SHOWN]))}?"
        more = f" and {len(self.names) - 10} more" if len(self.names) > 10 else ""
        return f"The classes are {', '.join(map(repr, self.names[:10]))}{more}"


def declared_names(network: Any) -> list[str] | None:
    names = getattr(network, "class_names", None)
    return None if names is None else by_index(names)


def by_index(names: Sequence[Any] | Mapping[Any, Any]) -> list[str]:
    """From a list, or from a dictionary that pairs indices and names either way round."""
    if not isinstance(names, Mapping):
        return [str(name) for name in names]
    is_by_index = all(str(key).isdecimal() for key in names)
    try:
        known = {int(k if is_by_index else v): v if is_by_index else k for k, v in names.items()}
    except (TypeError, ValueError):
        raise InputError("class_names must be a list, or pair class indices with names") from None
    return [str(known.get(index, index)) for index in range(max(known, default=-1) + 1)]


def with_indices(targets: Any, names: Sequence[str] | None) -> Any:
    """`targets`, with each class name in it replaced by its index."""
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "UO":
        targets = targets.tolist()
    given = [targets] if isinstance(targets, str) else targets
    if not (isinstance(given, list | tuple) and any(isinstance(one, str) for one in given)):
        return targets
    known = ClassNames(names or ())

    def index_of(target: Any) -> Any:
        if not isinstance(target, str):
            return target
        if target.strip().isdecimal() and not known.matches(target):
            return int(target)
        if not known.names:
            raise InputError(
                f"the target must be a class index, not {target!r}: neither the model nor the "
                "data names its classes"
            )
        return known.index(target)

    return [index_of(target) for target in given]


def texts_in(values: Any) -> np.ndarray | None:
    """`values` as a flat array of text; None if they are anything else."""
    if isinstance(values, Tensor):
        return None
    try:
        flat = np.asarray(values).ravel()
    except (TypeError, ValueError, RuntimeError):
        return None
    return flat.astype(str) if len(flat) and isinstance(flat[0], str) else None


def folded(name: str) -> str:
    """Without letter case, and with accents spelt one way: macOS splits them off in file names."""
    return unicodedata.normalize("NFKC", name).casefold()


def _plain(name: str) -> str:
    return " ".join(re.sub("[_-]", " ", folded(name)).split())
