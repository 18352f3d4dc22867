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
from akv.prefix.memory.tier import GroupStops, Located, MemoryTier

_MOST_BYTES = 32 << 20  # in one copy, which on a GPU takes as much scratch memory
_LEAST_BYTES = 4 << 20  # that are worth a second thread


async def load(job: StoreJob, tier: MemoryTier, names: PageNames, have: int) -> int:
    """Fill the job's pages from `have` up to the first that the tier lacks, and return how far."""
    reach, step = names.tokens, job.context.catalog.step
    located = tier.locate(names, tier.stops(0, reach, reach))
    for group, stops, kept in located:
        if len(missing := stops[(stops > have) & (kept == NO_PAGE)]):
            tier.counts["misses"] += len(missing)
            start = int(missing[0]) - (tier.families[group].page_tokens or 1)
            reach = min(reach, start - start % step)
    wanted = [each.where((have < each.stops) & (each.stops <= reach)) for each in located]
    if not (size := sum(len(each.kept) * tier.page_bytes(each.group) for each in wanted)):
        return max(have, reach)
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

    pinned = tier.pin(located)
    try:
        if size <= SHORT_COPY and job.context.transfers.cache.device.type == "cpu":
            copy()  # it runs here with no await, so needs no accessor
        else:
            copies = [
                job.start_copy(pinned, partial(copy)) for _ in range(min(THREADS, len(pieces)))
            ]
            await asyncio.wait(copies)
            for each in copies:
                each.result()
    finally:
        pinned.let_go()
    if not job.copying:
        return have
    job.moved += size
    tier.counts.update(hits=sum(len(each.kept) for each in wanted), fetched_bytes=size)
    return reach


async def save(
    job: StoreJob, tier: MemoryTier, names: PageNames, stops: GroupStops, have: int
) -> tuple[int, int]:
    """Copy those of `stops` after `have` that the tier lacks, in the order of their tokens.

    The prompt's pages are pinned meanwhile, so a prompt that is too long never evicts its own head.
    Return how many leading tokens there was room for, and how many bytes were added.
    """
    located, step = tier.locate(names, stops), job.context.catalog.step
    missing = [each.where((each.kept == NO_PAGE) & (each.stops > have)) for each in located]
    reach, added, pinned = names.tokens, 0, tier.pin(located)
    try:
        for piece in _by_tokens(tier, missing, step):
            taken = [tier.take(each.group, each.stops, pinned) for each in piece]
            for asked, got in zip(piece, taken, strict=True):
                if len(got.stops) < len(asked.stops):
                    reach = min(reach, int(asked.stops[len(got.stops)] - 1) // step * step)
            copies = [_copy_of(job, tier, each) for each in taken if len(each.kept)]
            await job.copy(pinned, partial(tier.copy, copies, to_tier=True))
            added += sum(tier.add(names, each) for each in taken)
            if reach < names.tokens:
                break
            await job.context.budget.turn()
    finally:
        pinned.let_go()
    return reach, added


def _pieces(job: StoreJob, tier: MemoryTier, located: Located, most: int) -> Iterator[PageCopy]:
    parts, pages, kept = _copy_of(job, tier, located)
    count = max(1, most // tier.page_bytes(located.group))
    for start in range(0, len(kept), count):
        yield PageCopy(parts, pages[start : start + count], kept[start : start + count])


def _copy_of(job: StoreJob, tier: MemoryTier, located: Located) -> PageCopy:
    group, stops, kept = located
    size, order = tier.families[group].page_tokens, np.argsort(kept)
    positions = stops[order] // size - 1 if size else np.zeros_like(stops)
    pages = job.tables[group][positions]
    assert not (pages == NO_PAGE).any()  # or the copy would reach memory that is not leased
    return PageCopy(tier.parts[group], pages, kept[order])


def _by_tokens(tier: MemoryTier, located: Sequence[Located], step: int) -> Iterator[list[Located]]:
    """Cut the pages of all groups at the same tokens, into pieces of about one copy's size."""
    sizes = [(tier.page_bytes(n), each.page_tokens) for n, each in enumerate(tier.families)]
    per_step = sum(size * step // tokens for size, tokens in sizes if tokens)
    span = step * max(1, _MOST_BYTES // max(1, per_step))
    while located := [each for each in located if len(each.stops)]:
        end = (min(int(each.stops[0]) for each in located) - 1) // step * step + span
        yield [each.where(each.stops <= end) for each in located]
        located = [each.where(each.stops > end) for each in located]
