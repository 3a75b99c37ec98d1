"""The options of a method that users ask for by name."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from brinkline.core.errors import InputError
from brinkline.inputs.arguments import read_count


def check_options(name: str, run: Callable[..., object], options: dict[str, Any]) -> None:
    """Against the signature of `run`: an int is a count, a float is not negative, and so on."""
    _, *parameters = inspect.signature(run).parameters.values()
    declared = {parameter.name: parameter.annotation for parameter in parameters}
    for key, value in options.items():
        if key not in declared:
            raise InputError(
                f"{name} has no option {key!r}; it has: {', '.join(declared) or 'none'}"
            )
        kind = declared[key]
        allowed = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
        words = [word for one in allowed if get_origin(one) is Literal for word in get_args(one)]
        if value is None and type(None) in allowed:
            continue
        if words and not (isinstance(value, str) and value in words):
            raise InputError(f"{key} must be one of {', '.join(words)}, not {value!r}")
        if bool in allowed and value not in (True, False):
            raise InputError(f"{key} must be true or false (1 or 0), not {value!r}")
        if int in allowed:
            read_count(value, key)
        elif float in allowed and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"{key} must be a number that is not negative, not {value!r}")
