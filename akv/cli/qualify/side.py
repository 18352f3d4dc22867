"""What every check needs of a worker: a pool, a runtime on it, and one transfer at a time."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import torch
import xxhash

import akv
from akv.cli import loopback
from akv.cli.hosts import Site
from akv.cli.qualify import memory
from akv.cli.qualify.layouts import layout_of
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.options import Limits, Setup
from akv.cli.qualify.parts import LEAST_MIB, MOST_MIB
from akv.cli.qualify.records import Comparison, Ending, Host, PathTaken, Progress
from akv.cli.qualify.survey import device_of, survey
from akv.cli.qualify.tap import TAP, Gate

_SCOPE = akv.Scope(model="qualify", revision="1")
_TICK = 0.002


class QualifySide:
    """The sender's or the receiver's half of a check. The command calls its methods.

    Long work on memory runs on a thread, or the peers would take a slow worker for dead.
    """

    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def configure(self, setup: list[Any]) -> Host:
        self._setup = Setup(*setup)
        self._device = device_of(self._setup.device)
        host = survey(self._setup, self._device, TAP.install(self._setup.transport))
        logging.getLogger("akv").setLevel(logging.ERROR)  # the faults would cause warnings
        return host

    async def allocate(self, site: list[Any], mib: int, limits: list[float]) -> None:
        """Make a pool of twice a request's size, so that as many bytes lie outside one."""
        if not LEAST_MIB <= mib <= MOST_MIB:
            raise ValueError(f"a request has {LEAST_MIB} to {MOST_MIB} MiB, not {mib}")
        self._site, self._request_bytes, self._limits = Site(*site), mib << 20, Limits(*limits)
        self._pool = torch.empty(2 * self._request_bytes, dtype=torch.uint8, device=self._device)
        self._pattern: Mark | None = None  # the pattern that the pool is known to hold
        try:  # building a runtime checks all its options, and acquires nothing
            self._build(layout_of("large", self._request_bytes).cache(self._pool, sends=True))
        except akv.ConfigError as error:
            hint = self._site.loopback and loopback.is_refusal(str(error))
            raise ValueError(f"{error}{'. See --address' * hint}") from None

    async def open(self, path: str, layout: str, mark: int) -> str:
        """Start a runtime that sends bytes with this mark. With `Mark.BLANK` it receives."""
        self._model, self._sends = layout_of(layout, self._request_bytes), mark != Mark.BLANK
        if not self._sends:
            await self.blank()
        elif self._pattern != mark:
            await asyncio.to_thread(memory.write_pattern, self._pool, Mark(mark))
            self._pattern = Mark(mark)
        TAP.path = path
        runtime = self._build(self._model.cache(self._pool, sends=self._sends))
        self._runtime = await self._exits.enter_async_context(runtime)
        return runtime.endpoint

    async def close(self) -> None:
        await self._exits.aclose()

    async def connect(self, source: str) -> None:
        await self._runtime.connect(source, timeout=self._limits.step)

    async def route(self) -> PathTaken:
        await until(lambda: bool(self._runtime.statistics().networks), self._limits.step)
        used = self._runtime.statistics()
        return PathTaken(
            sorted(used.paths), sorted(used.networks), sorted(used.lanes), TAP.fallback
        )

    async def blank(self) -> None:
        self._pattern = None
        await asyncio.to_thread(memory.fill, self._pool, Mark.BLANK)

    async def draw(self, seed: int) -> str:
        """Choose the next request's pages. Return a digest, which both sides must agree on."""
        self._tables, self._moved = await asyncio.to_thread(
            self._model.draw, self._request_bytes, seed, self._pool.nbytes
        )
        return xxhash.xxh3_64_hexdigest(b"".join(table.tobytes() for table in self._tables))

    async def start(self, key: str, source: str, hold: bool = False, reuse: bool = False) -> None:
        """Start this side's half of the request, with no deadline of its own.

        Args:
            hold: Stop its writes halfway, until they are let go.
            reuse: Overwrite the pool the moment that the pages come back.
        """
        pages = self._tables[not self._sends]
        ticket = akv.Ticket(key, source=source, tokens=len(pages) * self._model.axes["token"])
        self._started_at, self._ended_at = time.monotonic(), 0.0
        if self._sends:
            TAP.gate = Gate(self._moved.total_bytes, holds=hold)
            self._transfer = self._runtime.send(ticket, pages, claim_timeout=self._limits.call)
        else:
            self._transfer = self._runtime.receive(ticket, pages, timeout=None)
        self._following = asyncio.create_task(self._follow(self._transfer, reuse))

    async def finish(self) -> Ending:
        """Wait for the outcome, and then for the release."""
        if await until(self._transfer.done, self._limits.step):
            await asyncio.wait([self._following], timeout=self._limits.release)
        ending = Ending(None, self._ended_at - self._started_at, self._following.done())
        if not self._transfer.done():
            ending.error = f"it did not end within {self._limits.step:g} s"
            return ending
        try:
            self._transfer.result()
        except akv.AkvError as error:
            ending.error, ending.corrupt = str(error), isinstance(error, akv.ChecksumError)
        if ending.released:
            self._following.result()
        return ending

    async def verify(self, mark: int) -> tuple[Ending, Comparison]:
        """Finish a receive, and read its pages at once, as an engine would."""
        ending = await self.finish()
        return ending, await asyncio.to_thread(memory.compare, self._pool, self._moved, Mark(mark))

    async def progress(self) -> Progress:
        return TAP.gate.progress

    def _build(self, cache: akv.Cache) -> akv.Runtime:
        return akv.Runtime(
            cache,
            _SCOPE,
            settings=akv.Settings(**self._setup.settings),
            transport=self._setup.transport,
            transport_options=self._setup.transport_options,
            **self._site.options,
        )

    async def _follow(self, transfer: akv.Transfer, reuse: bool) -> None:
        with suppress(akv.AkvError):
            await transfer
        self._ended_at = time.monotonic()
        await transfer.released()
        self._released_at = time.monotonic()
        if reuse:
            self._pattern = None
            mark = Mark.OVERWRITTEN if self._sends else Mark.BLANK
            await asyncio.to_thread(memory.fill, self._pool, mark)


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Return whether `condition` came true in time. Other threads change what it reads."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_TICK)
    return True
