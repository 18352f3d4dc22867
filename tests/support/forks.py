"""The process's one fork server, which spares each child the seconds that importing torch takes."""

import multiprocessing
import os
import runpy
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


def run_module(name, end):
    """As `python -m name`, with the socket `end` for standard input and output."""
    for descriptor in 0, 1:
        os.dup2(end.fileno(), descriptor)
    sys.stdin = os.fdopen(0)
    sys.modules.pop(name, None)
    runpy.run_module(name, run_name="__main__")
