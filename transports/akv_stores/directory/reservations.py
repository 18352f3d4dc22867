"""Reserving room for values that are being written.

A reservation is a folder named `<token>-<bytes>`, into which the values are written. It belongs to
the process that has locked the file `lock` in it. The kernel drops that lock when the process dies,
and the next process to try the lock removes the folder. Nobody ever waits for the lock.
"""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_RESERVATION = re.compile(r"[0-9a-f]{32}-([0-9]+)")
_MARK = "cafe0002"  # starts the token of a writer that tries again if it loses its reservation
_GRACE = 60.0


@contextmanager
def opened(path: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def reserving(folder: str, size: int) -> Iterator[str]:
    """Yield the path of a new reservation, and then remove it with all that it holds.

    Raises:
        FileNotFoundError: Another process took it for a dead one before it was locked.
    """
    os.mkdir(path := f"{folder}/{_MARK}{secrets.token_hex(12)}-{size}", 0o700)
    try:
        with _locking(path) as ours:
            if not ours:
                raise FileNotFoundError(f"another process is removing {path!r}")
            yield path
    finally:
        _remove(path)


def reserved(folder: str, but: str | None) -> int:
    """Add up the reservations of live writers, except the one at `but`. Remove the dead ones."""
    total = 0
    for name in os.listdir(folder):
        if (match := _RESERVATION.fullmatch(name)) and (path := f"{folder}/{name}") != but:
            with suppress(FileNotFoundError, NotADirectoryError):
                if (name.startswith(_MARK) or not _just_made(path)) and _survives(path):
                    total += int(match[1])
    return total


def _just_made(path: str) -> bool:
    """Whether a reservation is so new that its writer may not have locked it yet.

    An older release fails its write if it loses such a reservation, so it must be left alone.
    """
    return set(os.listdir(path)) <= {"lock"} and time.time() - os.path.getmtime(path) < _GRACE


def _survives(path: str) -> bool:
    with _locking(path) as dead:
        if dead:
            _remove(path)
    return not dead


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
    """Remove a reservation. If that fails, the next writer finds it dead and removes it."""
    with suppress(OSError):
        os.unlink(f"{path}/lock")
    try:
        os.rmdir(path)  # which needs no descriptor
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
