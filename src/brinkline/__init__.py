"""How robust is a classifier, really?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from brinkline.api import *  # noqa: F403
else:

    def __getattr__(name):
        """torch takes seconds to import, and `brinkline --help` does without it."""
        api = import_module("brinkline.api")
        if name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'brinkline' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__():
        return import_module("brinkline.api").__all__
