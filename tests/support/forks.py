"""The process's one fork server, which spares each child the seconds that importing torch takes."""

import multiprocessing
import os
import sys
from functools import cache
from multiprocessing import forkserver
from unittest import mock

_PRELOADED = []


def preload(*modules):
    """Call this on import, so that the server knows every module before the first child."""
    _PRELOADED.extend(modules)


@cache
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    # Older fork servers ignore their parent's path, and skip in silence what they cannot import.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return context
