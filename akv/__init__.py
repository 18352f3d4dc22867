"""Move a language model's KV cache between serving workers.

A timeout never authorises memory reuse: pages come back only on proof that nothing can touch them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from akv.api import *  # noqa: F403
else:
    # On first use: importing torch takes seconds, in which a command must catch Ctrl-C.

    def __getattr__(name: str) -> object:
        api = import_module("akv.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'akv' has no attribute {name!r}")
        return globals().setdefault(name, getattr(api, name))

    def __dir__() -> list[str]:
        return import_module("akv.api").__all__
