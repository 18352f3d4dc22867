"""Growing and shrinking: which pages have memory, and who has that memory registered."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import numpy as np

from akv.cache.device import mark, wait_for
from akv.cache.layout import Span
from akv.cache.leases import LeaseTable
from akv.cache.loops import FairLock, Wakeup, complete
from akv.cache.overlap import allocations
from akv.cache.registrars import Registrars
from akv.cache.reservation import Reservation
from akv.cache.retries import persist
from akv.cache.space import PageSpace, check_domain
from akv.cache.views import View
from akv.errors import ConfigError, LayoutError, MemoryHeldError, OverloadedError, PageError


class ElasticMemory:
    """Grows and shrinks a cache, and lists the addresses that its runtimes must register.

    A range of pages always goes through the same steps. A grow commits its memory, has it
    registered and makes it usable. A shrink makes it unusable, waits for its leases, has it
    deregistered and decommits it.

    Each change runs on a new thread. It therefore does not depend on its caller's loop, and it
    needs no further thread once it has begun.

    Args:
        views: The views in each page space.
    """

    def __init__(self, views: dict[PageSpace, list[View]], leases: LeaseTable) -> None:
        self.lock = FairLock()  # also held by a runtime while it first registers
        self.registrars = Registrars()
        self._abandoned = False
        self._leases = leases
        self._fixed = allocations(v for some in views.values() for v in some if not v.reservation)
        self._reservations = {space: _reservations_of(some) for space, some in views.items()}
        # Which pages the runtimes should have registered.
        self._wanted = {space: np.zeros_like(space.usable) for space in views}
        self._shrinks: set[Wakeup] = set()  # the shrinks that are waiting for leases
        self._changes: set[asyncio.Task[None]] = set()
        owners = [each for some in self._reservations.values() for each in some]
        if len(set(owners)) < len(owners):
            raise LayoutError("groups that use one reservation must share their pages: see shares=")

    def regions(self) -> list[Span]:
        """Return the addresses to register. Neighbours are merged, so a write may span them."""
        spans = list(self._fixed)
        for space, reservations in self._reservations.items():
            edges = np.flatnonzero(np.diff(self._wanted[space], prepend=False, append=False))
            for each in reservations:
                addresses = (each.address + edges * each.page_stride).tolist()
                spans += zip(addresses[::2], addresses[1::2], strict=True)
        return spans

    def abandon(self) -> None:
        """Note that a runtime has closed without deregistering, so nothing may be unmapped."""
        with self._leases.lock:
            self._abandoned = True
            for shrink in self._shrinks:
                shrink.set()

    async def grow(self, space: PageSpace, pages: range, domain: int | None) -> None:
        where = self._checked(space, pages)
        if domain is not None:
            check_domain(domain)
            domain = int(domain)

        def change() -> None:
            if (mapped := self._wanted[space][where]).any():
                raise PageError(f"page {pages[mapped.argmax()]}{space.label} is mapped already")
            _commit(self._reservations[space], pages, domain)
            space.domains[where] = domain or 0
            self._register_and_enable(space, pages)

        await self._finish(change, ExitStack())

    async def shrink(self, space: PageSpace, pages: range) -> None:
        where, reservations = self._checked(space, pages), self._reservations[space]
        fired = mark(reservations[0].internals.whole.device)

        def change() -> None:
            try:
                self._wanted[space][where] = False
                self.registrars.renew()
                self._check_deregistered(pages)
                _decommit(reservations, pages)
            except BaseException:
                _commit(reservations, pages, None)
                self._register_and_enable(space, pages)
                raise

        with ExitStack() as undo:
            with self._leases.lock:
                for wrong, why in (
                    (~space.usable[where], "not mapped, or is going"),
                    (space.allocated[where], "allocated"),
                ):
                    if wrong.any():
                        raise PageError(f"page {pages[wrong.argmax()]}{space.label} is {why}")
                space.set_usable(pages, False)
                undo.callback(self._leases.make_usable, space, pages)
            await wait_for(fired)
            await self._until_released(space, pages)
            self._check_deregistered(pages)
            await self._finish(change, undo.pop_all())

    def _register_and_enable(self, space: PageSpace, pages: range) -> None:
        self._wanted[space][pages.start : pages.stop] = True
        self.registrars.renew()
        persist(partial(self._leases.make_usable, space, pages), "cache_change_delayed")

    async def _until_released(self, space: PageSpace, pages: range) -> None:
        """Return once no page of the range is leased, or a runtime has closed in doubt."""
        over, left = Wakeup(), 0

        def released(count: int) -> None:
            nonlocal left
            if not (left := left - count):
                over.set()

        try:
            with self._leases.lock:
                leased = pages.start + np.flatnonzero(space.readers[pages.start : pages.stop])
                if not (left := len(leased)) or self._abandoned:
                    return
                self._shrinks.add(over)
                space.on_release.add(released, leased)
                self._leases.reclaim(space, leased)
            await over.wait()
        finally:
            with self._leases.lock:
                self._shrinks.discard(over)
                space.on_release.discard(released)

    def _check_deregistered(self, pages: range) -> None:
        if self._abandoned:
            raise MemoryHeldError(
                f"{pages} stays mapped: a runtime has closed with memory in doubt, "
                "and so still has all of this cache registered"
            )

    async def _finish(self, change: Callable[[], None], undo: ExitStack) -> None:
        """Run `change` after earlier changes, even if the caller is cancelled meanwhile.

        `undo` is closed with its callbacks only if the change never begins.
        """

        async def in_turn() -> None:
            await self.lock.acquire()
            (made := Future[None]()).add_done_callback(lambda _: self.lock.release())
            try:
                threading.Thread(
                    target=complete, args=(made, change), name="akv-elastic", daemon=True
                ).start()
            except (RuntimeError, MemoryError) as error:
                made.cancel()
                raise OverloadedError(f"no thread could start for the change: {error}") from None
            undo.pop_all()
            await asyncio.shield(asyncio.wrap_future(made))

        task = asyncio.create_task(in_turn())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        task.add_done_callback(lambda _: undo.close())
        await asyncio.shield(task)

    def _checked(self, space: PageSpace, pages: range) -> slice:
        if not (reservations := self._reservations[space]):
            raise ConfigError(f"the pages{space.label} are tensors: only a Reservation is elastic")
        total, step = space.size, max(each.alignment for each in reservations)
        if not isinstance(pages, range) or pages.step != 1 or not pages:
            raise PageError(f"pages must be a range(start, stop) that is not empty, not {pages!r}")
        if pages.start < 0 or pages.stop > total:
            raise PageError(f"{pages} is outside the {total} reserved pages{space.label}")
        if pages.start % step or (pages.stop % step and pages.stop != total):
            raise PageError(f"{pages} must start and stop at multiples of {step} pages")
        return slice(pages.start, pages.stop)


def _reservations_of(views: Sequence[View]) -> list[Reservation]:
    found = dict.fromkeys(view.reservation for view in views)
    if None in found and len(found) > 1:
        raise LayoutError(
            "the buffers of a group, and of those that share it, are all reserved or none"
        )
    return [each for each in found if each is not None]


def _commit(reservations: list[Reservation], pages: range, domain: int | None) -> None:
    where = slice(pages.start, pages.stop)
    lacking = [each for each in reservations if not each.internals.mapped[where].all()]
    try:
        for each in lacking:
            each.internals.commit(pages, domain)
    except BaseException:
        _decommit(lacking, pages)
        raise


def _decommit(reservations: list[Reservation], pages: range) -> None:
    for each in reservations:
        each.internals.decommit(pages)
