"""Reading files that are in the kernel's page cache, by calls that cannot wait and keep the GIL."""

import ctypes
import errno
import mmap
import os
import struct
from ctypes import c_char, c_char_p, c_int, c_long, c_size_t, c_ssize_t

from akv.backends.calls import blocking, brief

# Opening a file on any other file system may ask a server, even if its name is cached.
_EXT4, _XFS, _BTRFS, _TMPFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994
_RWF_NOWAIT = 8  # some builds of Python lack it
# A tmpfs is all in memory, and refuses RWF_NOWAIT.
_READ_FLAGS = {_EXT4: _RWF_NOWAIT, _XFS: _RWF_NOWAIT, _BTRFS: _RWF_NOWAIT, _TMPFS: 0}

_OPENAT2, _CACHESTAT = c_long(437), c_long(451)
_AT_FDCWD, _RESOLVE_CACHED = c_long(-100), 0x20
# Updating the access time could wait for the journal, and opening a FIFO for its writer.
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
_HOW = struct.pack("3Q", _FLAGS, 0, _RESOLVE_CACHED)
_HOW_BYTES, _NO_FLAGS = c_size_t(len(_HOW)), c_long(0)
_WHOLE_FILE = bytes(16)
_PageCounts = ctypes.c_uint64 * 5  # the first count is of the pages that are in the cache
_TWO_BUFFERS = struct.Struct("PNPN")
_EXCESS = c_char()  # a value that is too long reaches this byte, which nobody reads

_syscall, _close, _preadv2 = brief["syscall"], brief["close"], brief["preadv2"]
_preadv2.argtypes, _preadv2.restype = (c_int, c_char_p, c_int, c_long, c_int), c_ssize_t


class CachedFiles:
    """Reads the files of one folder from the page cache."""

    def __init__(self, folder: bytes, read_flags: int) -> None:
        self._prefix, self._read_flags = folder + b"/", read_flags

    @classmethod
    def of(cls, folder: str) -> "CachedFiles | None":
        """Return a reader, or `None` if the kernel or the file system cannot promise not to wait.

        This call itself may wait.
        """
        path, status = os.fsencode(folder), (ctypes.c_ulong * 32)()  # it starts with the type
        if blocking.statfs(path, status) or status[0] not in _READ_FLAGS:
            return None
        if (probe := _open(path)) >= 0:
            _close(probe)
        elif ctypes.get_errno() != errno.EAGAIN:
            return None
        return cls(path, _READ_FLAGS[status[0]])

    def read(self, name: str, buffer: memoryview) -> bool:
        """Fill `buffer`, if the file is all in memory and is of exactly that size."""
        if not buffer or (file := _open(self._prefix + name.encode())) < 0:
            return False
        try:
            # Where the kernel can tell, ask first: even with RWF_NOWAIT, a miss starts read-ahead.
            pages, size = _PageCounts(), len(buffer)
            unknown = _syscall(_CACHESTAT, c_long(file), _WHOLE_FILE, pages, _NO_FLAGS)
            if not unknown and pages[0] * mmap.PAGESIZE < size:
                return False
            address = ctypes.addressof(c_char.from_buffer(buffer))
            buffers = _TWO_BUFFERS.pack(address, size, ctypes.addressof(_EXCESS), 1)
            return bool(_preadv2(file, buffers, 2, 0, self._read_flags) == size)
        finally:
            _close(file)


def _open(path: bytes) -> int:
    """Open a file whose whole path is cached, or return -1."""
    return int(_syscall(_OPENAT2, _AT_FDCWD, path, _HOW, _HOW_BYTES))
