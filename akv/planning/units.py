"""Which units of a buffer two ranks both have, and where each rank keeps them.

Unless context parallelism shards the tokens, every rank has every unit, and most of this is
trivial.
"""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from akv.cache.layout import UNSHARDED, Buffer, GroupLayout, Ints, Subpage, TokenShard


class Paging(NamedTuple):
    """How one rank keeps a buffer's units in its pages."""

    rows: int  # how many units it has in each page
    shard: TokenShard
    subpage: Subpage | None

    @classmethod
    def of(cls, group: GroupLayout, buffer: Buffer) -> "Paging":
        return cls(group.rows(buffer), buffer.shard, buffer.subpage)

    def offsets(self, rows: Ints | int, stride: int) -> Ints | int:
        """Return the offsets of `rows` within a page, given the stride of the token axis."""
        if self.subpage is None:
            return rows * stride
        size = self.subpage.rows
        return rows // size * self.subpage.stride + rows % size * stride


class CommonUnits:
    """The units that two token shards both have, numbered from 0 in the order of their tokens.

    The common units repeat with a period, so only the runs of the first period are listed.

    Attributes:
        fraction: The share of a request's units that are common. It may be 0.
    """

    def __init__(self, one: TokenShard, other: TokenShard) -> None:
        # A rank that has every unit is given one long run, and not many of a single unit.
        widest = max(one.total, other.total)
        shards = [TokenShard(0, widest, widest) if s == UNSHARDED else s for s in (one, other)]
        self._period = math.lcm(one.total, other.total)
        self._grain = math.gcd(*(n for s in shards for n in (s.first, s.run, s.total)))
        ours, theirs = (np.arange(s.first, self._period, s.total) for s in shards)
        starts = np.sort(np.append(ours, theirs[theirs % shards[0].total != shards[0].first]))
        left = np.minimum(*(s.run - (starts - s.first) % s.total for s in shards))
        self._starts, self._lengths = starts[left > 0], left[left > 0]
        self._before = np.cumsum(self._lengths) - self._lengths
        self._count = int(self._lengths.sum())
        self.fraction = Fraction(self._count, self._period)

    def below(self, unit: int) -> int:
        """Count the common units that come before the request's unit number `unit`."""
        if self._period == 1:
            return unit
        periods, rest = divmod(unit, self._period)
        if (run := int(self._starts.searchsorted(rest)) - 1) < 0:
            return periods * self._count
        within = min(rest - self._starts[run], self._lengths[run])
        return periods * self._count + int(self._before[run] + within)

    def rows(self, numbers: Ints, shard: TokenShard) -> Ints:
        """Convert the `numbers` of common units to indices among all the units that `shard` has."""
        periods, rest = np.divmod(numbers, self._count)
        runs = self._before.searchsorted(rest, "right") - 1
        units = periods * self._period + self._starts[runs] + rest - self._before[runs]
        turns, within = np.divmod(units - shard.first, shard.total)
        return turns * shard.run + within  # type: ignore[no-any-return]

    def cover(self, shard: TokenShard) -> bool:
        """Whether every unit of `shard` is common, so that `rows` would change no number."""
        return self.fraction == shard.fraction

    def stretch(self, paging: Paging) -> int:
        """Return how many common units in a row are neighbours on a page's token axis.

        Such a run starts at every multiple of the result.
        """
        rows = paging.rows if paging.subpage is None else paging.subpage.rows
        return rows if self.cover(paging.shard) else math.gcd(rows, self._grain)


@lru_cache(maxsize=128)
def common_units(one: TokenShard, other: TokenShard) -> CommonUnits:
    return CommonUnits(one, other)
