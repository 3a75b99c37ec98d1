"""Words of the command line to values."""

import os
from typing import Any

from brinkline.core.errors import InputError

_NOT_A_METHODS = {"model", "data", "recipe", "progress", "command", "run", "json", "fail_under"}


def number(text: str, flag: str) -> float:
    from brinkline.inputs.threat import read_number

    return read_number(text, flag)


def numbers(text: str, flag: str) -> list[float]:
    return [number(part, flag) for part in text.strip("()[]").replace(",", " ").split()]


def literal(text: str, flag: str = "") -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = number(text, flag)
    except InputError:
        return text
    return int(value) if value.is_integer() else value


def method_keywords(arguments: list[str]) -> dict[str, Any]:
    """`--step-size 1/255 --steps=5` to the method's own keywords."""
    words = [part for word in arguments for part in word.split("=", 1)]
    names, values = words[::2], words[1::2]
    keywords = [name[2:].replace("-", "_") for name in names]
    if taken := _NOT_A_METHODS.intersection(keywords):
        raise InputError(f"this command has no option --{min(taken).replace('_', '-')}")
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(
            "write the method's options as --name value, with true or false for a switch, "
            f"not {' '.join(arguments)!r}"
        )
    return dict(zip(keywords, map(literal, values), strict=True))


def in_team(keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, joining the other processes if torchrun started this one."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return keywords
    if "devices" in keywords:
        raise InputError("torchrun already gives each process a device, so leave out --devices")
    from brinkline.evaluation.running.launching import TORCHRUN_COMMAND

    return keywords | {"devices": TORCHRUN_COMMAND}


def best_device(keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, with a GPU if there is one and the user named no device."""
    import torch

    if keywords.keys() & {"device", "devices"} or not torch.cuda.is_available():
        return keywords
    return keywords | {"device": "cuda"}
