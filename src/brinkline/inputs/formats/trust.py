"""Which of torch's operations a stored model may use without being trusted."""

import re
from pathlib import Path

from brinkline.core.errors import InputError

# These reach files or other processes, or skip the checks that keep them inside a tensor.
UNSAFE = re.compile(r"save|from_file|rpc_\w+|\w*PythonOp|_unsafe_(?!view)\w+|_reshape_alias|set_")


def refusal(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} {reason}, so loading it could run code. If you trust the file as you would a "
        "program, pass trust_code=True (--trust-code)"
    )
