"""Keeping standard output for a program to read."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_OUT, _ERROR = 1, 2


@contextmanager
def output_on_stderr() -> Iterator[None]:
    """By descriptor too, since compiled code and child processes go round `sys.stdout`."""
    sys.stdout.flush()
    kept, stream = os.dup(_OUT), sys.stdout
    os.dup2(_ERROR, _OUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stream.flush()
        os.dup2(kept, _OUT)
        os.close(kept)
        # Runs before the model's own exit handlers, and before C's buffers are flushed.
        atexit.register(os.dup2, _ERROR, _OUT)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False), flush=True)
