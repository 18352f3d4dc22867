"""A page allocator for engines that have none."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache import placement
from akv.cache.cache import Cache
from akv.cache.device import completed_on, upload
from akv.cache.layout import NO_PAGE, GroupLayout, Ints, present
from akv.cache.loops import FairLock, complete
from akv.cache.pages import Pages, check_distinct, label, page_numbers, tables_in
from akv.cache.placement import Placement, Supply
from akv.cache.space import PageSpace, check_domain
from akv.cache.waiting import Waiters
from akv.errors import OverloadedError, PageError
from akv.ticket import is_count

_Mask = NDArray[np.bool_]


class PagePool:
    """Hands out a cache's pages, and never a page that a transfer may still touch.

    Its calls return a list of page numbers or, if the cache's groups have names, a dict of lists. A
    list is in the order of the request's tokens, with `NO_PAGE` for each page that is behind its
    group's window.

    The `domain` argument says where pages come from. It is the number of a locality domain,
    `"pack"` for any one domain, or `"spread"` for all domains evenly. `None` takes the lowest
    numbers, which keeps pages in runs that move as one range.

    Any thread or loop may call a pool. A call costs in proportion to the pages that it handles.

    Raises:
        ConfigError: The cache has a pool already.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache, self._leases = cache, cache.internals.leases
        self._layout, self._lock = cache.internals.layout, self._leases.lock
        self._groups, self._spaces = self._layout.groups, self._leases.spaces
        self._queues = defaultdict[Placement, FairLock](FairLock)
        self._waiters = Waiters(self._leases)
        self._leases.serve_pool(self._waiters.wake)

    @property
    def free_pages(self) -> int:
        """How many pages could be allocated now. Freed pages count once they are released."""
        with self._lock:
            return sum(space.free.count() for space in set(self._spaces))

    def free_by_domain(self, group: str | None = None) -> dict[int, int]:
        """Count the free pages of one group in each domain."""
        with self._lock:
            return placement.free_by_domain(self._cache.internals.space_of(group))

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
        live = self._live_masks(tokens, history, domain)
        if not wait:
            return await self._change(empty, live, domain, wait=False, running=False)
        with self._lock:
            queue = self._queues[domain]
        async with queue:
            return await self._change(empty, live, domain, wait=True, running=False)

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

        Pages past `tokens` are freed, and so are those that are stale after `history` tokens. So
        `history` must count only tokens that will not be taken back. A resize goes before the
        allocations that are waiting.

        Raises:
            PageError: A page is not allocated or is freed meanwhile, or one that was dropped would
                be needed again.
        """
        tables, live = self._tables(pages), self._live_masks(tokens, history, domain)
        for group, table, wanted in zip(self._groups, tables, live, strict=True):
            if (lost := (table[: len(wanted)] == NO_PAGE) & wanted[: len(table)]).any():
                raise PageError(
                    f"position {lost.argmax()}{label(group)} has no page, and is not stale "
                    f"after {history} tokens: its contents are gone"
                )
        if domain == "pack":  # with the rest of the request
            owned = zip(self._spaces, map(present, tables), strict=True)
            domain = next((int(space.domains[own[0]]) for space, own in owned if len(own)), domain)
        return await self._change(tables, live, domain, wait=wait, running=True)

    def free(self, pages: Pages) -> None:
        """Give pages back. This is safe at any moment: a leased page returns on its release.

        Raises:
            PageError: A page is not allocated, or is listed twice. Nothing is freed then.
        """
        tables = self._tables(pages)

        def free() -> None:
            self._check_allocated(tables)
            self._exchange(tables, ())

        self._lock.run(free)  # a finalizer may call this

    async def migrate(self, pages: Pages, domain: int) -> Any:
        """Copy a request's pages into `domain`, free the old ones, and return its new tables.

        The engine must leave the pages alone meanwhile. If the call raises, the old tables stand.

        Raises:
            PageBusyError: A page that would move is leased.
            PageError: The pages are freed meanwhile.
            OverloadedError: The domain has too few free pages, or no thread could be started.
        """
        check_domain(domain)
        tables = self._tables(pages)
        moving = [
            (table != NO_PAGE) & (space.domains[table] != domain)
            for table, space in zip(tables, self._spaces, strict=True)
        ]
        old = [table[mask] for table, mask in zip(tables, moving, strict=True)]
        counts = _sums(moving)
        with self._waiters.enter(running=True) as waiter, ExitStack() as undo:
            with self._lock:
                self._check_allocated(tables)
                if (new := self._choose(counts, domain)) is None:
                    raise self._shortage_error(counts, domain)
                self._waiters.watch(waiter, tables)
                result = self._result(tables, moving, new)
                self._exchange((), new)
                undo.callback(self._exchange, new, ())
                copy = self._start_copy(old, new)
            await asyncio.shield(asyncio.wrap_future(copy))
            with self._lock:
                waiter.check_owned()
                self._exchange(old, ())
            undo.pop_all()
        return result

    def _live_masks(self, tokens: int, history: int | None, domain: Placement) -> list[_Mask]:
        """Check the arguments. Return, for each group, which entries of its table need a page."""
        history = tokens if history is None else history
        if not (is_count(tokens) and is_count(history) and history <= tokens):
            raise PageError(
                f"tokens must be an integer of at least 0, and history one up to that: "
                f"not {tokens!r} and {history!r}"
            )
        placement.check(domain)
        counts = [_live_pages(group, tokens, history) for group in self._groups]
        for space, count in self._needs(counts).items():
            if count > space.size:
                raise PageError(
                    f"{tokens} tokens need {count} pages{space.label}, "
                    f"and the whole cache has {space.size}"
                )
        masks = [np.ones(group.pages_for(tokens), np.bool_) for group in self._groups]
        for group, mask in zip(self._groups, masks, strict=True):
            mask[group.entries(*group.stale(history) or (0, 0))] = False
        return masks

    async def _change(
        self, old: list[Ints], live: list[_Mask], domain: Placement, *, wait: bool, running: bool
    ) -> Any:
        """Turn the `old` tables into tables that have a page for exactly the `live` entries."""
        tables, dropped = zip(*map(_fit, old, live), strict=True)
        lacking = [mask & (table == NO_PAGE) for table, mask in zip(tables, live, strict=True)]
        counts, shortfalls = _sums(lacking), dict[Supply, int]()

        def attempt() -> Any:
            """Return the new tables, or return `None` and put the reason in `shortfalls`."""
            nonlocal shortfalls
            with self._lock:
                waiter.check_owned()
                self._check_allocated(old)
                with ExitStack() as trial:  # the pages that are dropped may be chosen again
                    self._mark(dropped, trial, allocated=False)
                    if (chosen := self._choose(counts, domain)) is None:
                        shortfalls = placement.shortfalls(self._needs(counts), domain)
                        return None
                result = self._result(tables, lacking, chosen)
                self._exchange(dropped, chosen)
                return result

        with self._lock:
            if not placement.could_ever(self._needs(counts), domain):
                raise PageError(
                    f"with domain={domain!r}, no one domain will ever have enough pages"
                )
        with self._waiters.enter(running=running) as waiter:
            if not wait:
                if (result := attempt()) is None:
                    self._leases.reclaim_freed_now()
                    if (result := attempt()) is None:
                        raise self._shortage_error(counts, domain)
                return result
            while True:
                with self._lock:  # so that no release falls between the attempt and the parking
                    if (result := attempt()) is not None:
                        return result
                    self._waiters.watch(waiter, old, dropped)
                    self._waiters.park(waiter, shortfalls, packs=domain == "pack")
                await waiter.wakeup.wait()

    def _choose(self, counts: Sequence[int], domain: Placement) -> list[Ints] | None:
        if (chosen := placement.choose(self._needs(counts), domain)) is None:
            return None
        shares = []
        for space, count in zip(self._spaces, counts, strict=True):
            shares.append(chosen[space][:count])
            chosen[space] = chosen[space][count:]
        return shares

    def _needs(self, counts: Sequence[int]) -> Counter[PageSpace]:
        needs: Counter[PageSpace] = Counter()
        for space, count in zip(self._spaces, counts, strict=True):
            needs[space] += count
        return needs

    def _shortage_error(self, counts: Sequence[int], domain: Placement) -> OverloadedError:
        needs = self._needs(counts).items()
        listed = "; ".join(f"{n}{s.label}, of {placement.free_by_domain(s)}" for s, n in needs)
        return OverloadedError(f"too few free pages with domain={domain!r}: it needs {listed}")

    def _tables(self, pages: Pages) -> list[Ints]:
        tables = list(map(page_numbers, tables_in(pages, self._layout), self._groups))
        check_distinct(tables, self._spaces)
        return tables

    def _check_allocated(self, tables: Sequence[Ints]) -> None:
        for pages, space in zip(map(present, tables), self._spaces, strict=True):
            if space.has_freed(pages):
                page = pages[space.allocated[pages].argmin()]
                raise PageError(f"page {page}{space.label} is not allocated: freed twice?")

    def _exchange(self, freed: Sequence[Ints], taken: Sequence[Ints]) -> None:
        """Free some pages and allocate others, all or nothing. A page may be in both lists."""
        with self._lock:
            with ExitStack() as undo:
                self._mark(freed, undo, allocated=False)
                self._mark(taken, undo, allocated=True)
                for pages, space in zip(map(present, freed), self._spaces, strict=False):
                    self._waiters.note_freed(space, pages)
                undo.pop_all()
            self._waiters.wake()

    def _mark(self, tables: Sequence[Ints], undo: ExitStack, *, allocated: bool) -> None:
        for pages, space in zip(map(present, tables), self._spaces, strict=False):
            if len(pages):
                undo.callback(space.set_allocated(pages, allocated))

    def _start_copy(self, old: list[Ints], new: list[Ints]) -> Future[None]:
        """Copy on a thread. That cannot be stopped, so the pages are leased until it ends."""
        device, copy = self._cache.device, Future[None]()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        lease = self._leases.lease(tuple(map(np.append, old, new)), writes=True)

        def work() -> None:
            try:
                self._copy(old, new, stream)
            finally:
                self._leases.release(lease)

        try:
            asyncio.get_running_loop().run_in_executor(None, complete, copy, work)
        except (RuntimeError, MemoryError) as error:
            if copy.cancel():  # the executor has queued it all the same, and must not run it
                self._leases.release(lease)
                raise OverloadedError(f"no thread could start to copy the pages: {error}") from None
        return copy

    def _copy(self, old: list[Ints], new: list[Ints], stream: torch.cuda.Stream | None) -> None:
        """Copy pages on the caller's stream, so that the copy follows the work that writes them."""
        with completed_on(stream):
            for group, *tables in zip(self._cache.groups.values(), old, new, strict=True):
                sources, targets = (upload(table, self._cache.device) for table in tables)
                for view in group.internals.views:
                    pages = view.tensor.movedim(view.axes.index("page"), 0)
                    pages = pages[..., None].view(torch.uint8)
                    pages[targets] = pages[sources]

    def _result(self, tables: Sequence[Ints], places: list[_Mask], pages: list[Ints]) -> Any:
        """Put `pages` into `places` of the tables, and return the tables in their public form."""
        for table, mask, numbers in zip(tables, places, pages, strict=True):
            table[mask] = numbers
        lists = {g.name: table.tolist() for g, table in zip(self._groups, tables, strict=True)}
        return lists.get("", lists)


def _sums(masks: Sequence[_Mask]) -> list[int]:
    return [int(np.count_nonzero(mask)) for mask in masks]


def _live_pages(group: GroupLayout, tokens: int, history: int) -> int:
    stale = group.entries(*group.stale(history) or (0, 0))
    return group.pages_for(tokens) - int(stale.stop - stale.start)


def _fit(table: Ints, live: _Mask) -> tuple[Ints, Ints]:
    """Return `table` with only its `live` entries, at that mask's length, and the pages dropped."""
    head, fitted = table[: len(live)], np.full(len(live), NO_PAGE)
    stays = live[: len(head)]
    np.copyto(fitted[: len(head)], head, where=stays)
    return fitted, present(np.concatenate([head[~stays], table[len(live) :]]))
