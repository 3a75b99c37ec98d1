"""How robust is a classifier, really?"""

import sys
from importlib import import_module
from pathlib import PurePath
from typing import TYPE_CHECKING

from brinkline.core.importing import collector_paused

if TYPE_CHECKING:
    from brinkline.api import *  # noqa: F403
    from brinkline.api import __all__ as __all__
else:

    def _api():
        with collector_paused():
            return import_module("brinkline.api")

    def __getattr__(name):
        # While the library is being imported it has no names yet, and a subpackage is meant.
        if name not in ("__all__", *getattr(_api(), "__all__", ())):
            raise AttributeError(f"module 'brinkline' has no attribute {name!r}")
        return getattr(_api(), name)

    def __dir__():
        return {*globals(), *_api().__all__}

    # torch takes seconds to import, so the command loads the library only once it has work to do.
    _PROGRAM = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    if PurePath(_PROGRAM).stem != "brinkline":
        _api()
