"""How robust is a classifier, really?"""

import sys
from importlib import import_module
from pathlib import PurePath
from typing import TYPE_CHECKING

# torch takes seconds to import, so the command loads the library only once it has work to do.
_PROGRAM = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])

if TYPE_CHECKING or PurePath(_PROGRAM).stem != "brinkline":
    from brinkline.api import *  # noqa: F403
    from brinkline.api import __all__ as __all__
else:

    def __getattr__(name):
        api = import_module("brinkline.api")
        if name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'brinkline' has no attribute {name!r}")
        return getattr(api, name)
