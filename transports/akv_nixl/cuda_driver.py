"""Calling the CUDA driver, which torch has loaded and initialised by now."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def call(name: str, *arguments: object) -> None:
    """Call a function of the driver, and raise `RuntimeError` if it fails."""
    if status := getattr(_library(), name)(*arguments):
        _library().cuGetErrorName(status, byref(error := c_char_p()))
        raise RuntimeError(f"{name} failed: {(error.value or b'CUDA error %d' % status).decode()}")


def work_on(gpu: int) -> None:
    """Prepare this thread for the calls that UCX makes into CUDA.

    Those calls use the thread's current context. They also query events, which by default spoils a
    graph that any other thread is capturing.
    """
    call("cuDeviceGet", byref(device := c_int()), gpu)
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    try:
        call("cuCtxSetCurrent", context)
    finally:
        call("cuDevicePrimaryCtxRelease_v2", device)  # torch keeps the context of the cache
    call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED)))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
