"""Libraries that only some users need."""

from collections.abc import Iterator
from contextlib import contextmanager

from brinkline.core.errors import InputError
from brinkline.core.importing import collector_paused


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except ImportError as error:
        raise InputError(f"{error}; install it with: pip install 'brinkline[{extra}]'") from error
