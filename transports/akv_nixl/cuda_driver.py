"""Calling the CUDA driver, which torch has loaded and initialised by now."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache

NOT_READY = 600
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def call(name: str, *arguments: object, brief: bool = False, allow: int = 0) -> int:
    """Call a function of the driver, and return its status.

    Args:
        brief: The function never waits for the device, so the call keeps the GIL.
        allow: A status, besides success, that is not an error.

    Raises:
        RuntimeError: The call failed.
    """
    status: int = getattr(_library(brief), name)(*arguments)
    if status not in (0, allow):
        _library(brief).cuGetErrorName(status, byref(error := c_char_p()))
        raise RuntimeError(f"{name} failed: {(error.value or b'CUDA error %d' % status).decode()}")
    return status


def work_on(gpu: int) -> None:
    """Prepare this thread for calls into CUDA, whether akv or UCX makes them.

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
def _library(brief: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if brief else ctypes.CDLL)("libcuda.so.1")
