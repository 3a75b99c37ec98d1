"""Standard output as compiled code sees it, which goes round `sys.stdout`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

STANDARD_OUTPUT = 1


@contextmanager
def output_sent_to(descriptor: int) -> Iterator[None]:
    kept = os.dup(STANDARD_OUTPUT)
    os.dup2(descriptor, STANDARD_OUTPUT)
    try:
        yield
    finally:
        os.dup2(kept, STANDARD_OUTPUT)
        os.close(kept)
