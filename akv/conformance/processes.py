"""What the child processes of both suites need."""

import ctypes
import os
import signal
import sys

START_LIMIT = 90.0  # importing torch on a busy machine
_PR_SET_PDEATHSIG = 1


def environment() -> dict[str, str]:
    """Return an environment in which a child imports the backend from where this process did."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def die_with_parent() -> None:
    """Have the kernel kill this process with its parent, which a frozen process cannot notice."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
