"""A page allocator for engines that have none."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import anyio
import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache import placement
from akv.cache.cache import Cache
from akv.cache.device import completed_on, upload
from akv.cache.layout import NO_PAGE, GroupLayout, Ints
from akv.cache.lender import Space, check_domain
from akv.cache.pages import Pages, check_distinct, label, page_numbers, tables_in
from akv.cache.placement import Placement
from akv.errors import ConfigError, OverloadedError, PageError
from akv.ticket import is_count

_Mask = NDArray[np.bool_]


class PagePool:
    """Hands out a cache's pages, and never one that a transfer may still touch.

    Its calls return a list of page numbers or, if the cache's groups have names, a dict of lists.
    A list is positional, with `NO_PAGE` for each page that is behind its group's window.

    `domain` is where pages come from: that locality domain, `"pack"` for any one domain, `"spread"`
    for all evenly, or `None` for the lowest numbers, which keeps pages in runs that move as one.

    Raises:
        ConfigError: The cache has a pool already.
    """

    def __init__(self, cache: Cache) -> None:
        if cache._lender.pooled:
            raise ConfigError("this cache has a PagePool already")
        cache._lender.pooled = True
        self._cache, self._lender = cache, cache._lender
        self._groups, self._spaces = cache._layout.groups, cache._lender.spaces
        self._queues = defaultdict[Placement, anyio.Lock](partial(anyio.Lock, fast_acquire=True))

    @property
    def free_pages(self) -> int:
        """How many pages could be allocated now. Freed pages count once they are released."""
        return sum(int(np.count_nonzero(space.available())) for space in set(self._spaces))

    def free_by_domain(self, group: str | None = None) -> dict[int, int]:
        """Count the free pages of one group in each domain."""
        return placement.free_by_domain(self._cache._spaces[self._cache._name(group)])

    async def allocate(
        self,
        tokens: int,
        *,
        history: int | None = None,
        domain: Placement = None,
        wait: bool = True,
    ) -> Any:
        """Return pages for `tokens` tokens in every group, waiting in turn until all have enough.

        Each `domain` has its own queue. A call that is cancelled, or that fails, takes nothing.

        Args:
            history: How many of the tokens count as past: windows need no page for what they no
                longer see. The default, all, suits a receive. A prefill starts from 0.
            wait: If false, raise `OverloadedError` instead of waiting.

        Raises:
            PageError: The whole cache, or the whole domain, is too small.
        """
        empty = [np.empty(0, np.int64) for _ in self._groups]
        live = self._live(tokens, history, domain)
        if not wait:
            return await self._change(empty, live, domain, wait=False)
        async with self._queues[domain]:
            return await self._change(empty, live, domain, wait=True)

    async def resize(
        self,
        pages: Pages,
        tokens: int,
        *,
        history: int,
        domain: Placement = None,
        wait: bool = True,
    ) -> Any:
        """Return a request's tables, grown for a chunk or cut back after rejected drafts.

        Pages past `tokens`, and those that are stale after `history` tokens, are freed. So give as
        `history` only what will not be taken back. A running request goes before waiting ones.

        Raises:
            PageError: A page is not allocated or is freed meanwhile, or one that was dropped would
                be needed again.
        """
        tables, live = self._allocated(pages), self._live(tokens, history, domain)
        for group, table, wanted in zip(self._groups, tables, live, strict=True):
            if (lost := (table[: len(wanted)] == NO_PAGE) & wanted[: len(table)]).any():
                raise PageError(
                    f"position {lost.argmax()}{label(group)} has no page, and is not stale "
                    f"after {history} tokens: its contents are gone"
                )
        if domain == "pack":  # with the rest of the request
            owned = zip(self._spaces, (table[table != NO_PAGE] for table in tables), strict=True)
            domain = next((int(space.domains[own[0]]) for space, own in owned if len(own)), domain)
        return await self._change(tables, live, domain, wait=wait)

    def free(self, pages: Pages) -> None:
        """Give pages back. This is safe at any moment: a leased page returns on its release.

        Raises:
            PageError: A page is not allocated, or is listed twice. Nothing is freed then.
        """
        self._mark(tables := self._allocated(pages), allocated=False)
        for table, space in zip(tables, self._spaces, strict=True):
            space.freed[table[table != NO_PAGE]] += 1
        self._lender.notify()

    async def migrate(self, pages: Pages, domain: int) -> Any:
        """Copy a request's pages into `domain`, free the old ones, and return its new tables.

        The engine must leave the pages alone meanwhile. If the call raises, the old tables stand.

        Raises:
            PageBusyError: A page that would move is leased.
            PageError: The pages are freed meanwhile.
            OverloadedError: The domain has too few free pages.
        """
        check_domain(domain)
        tables = self._allocated(pages)
        moving = [
            (table != NO_PAGE) & (space.domains[table] != domain)
            for table, space in zip(tables, self._spaces, strict=True)
        ]
        old = [table[mask] for table, mask in zip(tables, moving, strict=True)]
        if (new := self._choose(moving, domain)) is None:
            raise self._short(moving, domain)
        device, check_owned = self._cache.device, self._watch(tables)
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        lease = self._lender.lease(tuple(map(np.append, old, new)), writes=True)
        copy = asyncio.get_running_loop().run_in_executor(None, self._copy, old, new, stream)
        copy.add_done_callback(lambda _: self._lender.release(lease))  # a thread cannot be stopped
        self._mark(new, allocated=True)
        try:
            await asyncio.shield(copy)
            check_owned()
        except BaseException:
            self._mark(new, allocated=False)
            self._lender.notify()
            raise
        self._mark(old, allocated=False)
        self._lender.notify()
        for table, mask, numbers in zip(tables, moving, new, strict=True):
            table[mask] = numbers
        return self._shown(tables)

    def _live(self, tokens: int, history: int | None, domain: Placement) -> list[_Mask]:
        """For each group, which entries of its table need a page."""
        history = tokens if history is None else history
        if not (is_count(tokens) and is_count(history) and history <= tokens):
            raise PageError(
                f"tokens must be an integer of at least 0, and history one up to that: "
                f"not {tokens!r} and {history!r}"
            )
        placement.check(domain)
        counts = [_live_pages(group, tokens, history) for group in self._groups]
        for space, count in self._needs(counts).items():
            if count > len(space.domains):
                raise PageError(
                    f"{tokens} tokens need {count} pages{space.label}, "
                    f"and the whole cache has {len(space.domains)}"
                )
        masks = [np.ones(group.pages_for(tokens), np.bool_) for group in self._groups]
        for group, mask in zip(self._groups, masks, strict=True):
            mask[group.entries(*group.stale(history) or (0, 0))] = False
        return masks

    async def _change(
        self, old: list[Ints], live: list[_Mask], domain: Placement, *, wait: bool
    ) -> Any:
        tables, dropped = zip(*map(_fit, old, live), strict=True)
        lacking = [mask & (table == NO_PAGE) for table, mask in zip(tables, live, strict=True)]

        if not placement.could_ever(self._needs([int(mask.sum()) for mask in lacking]), domain):
            raise PageError(f"with domain={domain!r}, no one domain will ever have enough pages")
        check_owned = self._watch(old)

        def attempt() -> bool:
            check_owned()
            self._mark(dropped, allocated=False)  # what it drops may be what it lacks
            chosen = self._choose(lacking, domain)
            self._mark(dropped if chosen is None else chosen, allocated=True)
            for table, mask, pages in zip(tables, lacking, chosen or (), strict=False):
                table[mask] = pages
            return chosen is not None

        if wait:
            await self._lender.until(attempt)
        elif not attempt():
            self._lender.press()
            if not attempt():
                raise self._short(lacking, domain)
        self._lender.notify()
        return self._shown(tables)

    def _watch(self, tables: list[Ints]) -> Callable[[], None]:
        """Return a check that no page of `tables` has been freed, and so may be another's."""
        owned = [
            (s, table[table != NO_PAGE]) for s, table in zip(self._spaces, tables, strict=True)
        ]
        before = [space.freed[pages] for space, pages in owned]

        def check() -> None:
            for (space, pages), counts in zip(owned, before, strict=True):
                if (space.freed[pages] != counts).any():
                    raise PageError(f"the request's pages{space.label} were freed during this call")

        return check

    def _choose(self, lacking: list[_Mask], domain: Placement) -> list[Ints] | None:
        counts = [int(mask.sum()) for mask in lacking]
        if (chosen := placement.choose(self._needs(counts), domain)) is None:
            return None
        shares = []
        for space, count in zip(self._spaces, counts, strict=True):
            share, chosen[space] = np.split(chosen[space], [count])
            shares.append(share)
        return shares

    def _needs(self, counts: Sequence[int]) -> Counter[Space]:
        needs: Counter[Space] = Counter()
        for space, count in zip(self._spaces, counts, strict=True):
            needs[space] += count
        return needs

    def _short(self, lacking: list[_Mask], domain: Placement) -> OverloadedError:
        needs = self._needs([int(mask.sum()) for mask in lacking]).items()
        listed = "; ".join(f"{n}{s.label}, of {placement.free_by_domain(s)}" for s, n in needs)
        return OverloadedError(f"too few free pages with domain={domain!r}: it needs {listed}")

    def _allocated(self, pages: Pages) -> list[Ints]:
        tables = list(map(page_numbers, tables_in(pages, self._cache._layout), self._groups))
        check_distinct(tables, self._spaces)
        for table, space in zip(tables, self._spaces, strict=True):
            if (stray := (table != NO_PAGE) & ~space.allocated[table]).any():
                page = table[stray.argmax()]
                raise PageError(f"page {page}{space.label} is not allocated: freed twice?")
        return tables

    def _mark(self, tables: Sequence[Ints], *, allocated: bool) -> None:
        for table, space in zip(tables, self._spaces, strict=True):
            space.allocated[table[table != NO_PAGE]] = allocated

    def _copy(self, old: list[Ints], new: list[Ints], stream: torch.cuda.Stream | None) -> None:
        """On the caller's stream, so that it follows the work that writes the pages."""
        with completed_on(stream):
            for group, *tables in zip(self._cache.groups.values(), old, new, strict=True):
                sources, targets = (upload(table, self._cache.device) for table in tables)
                for view in group._views:
                    pages = view.tensor.movedim(view.axes.index("page"), 0)
                    pages = pages[..., None].view(torch.uint8)
                    pages[targets] = pages[sources]

    def _shown(self, tables: Sequence[Ints]) -> Any:
        lists = {g.name: table.tolist() for g, table in zip(self._groups, tables, strict=True)}
        return lists.get("", lists)


def _live_pages(group: GroupLayout, tokens: int, history: int) -> int:
    stale = group.entries(*group.stale(history) or (0, 0))
    return group.pages_for(tokens) - int(stale.stop - stale.start)


def _fit(table: Ints, live: _Mask) -> tuple[Ints, Ints]:
    """Return the entries of `table` that stay, at the length of `live`, and those that do not."""
    padded = np.append(table, np.full(max(len(live) - len(table), 0), NO_PAGE))
    head, tail = np.split(padded, [len(live)])
    return np.where(live, head, NO_PAGE), np.append(head[~live], tail)
