"""Keeping standard output for a program to read."""

import atexit
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from brinkline.core.streams import STANDARD_OUTPUT, output_sent_to

_STANDARD_ERROR = 2


@contextmanager
def output_on_stderr() -> Iterator[None]:
    """By descriptor too, since compiled code and child processes go round `sys.stdout`."""
    stream = sys.stdout
    stream.flush()
    with output_sent_to(_STANDARD_ERROR), redirect_stdout(sys.stderr):
        try:
            yield
        finally:
            stream.flush()
            # Runs before the model's own exit handlers, and before C's buffers are flushed.
            atexit.register(os.dup2, _STANDARD_ERROR, STANDARD_OUTPUT)


def escape_unprintable(encoding: str | None = None) -> None:
    """A name that standard output cannot encode must not end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False), flush=True)
