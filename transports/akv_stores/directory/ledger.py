"""How the processes that share a directory keep it within its limit, with none waiting for another.

    akv-store/entries/<name>   a value; its modification time is its last use
    akv-store/pending/         the claims of writers: see `claims`
    akv-store/count/           the bytes in entries/: see `count`
    akv-store/ledger           the count of an older release, which may be sharing the directory

A writer first shows its claim, and then evicts until the count and all claims fit the limit. Of two
writers, the later one therefore makes room for both.

A value is counted before it is moved into place, and taken off after it is removed. So a process
that stops between two steps leaves the count too high. It is too low only by a value that is
evicted just as a writer replaces it. The scan that chooses what to evict corrects both.
"""

import bisect
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from akv_stores.directory.claims import claimed, claiming
from akv_stores.directory.count import Count, SharedCount
from akv_stores.directory.listing import values_in

BLOCK = 4096
PORTIONS = 16  # a claim is at most this part of the limit, so that writers evict little for it

_CANDIDATES = 65_536  # for eviction, remembered from one scan
_ROUND = 64  # values that are evicted before the count shows it


def charge(size: int) -> int:
    """What a value counts for: whole blocks, and at least one."""
    return max(-(-size // BLOCK), 1) * BLOCK


class Ledger:
    """One store's view. Its threads take turns at it, and other stores have their own."""

    def __init__(self, path: str, limit: int) -> None:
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
        """Claim room and evict for it. Yield the folder to write values into.

        Raises:
            FileNotFoundError: Here or in `commit`, the claim or the store has been removed. Call
                `make_folders`, and start again.
        """
        with claiming(self._pending, size) as claim:
            with self._changing():
                self._catch_up(claim)
                # Writers that are frozen keep their claims, and must not crowd out all the values.
                others = min(claimed(self._pending, but=claim), self._limit // 2)
                self._trim(self._limit - size - others, claim)
            yield claim

    def commit(self, claim: str, sizes: Mapping[str, int]) -> None:
        """Move the values that have these names and sizes from their claim into place."""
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
                    os.rename(f"{claim}/{name}", f"{self.entries}/{name}")
                    surplus -= charge(size) - (charge(replaced.st_size) if replaced else 0)
            finally:
                self._take_off(surplus, count)
            if count.used - surplus > self._limit:  # the claims came to more than half of it
                self._trim(self._limit, claim)

    def remove(self, names: Iterable[str]) -> None:
        with self._changing():
            count = self._count.read()
            self._take_off(sum(map(self._unlink, names)), count)

    def free(self, size: int) -> bool:
        """Evict `size` bytes whatever the limit, or all there is. Say whether there was any."""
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

    def _trim(self, most: int, claim: str) -> None:
        while (count := self._count.read()) and count.used > max(most, 0):
            if self._candidates:
                self._evict(count.used - most, count)
            elif not self._recount(claim):
                return

    def _evict(self, size: int, count: Count | None) -> int:
        """Whatever was written or used since the scan is newer than every candidate."""
        freed = 0
        for _ in range(min(_ROUND, len(self._candidates))):
            if freed < size:
                age, name = self._candidates.pop()
                freed += self._unlink(name, last_used=-age)
        self._take_off(freed, count)
        return freed

    def _unlink(self, name: str, last_used: int | None = None) -> int:
        """Return the room that this frees. With `last_used`, spare a value that was used since."""
        if (status := self._status(name)) and last_used in (None, status.st_mtime_ns):
            with suppress(FileNotFoundError):
                os.unlink(f"{self.entries}/{name}")
                return charge(status.st_size)
        return 0

    def _take_off(self, size: int, before: Count | None) -> None:
        """A recount since `before` may have left those bytes out already."""

        def less(count: Count) -> Count:
            stale = before is None or count.epoch != before.epoch
            return count if stale else count._replace(removed=count.removed + size)

        self._count.change(before, less)

    def _recount(self, claim: str | None) -> bool:
        """Scan, and correct the count if it cannot be right. Say whether there is any value.

        Others write and evict meanwhile, so the scan shows only the bounds of what is there.
        """
        before = self._count.read()
        arriving = claimed(self._pending, but=claim)  # perhaps counted, and not yet in place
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
                # One sort at the end would keep the GIL from the loop for all its length.
                bisect.insort(oldest, (-status.modified, name))
                del oldest[:-_CANDIDATES]
        self._candidates = oldest
        return used

    def _catch_up(self, claim: str) -> None:
        """Count the values if nobody has, or if a release that keeps `ledger` has written.

        Such a release sees our claims but not our count, and scans when it finds its own empty. So
        while both write, both scan once for each portion that we add.
        """
        count, last, theirs = self._count.read(), self._caught_up, f"{self._root}/ledger"
        if count and last and 0 <= count.added - last.added < self._limit // PORTIONS:
            return
        shared = os.path.isfile(theirs) and os.path.getsize(theirs) > 0
        if count is None:
            self._count.create(self._scan(), scratch=f"{claim}/count")
        elif shared:
            self._recount(claim)
        if shared:
            os.close(os.open(theirs, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
            self._caught_up = self._count.read()

    def _status(self, name: str) -> os.stat_result | None:
        try:
            status = os.lstat(f"{self.entries}/{name}")
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None
