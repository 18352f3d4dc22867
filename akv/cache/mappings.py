"""Mappings of host memory that, unlike Python's, last until they are unmapped by address."""

import ctypes
import mmap
import os

MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000  # on x86-64 and Arm

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_anonymous(start: int, size: int, protection: int, flags: int) -> int:
    flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (address := int(libc.mmap(start, size, protection, flags, -1, 0))) == -1:
        raise last_error()
    return address


def last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
