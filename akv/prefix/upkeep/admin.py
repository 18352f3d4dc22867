"""`Runtime.stores`: the calls that show, verify and remove what a runtime's tiers hold."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from akv.errors import AkvError, ConfigError, PageError, StoreError
from akv.outcomes import StoreContents
from akv.prefix.catalog import EntryFamily, EntryNames, PageNames
from akv.prefix.job import StoreContext
from akv.prefix.listing import ENTRIES_AT_ONCE
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.prompt import Prompt
from akv.prefix.tier import Tier
from akv.prefix.upkeep import memory, shared
from akv.ticket import is_count

_T = TypeVar("_T")
OwnTier = MemoryTier | Tier


class StoreAdmin:
    """Looks after a runtime's tiers. Each call returns a value for each tier, by the tier's name.

    A memory tier belongs to one rank, so every rank must make the same call. Peers are left alone,
    and nothing is removed from a store that has `publish=False`.

    Raises:
        StoreError: A store failed. The call has still done its work in all the others.
    """

    def __init__(self, tiers: Sequence[OwnTier], context: StoreContext) -> None:
        self._tiers, self._context = tiers, context
        self._catalog, self._budget = context.catalog, context.budget

    async def contents(self) -> dict[str, StoreContents]:
        """Count what each tier holds. A shared store also counts the entries of other models."""

        async def count(tier: OwnTier) -> StoreContents:
            return await shared.contents(tier) if isinstance(tier, Tier) else memory.contents(tier)

        return await _each(self._tiers, count)

    async def verify(self, *, repair: bool = False) -> dict[str, StoreContents]:
        """Read every entry, and count those that are damaged or blank. `repair` removes those."""

        async def check(tier: OwnTier) -> StoreContents:
            if not isinstance(tier, Tier):
                return await memory.verify(tier, self._budget, repair=repair)
            found = await shared.verify(tier, repair=repair and tier.settings.publish)
            if repair and not tier.settings.publish and (flawed := found.damaged + found.blank):
                raise StoreError(
                    f"the store {tier.name!r} has publish=False, "
                    f"so its {flawed:,} damaged or blank entries were not removed"
                )
            return found

        return await _each(self._tiers, check)

    async def remove(self, prompt: Prompt, *, have: int = 0) -> dict[str, int]:
        """Remove a prompt's pages, so that a publish replaces them. Return the counts of entries.

        Args:
            have: How many leading tokens to leave, such as those of a system prompt.
        """
        if not isinstance(prompt, Prompt):
            raise ConfigError(f"expected an akv.Prompt, not a {type(prompt).__name__}")
        if not is_count(have) or have > len(prompt):
            raise PageError(f"have must be an integer from 0 to {len(prompt)}, not {have!r}")
        tokens = self._catalog.nameable(prompt, len(prompt) if prompt.named else 0)
        names = await EntryNames.of(self._catalog, prompt, 0, tokens, self._budget)

        def stops(family: EntryFamily) -> range:
            size = family.page_tokens or self._catalog.step  # a state may be at any boundary
            return range(have - have % size + size, tokens + 1, size)

        async def entries() -> AsyncIterator[list[str]]:
            families = self._catalog.families
            pages = (names.of_page(f, stop, range(f.slices)) for f in families for stop in stops(f))
            listed = chain.from_iterable(pages)
            while some := list(islice(listed, ENTRIES_AT_ONCE)):
                yield some
                await self._budget.turn()

        async def remove(tier: OwnTier) -> int:
            if isinstance(tier, Tier):
                return await shared.remove(tier, entries())
            pages = await PageNames.of(self._catalog, prompt, tokens, self._budget)
            wanted = (pages.at(np.array(stops(each), np.int64)) for each in tier.families)
            return await self._forget(tier, dict(enumerate(wanted)))

        return await self._removing(remove)

    async def clear(self) -> dict[str, int]:
        """Remove everything, also other models' entries in a shared store. Return the counts."""

        def clear(tier: OwnTier) -> Awaitable[int]:
            if isinstance(tier, Tier):
                return shared.clear(tier)
            return self._forget(tier, tier.reported())

        return await self._removing(clear)

    async def _forget(self, tier: MemoryTier, names: dict[int, list[bytes]]) -> int:
        return sum([await memory.remove(tier, *each, self._budget) for each in names.items()])

    async def _removing(self, work: Callable[[OwnTier], Awaitable[int]]) -> dict[str, int]:
        """Let the open fetches and publishes end first, since each could put an entry back."""
        self._context.removals += 1
        try:
            for job in [job for jobs in self._context.jobs.values() for job in jobs]:
                await job.record.when_ended.wait()
            await asyncio.gather(*(tier.settle() for tier in self._tiers if isinstance(tier, Tier)))
            return await _each([tier for tier in self._tiers if tier.settings.publish], work)
        finally:
            self._context.removals -= 1


async def _each(
    tiers: Sequence[OwnTier], work: Callable[[OwnTier], Awaitable[_T]]
) -> dict[str, _T]:
    results, problems = {}, []
    for tier in tiers:
        try:
            results[tier.name] = await work(tier)
        except AkvError as error:
            problems.append(str(error))
    if problems:
        raise StoreError("; ".join(problems))
    return results
