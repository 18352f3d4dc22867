"""A count of bytes that processes share with no lock.

The count is the name of the only file in a folder. Renaming that file is a compare-and-swap: of the
processes that have read the same name, one succeeds, and the others read again.
"""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)-([0-9]+)")


class Count(NamedTuple):
    """One reading of the count, as the bytes ever added and the bytes ever removed.

    Both sums only grow. So no file name comes twice, and two readings show what happened between
    them.
    """

    epoch: str  # changes when a recount sets it
    added: int
    removed: int

    @property
    def used(self) -> int:
        return self.added - self.removed

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    def set_to(self, used: int) -> "Count":
        more = used - self.used
        return Count(secrets.token_hex(8), self.added + max(more, 0), self.removed + max(-more, 0))


class SharedCount:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def read(self) -> Count | None:
        """Return the latest count. A listing that overlaps a rename may show two names."""
        matches = filter(None, map(_NAME.fullmatch, self._names()))
        counts = (Count(match[1], int(match[2]), int(match[3])) for match in matches)
        return max(counts, key=lambda count: (count.added + count.removed, count), default=None)

    def change(self, count: Count | None, how: Callable[[Count], Count]) -> Count | None:
        """Apply `how` to the latest count, trying `count` first. Return `None` if there is none."""
        while count and (changed := how(count)) != count:
            try:
                os.rename(f"{self._folder}/{count.name}", f"{self._folder}/{changed.name}")
            except FileNotFoundError:
                count = self.read()
            else:
                return changed
        return count

    def create(self, used: int, scratch: str) -> None:
        """Start at `used`, unless another process is first. `scratch` is a path that is free."""
        os.mkdir(scratch, 0o700)
        os.close(os.open(f"{scratch}/{Count('', 0, 0).set_to(used).name}", os.O_CREAT, 0o600))
        for name in self._names():
            if not _NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._folder}/{name}")
        try:
            os.rename(scratch, self._folder)  # it can replace only an empty folder
        except OSError:
            if not self._names():
                raise

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except FileNotFoundError:
            return []
