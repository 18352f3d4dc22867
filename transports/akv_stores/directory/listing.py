"""Getting the status of many files while releasing the GIL only once.

Python's own calls release the GIL for each file, and beside a thread that runs Python it takes 5 ms
to get back. So these calls go through libc, whose `fts` takes a list of paths.
"""

import ctypes
import errno
import os
import re
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_long, c_size_t, c_ushort, c_void_p
from typing import NamedTuple

from akv.backends.calls import blocking, brief, last_error
from akv_stores.directory.reservations import opened

_AT_ONCE = 512  # files in one call, whose results hold the GIL for about a millisecond
_LISTING_BYTES = 48 << 10  # room for about as many directory entries
_VALUE = re.compile(rb"([0-9a-f]{66})\0")
_FTS_NOCHDIR, _FTS_PHYSICAL, _FTS_F = 0x04, 0x10, 8


class FileStatus(NamedTuple):
    size: int
    modified: int  # nanoseconds


class _Stat(ctypes.Structure):
    """The start of `struct stat`, which x86-64 and AArch64 lay out alike in these fields."""

    _fields_ = (
        ("before_size", c_int64 * 6),
        ("size", c_int64),
        ("before_modified", c_int64 * 4),
        ("seconds", c_int64),
        ("nanoseconds", c_int64),
    )


class _Node(ctypes.Structure):
    """`FTSENT`, from <fts.h>."""

    _fields_ = (
        ("cycle_and_parent", c_void_p * 2),
        ("link", c_void_p),
        ("number", c_long),
        ("pointer_and_paths", c_void_p * 3),
        ("errno", c_int),
        ("symfd", c_int),
        ("lengths", c_ushort * 2),
        ("inode_and_device", c_int64 * 2),
        ("nlink", ctypes.c_ulong if os.uname().machine == "x86_64" else ctypes.c_uint),
        ("level", ctypes.c_short),
        ("info", c_ushort),
        ("flags_and_instructions", c_ushort * 2),
        ("stat", c_void_p),
    )


_open, _children, _close = blocking["fts_open"], brief["fts_children"], brief["fts_close"]
_open.argtypes, _open.restype = (POINTER(c_char_p), c_int, c_void_p), c_void_p
_children.argtypes, _children.restype = (c_void_p, c_int), c_void_p
_close.argtypes = (c_void_p,)
_list = blocking["getdirentries"]
_list.argtypes, _list.restype = (c_int, c_char_p, c_size_t, POINTER(c_long)), ctypes.c_ssize_t


def exist(folder: str, names: Sequence[str]) -> list[bool]:
    """Say which names are those of plain files."""
    return [node.info == _FTS_F for node in _nodes(folder, names)]


def values_in(folder: str) -> Iterator[tuple[str, FileStatus]]:
    """Yield each plain file that is named like a value. A file that stays there is never missed."""
    with opened(folder, os.O_DIRECTORY) as descriptor:
        while (names := _next_names(descriptor)) is not None:
            for name, node in zip(names, _nodes(folder, names), strict=True):
                if node.info == _FTS_F:
                    stat = _Stat.from_address(node.stat)
                    yield name, FileStatus(stat.size, stat.seconds * 10**9 + stat.nanoseconds)


def _next_names(descriptor: int) -> list[str] | None:
    records = ctypes.create_string_buffer(_LISTING_BYTES)
    if (size := _list(descriptor, records, len(records), c_long())) < 0:
        raise last_error()
    return [name.decode() for name in _VALUE.findall(records.raw)] if size else None


def _nodes(folder: str, names: Sequence[str]) -> Iterator[_Node]:
    """Yield the result of `lstat` for each name. It is valid only until the next is asked for."""
    prefix = os.fsencode(f"{folder}/")
    for start in range(0, len(names), _AT_ONCE):
        paths = [prefix + name.encode() for name in names[start : start + _AT_ONCE]]
        array = (c_char_p * (len(paths) + 1))(*paths)
        if not (tree := _open(array, _FTS_NOCHDIR | _FTS_PHYSICAL, None)):
            raise last_error()
        try:
            address = _children(tree, 0)  # before any `fts_read`, these are the paths themselves
            while address:
                if (node := _Node.from_address(address)).errno not in (0, errno.ENOENT):
                    raise OSError(node.errno, os.strerror(node.errno), folder)
                yield node
                address = node.link
        finally:
            _close(tree)
