"""A worker's pages, with a record of what each must hold.

Both are in shared memory. So the supervisor can see a write arrive, and can check the pages of a
worker that it has killed.
"""

import hashlib
import mmap
import os
import secrets

import numpy as np

AXES = "layer kv page token dim"
PAGE_TOKENS = 16
_PAGE = (2, 2, PAGE_TOKENS, 64)  # four ranges of 8 KiB: alone they are staged, and in runs not
_WORDS = int(np.prod(_PAGE))
PAGE_BYTES = 8 * _WORDS

# A page holds its stamp times these. They are odd, so two stamps differ in every word.
FACTORS = np.random.default_rng(0).integers(2**64, size=_PAGE, dtype=np.uint64) | np.uint64(1)
IN_FLUX = 0


def stamps_of(key, attempt, count):
    """What the pages of one attempt of one request hold, in order."""
    digest = hashlib.shake_128(f"{key} {attempt}".encode()).digest(8 * count)
    return np.frombuffer(digest, np.uint64) | np.uint64(1)


class Memory:
    def __init__(self, path):
        self.file = open(path, "r+b")  # noqa: SIM115 - it lives as long as the process
        words = np.frombuffer(mmap.mmap(self.file.fileno(), 0), np.uint64)
        self.pages = len(words) // (_WORDS + 1)
        self.words = words[: -self.pages].reshape(*_PAGE[:2], self.pages, *_PAGE[2:])
        self._stamps = words[-self.pages :]

    @classmethod
    def create(cls, pages):
        descriptor = os.memfd_create("pages")
        os.ftruncate(descriptor, pages * (PAGE_BYTES + 8))
        return cls(descriptor)

    def write(self, table, stamps):
        self.disown(table)  # a kill halfway must not look like corruption
        self._store(table, stamps)
        self.expect(table, stamps)

    def poison(self, table):
        """No two poisons are alike, or a late copy of one onto another would go unseen."""
        self.write(table, stamps_of("poison", secrets.token_hex(8), len(table)))

    def expect(self, table, stamps):
        self._stamps[table] = stamps

    def disown(self, table):
        """Expect nothing of these pages."""
        self._stamps[table] = IN_FLUX

    def in_flux(self, table):
        return bool((self._stamps[table] == IN_FLUX).any())

    def spoiled(self, table):
        """List the pages that do not hold what they must. Each is listed only once."""
        owned = np.asarray(table)[self._stamps[table] != IN_FLUX]
        intact = self._intact(owned, self._stamps[owned])
        spoiled = [int(page) for page, whole in zip(owned, intact, strict=True) if not whole]
        self.disown(spoiled)
        return spoiled

    def glimpse(self, table):
        """The first word of each range of these pages."""
        return self.words[:, :, table, 0, 0]

    async def show(self, table, transfer):
        """Keep the supervisor's glimpses of these pages current, while `transfer` is open."""

    def _store(self, table, stamps):
        for page, stamp in zip(table, stamps, strict=True):
            np.multiply(FACTORS, stamp, out=self.words[:, :, page])

    def _intact(self, table, stamps):
        pairs = zip(table, stamps, strict=True)
        return [(self.words[:, :, page] == FACTORS * stamp).all() for page, stamp in pairs]


class Allocator:
    """Hands out the lowest free pages, so that what is released is soon reused.

    It does not ask akv what is leased, as `PagePool` would: it believes each transfer's release.
    """

    def __init__(self, pages):
        self._free = np.ones(pages, bool)
        self._random = np.random.default_rng()

    def take(self, count, *, scattered):
        table = np.flatnonzero(self._free)[:count]
        if len(table) < count:
            return None
        self._free[table] = False
        return self._random.permutation(table) if scattered else table

    def give_back(self, table):
        self._free[table] = True
