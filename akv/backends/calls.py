"""System calls for the data path, with the GIL kept or released as the caller chooses.

Beside a thread that runs Python, getting the GIL back takes 5 ms. Python's own wrappers release it
for every call, even one that cannot block.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

brief = ctypes.PyDLL(None, use_errno=True)
"""libc, for calls that never block. They keep the GIL."""
blocking = ctypes.CDLL(None, use_errno=True)
"""libc, for calls that may block or take long. They release the GIL."""


def last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))


_INT, _SIZE, _POINTER = ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
for _libc in brief, blocking:
    for _name, _arguments in {
        "read": (_INT, _POINTER, _SIZE),
        "write": (_INT, _POINTER, _SIZE),
        "send": (_INT, _POINTER, _SIZE, _INT),
        "recv": (_INT, _POINTER, _SIZE, _INT),
        "sendmsg": (_INT, _POINTER, _INT),
        "recvmsg": (_INT, _POINTER, _INT),
    }.items():
        _function = getattr(_libc, _name)
        _function.argtypes, _function.restype = _arguments, ctypes.c_ssize_t
    _libc.ppoll.argtypes = _POINTER, ctypes.c_ulong, _POINTER, _POINTER


def would_block() -> bool:
    """Whether the call that has just failed only needs to be made again later."""
    return ctypes.get_errno() in (errno.EAGAIN, errno.EINTR)


@contextmanager
def borrowed(descriptor: int, *, blocks: bool) -> Iterator[socket.socket]:
    """Wrap a descriptor in a Python socket for a while, without taking ownership of it."""
    wrapper = socket.socket(fileno=descriptor)
    try:
        wrapper.setblocking(blocks)  # whatever default timeout the host has set
        yield wrapper
    finally:
        wrapper.detach()
