"""Lookups from a process that has no cache, such as an engine's scheduler."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from typing import Self

import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from akv.errors import ClosedError, ConfigError
from akv.prefix.catalog import Catalog
from akv.prefix.lookup import Lookups
from akv.prefix.pacing import LoopBudget
from akv.prefix.prompt import Prompt
from akv.runtime.load_backends import tier_of
from akv.settings import MiB, StoreSettings
from akv.telemetry.statistics import Counters, Statistics
from akv.ticket import is_count


class PrefixLookup:
    """Answers as `Runtime.lookup` does, on a thread of its own. Enter it once, with `with`.

    Args:
        catalog: `Runtime.catalog`, from any rank of the engine that will fetch.
        stores: That runtime's `stores`.

    Raises:
        ConfigError: An argument is not usable or, on entry, a store did not start.
    """

    def __init__(
        self, catalog: bytes, stores: Sequence[str | os.PathLike[str] | StoreSettings]
    ) -> None:
        try:
            decoded = msgspec.msgpack.decode(catalog, type=Catalog)
        except (TypeError, msgspec.DecodeError) as error:
            raise ConfigError(f"catalog must be a runtime's `catalog`: {error}") from None
        try:
            tiers = list(map(tier_of, stores if isinstance(stores, list | tuple) else [stores]))
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self._tiers = [tier for tier in tiers if tier.settings.fetch]
        self._counters = Counters()
        self._lookups = Lookups(decoded, self._tiers, LoopBudget(), self._counters.lookups)
        self._portal: BlockingPortal | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self._open()))
            self._portal, self._stack = portal, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._portal = None
        self._stack.close()

    def submit(self, prompt: Prompt, *, tokens: int | None = None) -> Future[int]:
        """Start a lookup of at most `tokens`, and return at once. A store that fails is a miss."""
        if self._portal is None:
            raise ClosedError("the lookup has not started, or has closed: enter it with `with`")
        if not isinstance(prompt, Prompt):
            raise ConfigError(f"expected an akv.Prompt, not a {type(prompt).__name__}")
        count = len(prompt) if tokens is None else tokens
        if not is_count(count) or count > len(prompt):
            raise ConfigError(f"tokens must be an integer from 0 to {len(prompt)}, not {count!r}")
        return self._portal.start_task_soon(self._lookups.lookup, prompt, int(count))

    def statistics(self) -> Statistics:
        """Return the counts of its lookups and its stores. Any thread may call it."""
        return self._counters.statistics({tier.name: tier.statistics() for tier in self._tiers})

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        try:
            for tier in self._tiers:
                await tier.start(MiB, ["fetch"])  # lookups never touch these slots
            yield
        finally:
            await asyncio.gather(*(tier.close() for tier in self._tiers))
            self._counters.closed = True
