"""What the child processes of both suites need."""

import ctypes
import os
import signal
import sys

START_LIMIT = 90.0  # importing torch on a busy machine
_PR_SET_PDEATHSIG = 1


def environment() -> dict[str, str]:
    """Lets a child import the backend under test from wherever this process did."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def die_with_parent() -> None:
    """A frozen process cannot notice that the test run has been killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
