"""Calling the UCX that NIXL has loaded, and keeping its event thread running.

That thread accepts the connections of every agent in the process. UCX starts it with the first
handler of a descriptor and stops it with the last. If it cannot be started, for want of a thread or
of three descriptors, UCX aborts the process.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from akv.backends.shortages import require_threads, spare_descriptors
from akv_nixl.library import bare_agent

_THREAD_MODE = 1  # UCS_ASYNC_MODE_THREAD_SPINLOCK
_TO_START = 16  # descriptors, with room for what other threads take meanwhile


@contextmanager
def event_thread() -> Iterator[None]:
    """Keep UCX's event thread running, by a handler that is never called. This blocks."""
    with ExitStack() as stack:
        with spare_descriptors(_TO_START):  # or NIXL would find no plug-in
            pass
        ucs = library()
        stack.callback(os.close, silent := os.eventfd(0, os.EFD_CLOEXEC))
        with spare_descriptors(_TO_START):
            require_threads(1)
        harmless = ctypes.CDLL(None).getpid
        if status := ucs.ucs_async_set_event_handler(_THREAD_MODE, silent, 0, harmless, None, None):
            raise RuntimeError(f"UCX could not watch a descriptor: error {status}")
        stack.callback(remove_handler, silent)
        yield


def remove_handler(descriptor: int) -> None:
    library().ucs_async_remove_handler(descriptor, 1)


def printed(write_to: Callable[[ctypes.c_void_p], object]) -> str:
    """Return what a C function writes to the `FILE *` that it is given."""
    libc, text, size = ctypes.CDLL(None), ctypes.c_char_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    if not (stream := ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))):
        raise MemoryError
    try:
        write_to(stream)
        libc.fflush(stream)
        return os.fsdecode(text.value or b"")
    finally:
        libc.fclose(stream)
        libc.free(text)


@functools.cache
def library() -> ctypes.CDLL:
    """Return NIXL's UCX plug-in. Symbols looked up in it come from the UCX that NIXL uses."""
    bare_agent("akv-loader").getPluginParams("UCX")
    return ctypes.CDLL("libplugin_UCX.so", os.RTLD_NOLOAD)
