"""Whole engines in one process: real runtimes, whose ranks talk through a list."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import msgspec

import akv
from tests.support.caches import SCOPE
from tests.support.workers import PATIENT, name_of, options_for


class LocalRanks(akv.Ranks):
    """A process has one rank of a real process group, and these tests want many."""

    def __init__(self, rounds, rank, size, replica=0):
        self.internals = self
        self._rounds, self.rank, self._size, self.replica = rounds, rank, size, replica
        self._calls = itertools.count()

    async def gather(self, own, kind, binding=False):
        said, whole = self._rounds.setdefault(next(self._calls), ({}, asyncio.Event()))
        said[self.rank] = msgspec.msgpack.encode(own)
        if len(said) == self._size:
            whole.set()
        await whole.wait()
        return [msgspec.msgpack.decode(said[rank], type=kind) for rank in range(self._size)]


@asynccontextmanager
async def engine(caches, path="plain", replicas=None, stores=(), **settings):
    """Yield a started runtime for each cache."""
    rounds, settings = {}, akv.Settings(**PATIENT | settings)
    runtimes = [
        akv.Runtime(
            cache,
            SCOPE,
            ranks=LocalRanks(rounds, rank, len(caches), replicas[rank] if replicas else 0),
            settings=settings,
            stores=stores,
            **options_for(path),
        )
        for rank, cache in enumerate(caches)
    ]
    await asyncio.gather(*(runtime.__aenter__() for runtime in runtimes))
    try:
        yield runtimes
        assert {name for each in runtimes for name in each.statistics().paths} <= {name_of(path)}
    finally:
        await asyncio.gather(*(runtime.__aexit__(None, None, None) for runtime in runtimes))
    assert [cache.leased_pages for cache in caches] == [0] * len(caches)


async def agree(runtimes, transfers):
    """Return the verdicts of the first rank, after checking that all ranks have the same."""
    calls = (runtime.agree(own) for runtime, own in zip(runtimes, transfers, strict=True))
    answers = await asyncio.gather(*calls)
    shown = [[(v.ticket, v.ended, repr(v.error), v.released) for v in each] for each in answers]
    assert shown == shown[:1] * len(runtimes)
    return answers[0]
