"""How the processes that share a directory keep it within its limit, with none waiting for another.

    akv-store/entries/<name>   a value; its modification time is its last use
    akv-store/pending/         the reservations of writers: see `reservations`
    akv-store/count/           the bytes in entries/: see `count`
    akv-store/ledger           the count of an older release, which may be sharing the directory

A writer first makes its reservation, and then evicts until the count and all reservations fit the
limit. So the later of two writers makes room for both.

A value is counted before it is moved into place, and subtracted after it is removed. So a process
that stops between two steps leaves the count too high. It is too low only by a value that is
evicted just as a writer replaces it. The scan that chooses what to evict corrects both.
"""

import bisect
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from akv_stores.directory.count import Count, SharedCount
from akv_stores.directory.listing import values_in
from akv_stores.directory.reservations import reserved, reserving

BLOCK = 4096
BATCHES = 16  # a reservation is at most 1/BATCHES of the limit, so that it evicts little

_CANDIDATES = 65_536  # for eviction, remembered from one scan
_ROUND = 64  # values that are evicted before the count shows it


def charge(size: int) -> int:
    """Return the bytes that a value counts for: whole blocks, and at least one."""
    return max(-(-size // BLOCK), 1) * BLOCK


class DirectoryQuota:
    """Keeps the directory within its limit, for one store, whose threads take turns.

    `evicted` is told the names that it evicts, on the thread that evicts them.
    """

    def __init__(self, path: str, limit: int, evicted: Callable[[list[str]], None]) -> None:
        self._evicted = evicted
        self._path, self._limit, self._root = path, limit, os.path.join(path, "akv-store")
        self.entries, self._pending = f"{self._root}/entries", f"{self._root}/pending"
        self._count = SharedCount(f"{self._root}/count")
        self._turn = threading.Lock()
        self._candidates: list[tuple[int, str]] = []  # by age, the oldest last
        self._caught_up: Count | None = None

    def make_folders(self) -> None:
        for folder in self._path, self._root, self.entries, self._pending:
            os.makedirs(folder, 0o700, exist_ok=True)

    @contextmanager
    def room_for(self, size: int) -> Iterator[str]:
        """Reserve room and evict for it. Yield the folder to write values into.

        Raises:
            FileNotFoundError: Here or in `commit`, the reservation or the store has been removed.
                Call `make_folders`, and start again.
        """
        with reserving(self._pending, size) as reservation:
            with self._changing():
                self._catch_up(reservation)
                # Frozen writers keep their reservations, which must not crowd out all the values.
                others = min(reserved(self._pending, but=reservation), self._limit // 2)
                self._trim(self._limit - size - others, reservation)
            yield reservation

    def commit(self, reservation: str, sizes: Mapping[str, int]) -> None:
        """Move the values that have these names and sizes from their reservation into place."""
        total = sum(map(charge, sizes.values()))
        with self._changing():
            count = self._count.change(
                self._count.read(), lambda count: count._replace(added=count.added + total)
            )
            if count is None:
                raise FileNotFoundError(f"the count in {self._root!r} has been removed")
            surplus = total
            try:
                for name, size in sizes.items():
                    replaced = self._status(name)
                    os.rename(f"{reservation}/{name}", f"{self.entries}/{name}")
                    surplus -= charge(size) - (charge(replaced.st_size) if replaced else 0)
            finally:
                self._subtract(surplus, count)
            if count.used - surplus > self._limit:  # the reservations came to more than half of it
                self._trim(self._limit, reservation)

    def remove(self, names: Iterable[str]) -> None:
        with self._changing():
            count = self._count.read()
            self._subtract(sum(map(self._unlink, names)), count)

    def free(self, size: int) -> bool:
        """Evict up to `size` bytes, whatever the limit. Return whether any were freed."""
        freed = 0
        with self._changing():
            while freed < size and (self._candidates or self._recount(None)):
                freed += self._evict(size - freed, self._count.read())
        return freed > 0

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._turn:
            try:
                yield
            except BaseException:
                self._candidates = []  # the count may be too high, so scan before evicting for it
                raise

    def _trim(self, most: int, reservation: str) -> None:
        while (count := self._count.read()) and count.used > max(most, 0):
            if self._candidates:
                self._evict(count.used - most, count)
            elif not self._recount(reservation):
                return

    def _evict(self, size: int, count: Count | None) -> int:
        """Evict the oldest candidates, for up to `size` bytes, and return the bytes freed.

        Any value that was written or used since the scan is newer than every candidate.
        """
        freed, names = 0, list[str]()
        try:
            for _ in range(min(_ROUND, len(self._candidates))):
                if freed >= size:
                    break
                age, name = self._candidates.pop()
                if room := self._unlink(name, last_used=-age):
                    freed += room
                    names.append(name)
        finally:
            if names:
                self._evicted(names)
        self._subtract(freed, count)
        return freed

    def _unlink(self, name: str, last_used: int | None = None) -> int:
        """Return the room that this frees. With `last_used`, spare a value that was used since."""
        if (status := self._status(name)) and last_used in (None, status.st_mtime_ns):
            with suppress(FileNotFoundError):
                os.unlink(f"{self.entries}/{name}")
                return charge(status.st_size)
        return 0

    def _subtract(self, size: int, before: Count | None) -> None:
        """Subtract `size` from the count, unless a recount since `before` may have done so."""

        def less(count: Count) -> Count:
            stale = before is None or count.epoch != before.epoch
            return count if stale else count._replace(removed=count.removed + size)

        self._count.change(before, less)

    def _recount(self, reservation: str | None) -> bool:
        """Scan, and correct the count if it cannot be right. Return whether there is any value.

        Other processes write and evict meanwhile, so the scan gives only bounds for the true count.
        """
        before = self._count.read()
        arriving = reserved(self._pending, but=reservation)  # perhaps counted, and not yet in place
        found = self._scan()

        def corrected(count: Count) -> Count:
            if before is None or count.epoch != before.epoch:
                return count
            least = found - (count.removed - before.removed)
            most = found + (count.added - before.added) + arriving
            return count if least <= count.used <= most else count.set_to(most)

        self._count.change(self._count.read(), corrected)
        return bool(self._candidates)

    def _scan(self) -> int:
        """Choose the candidates, and return the bytes of all values."""
        used, oldest = 0, list[tuple[int, str]]()
        for name, status in values_in(self.entries):
            used += charge(status.size)
            if len(oldest) < _CANDIDATES or status.modified < -oldest[0][0]:
                # A single sort at the end would hold the GIL, and so stall the loop, until it was
                # over.
                bisect.insort(oldest, (-status.modified, name))
                del oldest[:-_CANDIDATES]
        self._candidates = oldest
        return used

    def _catch_up(self, reservation: str) -> None:
        """Count the values if there is no count yet, or if an older release has written.

        An older release keeps its own count in the file `ledger`. It sees our reservations but not
        our count, and it scans when it finds that file empty. So while both releases write, both
        scan once for each sixteenth of the limit that we add.
        """
        count, last, theirs = self._count.read(), self._caught_up, f"{self._root}/ledger"
        if count and last and 0 <= count.added - last.added < self._limit // BATCHES:
            return
        shared = os.path.isfile(theirs) and os.path.getsize(theirs) > 0
        if count is None:
            self._count.create(self._scan(), scratch=f"{reservation}/count")
        elif shared:
            self._recount(reservation)
        if shared:
            os.close(os.open(theirs, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
            self._caught_up = self._count.read()

    def _status(self, name: str) -> os.stat_result | None:
        try:
            status = os.lstat(f"{self.entries}/{name}")
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None
