"""Room for values that are being written: a folder named `<token>-<bytes>`, which they go into.

A claim belongs to whoever has locked the file `lock` in it. The kernel drops that lock when its
holder dies, and the next process to try it removes the folder. Nobody ever waits for the lock.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CLAIM = re.compile(r"[0-9a-f]{32}-([0-9]+)")


@contextmanager
def opened(path: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def claiming(folder: str, size: int) -> Iterator[str]:
    """Yield the path of a new claim, and then remove it with all that it holds.

    Raises:
        FileNotFoundError: Another process took it for a dead one before it was locked.
    """
    os.mkdir(path := f"{folder}/{secrets.token_hex(16)}-{size}", 0o700)
    try:
        with _locking(path) as ours:
            if not ours:
                raise FileNotFoundError(f"another process is removing {path!r}")
            yield path
    finally:
        _remove(path)


def claimed(folder: str, but: str | None) -> int:
    """Add up the claims of live writers, leaving out the one at `but`, and remove the dead ones."""
    total = 0
    for name in os.listdir(folder):
        if (match := _CLAIM.fullmatch(name)) and (path := f"{folder}/{name}") != but:
            with suppress(FileNotFoundError, NotADirectoryError), _locking(path) as dead:
                if dead:
                    _remove(path)
                else:
                    total += int(match[1])
    return total


@contextmanager
def _locking(path: str) -> Iterator[bool]:
    with opened(f"{path}/lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            taken = False
        else:
            taken = True
        yield taken


def _remove(path: str) -> None:
    """What cannot be removed now is a dead claim, which the next writer removes."""
    with suppress(OSError):
        os.unlink(f"{path}/lock")
    try:
        os.rmdir(path)  # which needs no descriptor
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
