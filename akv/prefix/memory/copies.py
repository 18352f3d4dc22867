"""Copying a job's pages out of the memory tier, and into it."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from akv.cache.layout import NO_PAGE
from akv.copy.host import SHORT_COPY
from akv.copy.pages import PageCopy
from akv.prefix.catalog import PageNames
from akv.prefix.job import THREADS, StoreJob
from akv.prefix.memory.tier import GroupStops, Located, MemoryTier, PinnedPages

_MOST_BYTES = 32 << 20  # in one copy, which on a GPU takes as much scratch memory
_MOST_PAGES = 1024  # of one group in a copy into the tier, since the loop names each
_LEAST_BYTES = 4 << 20  # that are worth a second thread


async def load(job: StoreJob, tier: MemoryTier, names: PageNames) -> int:
    """Fill the job's pages up to the first that the tier lacks, and return how far that is."""
    have, reach, step = job.have, names.tokens, job.context.catalog.step
    with tier.pinning() as pinned:
        located = await tier.find(names, tier.stops(0, reach, reach), pinned)
        for group, stops, tier_pages in located:
            if len(missing := stops[(stops > have) & (tier_pages == NO_PAGE)]):
                tier.counts["misses"] += len(missing)
                start = int(missing[0]) - (tier.families[group].page_tokens or 1)
                reach = min(reach, start - start % step)
        wanted = [each.where((have < each.stops) & (each.stops <= reach)) for each in located]
        if size := sum(len(each.tier_pages) * tier.page_bytes(each.group) for each in wanted):
            await _copy_out(job, tier, wanted, size, pinned)
    if not job.copying:  # it was halted, and some pieces may have been left out
        return have
    job.moved += size
    tier.counts.update(hits=sum(len(each.tier_pages) for each in wanted), fetched_bytes=size)
    return max(have, reach)


async def save(
    job: StoreJob, tier: MemoryTier, names: PageNames, stops: GroupStops
) -> tuple[int, int]:
    """Copy those of `stops` that the job has and the tier lacks, in the order of their tokens.

    The prompt's pages are pinned meanwhile, so a prompt that is too long never evicts its own head.
    The caller holds `tier.saving`. Return how many leading tokens there was room for, and how many
    bytes were added.
    """
    reach, added, step = names.tokens, 0, job.context.catalog.step
    with tier.pinning() as pinned:
        located = await tier.find(names, stops, pinned)
        missing = [
            each.where((each.tier_pages == NO_PAGE) & (each.stops > job.have)) for each in located
        ]
        for piece in _by_tokens(tier, missing, step):
            await tier.budget.turn()
            taken = [tier.take(each.group, each.stops, pinned) for each in piece]
            for asked, got in zip(piece, taken, strict=True):
                if len(got.stops) < len(asked.stops):
                    reach = min(reach, int(asked.stops[len(got.stops)] - 1) // step * step)
            copies = [_copy_of(job, tier, each) for each in taken if len(each.tier_pages)]
            await job.copy(pinned, partial(tier.copy, copies, to_tier=True))
            if not job.copying:
                raise asyncio.CancelledError  # a job that has ended must not change the tier
            added += sum(tier.add(names, each) for each in taken)
            if reach < names.tokens:
                break
    return reach, added


async def _copy_out(
    job: StoreJob, tier: MemoryTier, wanted: Sequence[Located], size: int, pinned: PinnedPages
) -> None:
    most = min(_MOST_BYTES, max(_LEAST_BYTES, -(-size // THREADS)))
    pieces = deque(piece for each in wanted for piece in _pieces(job, tier, each, most))

    def copy() -> None:
        """Take pieces until none is left, since each return to the loop may wait for the GIL."""
        while job.copying:
            try:
                piece = pieces.popleft()
            except IndexError:
                return
            tier.copy([piece], to_tier=False)

    if size <= SHORT_COPY and job.context.transfers.cache.device.type == "cpu":
        copy()  # it runs here with no await, so needs no accessor
        return
    # The job tells its accessors apart by their functions, so each thread gets one of its own.
    copies = [job.start_copy(pinned, partial(copy)) for _ in range(min(THREADS, len(pieces)))]
    await asyncio.wait(copies)
    for each in copies:
        each.result()


def _pieces(job: StoreJob, tier: MemoryTier, located: Located, most: int) -> Iterator[PageCopy]:
    parts, pages, tier_pages = _copy_of(job, tier, located)
    count = max(1, most // tier.page_bytes(located.group))
    for start in range(0, len(tier_pages), count):
        yield PageCopy(parts, pages[start : start + count], tier_pages[start : start + count])


def _copy_of(job: StoreJob, tier: MemoryTier, located: Located) -> PageCopy:
    group, stops, tier_pages = located
    size, order = tier.families[group].page_tokens, np.argsort(tier_pages)
    positions = stops[order] // size - 1 if size else np.zeros_like(stops)
    pages = job.tables[group][positions]
    assert not (pages == NO_PAGE).any()  # or the copy would reach memory that is not leased
    return PageCopy(tier.parts[group], pages, tier_pages[order])


def _by_tokens(tier: MemoryTier, located: Sequence[Located], step: int) -> Iterator[list[Located]]:
    """Cut the pages of all groups at the same tokens, into pieces of about one copy's size."""
    sizes = [(tier.page_bytes(n), each.page_tokens) for n, each in enumerate(tier.families)]
    unit = min((tokens for _, tokens in sizes if tokens), default=step)
    per_step = sum(size * step // tokens for size, tokens in sizes if tokens)
    steps = min(_MOST_BYTES // max(1, per_step), _MOST_PAGES * unit // step)
    span = step * max(1, steps)
    while located := [each for each in located if len(each.stops)]:
        end = (min(int(each.stops[0]) for each in located) - 1) // step * step + span
        yield [each.where(each.stops <= end) for each in located]
        located = [each.where(each.stops > end) for each in located]
