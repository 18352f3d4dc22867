"""Growing and shrinking: which pages have memory, and who has that memory registered."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import anyio
import numpy as np

from akv.cache.device import mark, wait_for
from akv.cache.layout import Span
from akv.cache.lender import Lender, Space, check_domain
from akv.cache.overlap import allocations
from akv.cache.reservation import Reservation
from akv.cache.views import View
from akv.errors import ConfigError, LayoutError, MemoryHeldError, PageError

Registrar = Callable[[], Awaitable[None]]
"""Registers `regions()` as they are now, and returns once no earlier registration is left."""


class Extents:
    """The order is: commit, register, use, wait for the leases, deregister, decommit.

    Args:
        views: The views of each space.
    """

    def __init__(self, views: dict[Space, list[View]], lender: Lender) -> None:
        self.lock = anyio.Lock()  # also held by a runtime while it first registers
        self.registrars: list[Registrar] = []
        self._abandoned = False
        self._lender = lender
        self._fixed = allocations(v for some in views.values() for v in some if not v.reservation)
        self._reservations = {space: _reservations_of(some) for space, some in views.items()}
        self._wanted = {space: np.zeros_like(space.usable) for space in views}  # to be registered
        self._changes: set[asyncio.Task[None]] = set()
        owners = [each for some in self._reservations.values() for each in some]
        if len(set(owners)) < len(owners):
            raise LayoutError("groups that use one reservation must share their pages: see shares=")

    def regions(self) -> list[Span]:
        """The addresses to register. Neighbouring ranges are one, so that a write may span them."""
        spans = list(self._fixed)
        for space, reservations in self._reservations.items():
            edges = np.flatnonzero(np.diff(self._wanted[space], prepend=False, append=False))
            for each in reservations:
                addresses = (each.address + edges * each.page_stride).tolist()
                spans += zip(addresses[::2], addresses[1::2], strict=True)
        return spans

    def abandon(self) -> None:
        """A runtime has closed without deregistering, so nothing may be unmapped any more."""
        self._abandoned = True
        self._lender.notify()

    async def grow(self, space: Space, pages: range, domain: int | None) -> None:
        where, reservations = self._checked(space, pages), self._reservations[space]
        if domain is not None:
            check_domain(domain)
            domain = int(domain)

        async def change() -> None:
            async with self.lock:
                if (mapped := reservations[0]._mapped[where]).any():
                    raise PageError(f"page {pages[mapped.argmax()]}{space.label} is mapped already")
                await anyio.to_thread.run_sync(_commit, reservations, pages, domain)
                space.domains[where], self._wanted[space][where] = domain or 0, True
                await self._register()
                space.usable[where] = True
                self._lender.notify()

        await self._finish(change())

    async def shrink(self, space: Space, pages: range) -> None:
        where, reservations = self._checked(space, pages), self._reservations[space]
        for wrong, why in (
            (~space.usable, "not mapped, or is going"),
            (space.allocated, "allocated"),
        ):
            if wrong[where].any():
                raise PageError(f"page {pages[wrong[where].argmax()]}{space.label} is {why}")
        fired = mark(reservations[0]._whole.device)
        space.usable[where] = False
        try:
            await wait_for(fired)
            await self._lender.until(lambda: self._abandoned or not space.readers[where].any())
            self._check_deregistered(pages)
        except BaseException:
            space.usable[where] = True
            self._lender.notify()
            raise

        async def change() -> None:
            async with self.lock:
                self._wanted[space][where] = False
                await self._register()
                self._check_deregistered(pages)
                await anyio.to_thread.run_sync(_decommit, reservations, pages)

        await self._finish(change())

    async def _register(self) -> None:
        await asyncio.gather(*(registrar() for registrar in list(self.registrars)))

    def _check_deregistered(self, pages: range) -> None:
        if self._abandoned:
            raise MemoryHeldError(
                f"{pages} stays mapped: a runtime has closed with memory in doubt, "
                "and so still has all of this cache registered"
            )

    async def _finish(self, change: Awaitable[None]) -> None:
        """A change that has begun is completed, even if its caller is cancelled."""
        task = asyncio.ensure_future(change)
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        await asyncio.shield(task)

    def _checked(self, space: Space, pages: range) -> slice:
        if not (reservations := self._reservations[space]):
            raise ConfigError(f"the pages{space.label} are tensors: only a Reservation is elastic")
        total, step = len(space.usable), max(each.alignment for each in reservations)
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
    try:
        for each in reservations:
            each._commit(pages, domain)
    except BaseException:
        _decommit(reservations, pages)
        raise


def _decommit(reservations: list[Reservation], pages: range) -> None:
    for each in reservations:
        each._decommit(pages)
