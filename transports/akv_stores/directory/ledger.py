"""How the processes that share a directory keep it within its limit.

    akv-store/entries/<name>            a value; its modification time is its last use
    akv-store/pending/<token>-<bytes>/  a claim: room for values that are being written into it
    akv-store/ledger                    the bytes in entries/, and the lock for all changes

A writer holds the lock while it claims room and while it moves its values into place, but not while
it writes them. Readers take no lock.
"""

import bisect
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

BLOCK = 4096

_CANDIDATES = 65_536  # for eviction, remembered from one scan
_ENTRY = re.compile(r"[0-9a-f]{66}")
_CLAIM = re.compile(r"[0-9a-f]{32}-([0-9]+)")
_COUNT = re.compile(rb"[0-9]{20}\n")


def charge(size: int) -> int:
    """What a value counts for: whole blocks, and at least one."""
    return max(-(-size // BLOCK), 1) * BLOCK


@contextmanager
def opened(path: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@dataclass
class Claim:
    """Its writer holds a lock on a file in it, which the kernel drops if the writer dies."""

    path: str
    lock: int
    released: bool = False

    def release(self) -> None:
        """Outside the ledger's lock, another writer may take it for dead, which costs a scan."""
        if not self.released:
            self.released = True
            os.close(self.lock)
            shutil.rmtree(self.path, ignore_errors=True)


class Ledger:
    """Call its methods only inside `locked`, which excludes other threads as it does processes."""

    def __init__(self, path: str, limit: int) -> None:
        self.root = os.path.join(path, "akv-store")
        self.entries, self._pending = f"{self.root}/entries", f"{self.root}/pending"
        self._path, self._limit = path, limit
        self._file = -1
        self._used = self._claimed = 0
        self._candidates: list[tuple[int, str]] = []  # by age, the oldest last

    def make_folders(self) -> None:
        for folder in self._path, self.root, self.entries, self._pending:
            os.makedirs(folder, 0o700, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not (os.path.isdir(self.entries) and os.path.isdir(self._pending)):
            self.make_folders()
        with opened(f"{self.root}/ledger", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                self._file = ledger
                self._sweep()
                if _COUNT.fullmatch(count := os.pread(ledger, 21, 0)):
                    self._used = int(count)
                else:
                    self._scan()
                try:
                    yield
                finally:
                    self._save()
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would leave it with a forked child

    def claim(self, size: int) -> Claim | None:
        """Evict to make room. Return `None` if other writers have claimed too much for now."""
        if (room := self._limit - self._claimed - size) < 0:
            return None
        while self._used > room:
            self._evict(down_to=room)
        path = f"{self._pending}/{secrets.token_hex(16)}-{size}"
        os.mkdir(path, 0o700)
        try:
            claim = Claim(path, os.open(f"{path}/lock", os.O_RDWR | os.O_CREAT, 0o600))
        except OSError:
            os.rmdir(path)
            raise
        fcntl.flock(claim.lock, fcntl.LOCK_EX)
        return claim

    def commit(self, claim: Claim, sizes: Mapping[str, int]) -> None:
        """Move the values that have these names and sizes into place, and release their claim."""
        for name, size in sizes.items():
            replaced = self._status(name)
            os.rename(f"{claim.path}/{name}", f"{self.entries}/{name}")
            self._used += charge(size) - (charge(replaced.st_size) if replaced else 0)
        self._save()  # first, or a kill in between would leave no sign that the count is short
        claim.release()

    def remove(self, name: str, last_used: int | None = None) -> None:
        """With `last_used`, spare a value that has been used since."""
        if (status := self._status(name)) and last_used in (None, status.st_mtime_ns):
            with suppress(FileNotFoundError):
                os.unlink(f"{self.entries}/{name}")
            self._used -= charge(status.st_size)

    def free(self, size: int) -> bool:
        """Evict `size` bytes whatever the limit, or all there is. Say whether there was any."""
        before, target = self._used, max(self._used - size, 0)
        while self._used > target:
            self._evict(down_to=target)
        return self._used < before

    def _evict(self, down_to: int) -> None:
        # Whatever was written or used since the scan is newer than every candidate.
        if not self._candidates:
            self._scan()
        while self._candidates and self._used > down_to:
            age, name = self._candidates.pop()
            self.remove(name, last_used=-age)

    def _scan(self) -> None:
        used, oldest = 0, list[tuple[int, str]]()
        with os.scandir(self.entries) as entries:
            for entry in entries:
                if _ENTRY.fullmatch(entry.name) and (status := self._status(entry.name)):
                    used += charge(status.st_size)
                    # One sort at the end would keep the GIL from the loop for all its length.
                    bisect.insort(oldest, (-status.st_mtime_ns, entry.name))
                    if len(oldest) > _CANDIDATES:
                        del oldest[0]
        self._used, self._candidates = used, oldest

    def _sweep(self) -> None:
        """Add up the claims of live writers, and remove those of dead ones."""
        self._claimed = 0
        for name in os.listdir(self._pending):
            if not (match := _CLAIM.fullmatch(name)):
                continue
            if _is_locked(f"{self._pending}/{name}/lock"):
                self._claimed += int(match[1])
            else:
                os.ftruncate(self._file, 0)  # it may have added values and not counted them
                shutil.rmtree(f"{self._pending}/{name}", ignore_errors=True)

    def _save(self) -> None:
        try:
            os.pwrite(self._file, b"%020d\n" % self._used, 0)
        except OSError:
            os.ftruncate(self._file, 0)  # no count is better than a stale one

    def _status(self, name: str) -> os.stat_result | None:
        try:
            status = os.lstat(f"{self.entries}/{name}")
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None


def _is_locked(path: str) -> bool:
    try:
        with opened(path, os.O_RDWR) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
