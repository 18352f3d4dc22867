"""System calls for the data path, with the GIL kept or released as the caller chooses.

Beside a thread that runs Python, getting the GIL back takes 5 ms. Python's own wrappers release it
for every call, even one that cannot block.
"""

import ctypes
import os

brief = ctypes.PyDLL(None, use_errno=True)
"""libc, for calls that never block. They keep the GIL."""
blocking = ctypes.CDLL(None, use_errno=True)
"""libc, for calls that may block or take long. They release the GIL."""


def last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
