"""Having every runtime on a cache register its memory anew, each on its own loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from akv.cache.retries import persist

Registrar = Callable[[], Coroutine[Any, Any, None]]
"""A runtime's callback that registers the present regions, and waits for its old ones to go."""


class Registrars:
    """The registrars of the runtimes that use a cache.

    A runtime appends its registrar from its own loop, and removes it once it has closed.
    """

    def __init__(self) -> None:
        self._entries: dict[Registrar, tuple[asyncio.AbstractEventLoop, Future[None]]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, registrar: Registrar) -> bool:
        return registrar in self._entries

    def append(self, registrar: Registrar) -> None:
        self._entries[registrar] = asyncio.get_running_loop(), Future()

    def remove(self, registrar: Registrar) -> None:
        _, removed = self._entries.pop(registrar)
        removed.set_result(None)

    def renew(self) -> None:
        """Block until each runtime has registered anew or has closed. Never call this on a loop."""
        # Half a change cannot stay, and undoing it is no easier than finishing it.
        persist(self._renew, "cache_change_delayed")

    def _renew(self) -> None:
        calls = []
        for registrar, (loop, removed) in self._entries.copy().items():
            calls.append((asyncio.run_coroutine_threadsafe(registrar(), loop), removed))
        for call, removed in calls:  # a runtime's loop may end before it gets to the call
            wait([call, removed], return_when=FIRST_COMPLETED)
        for call, removed in calls:
            if not removed.done():
                call.result()
