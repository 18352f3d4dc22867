"""Having every runtime on a cache register its memory anew, each on its own loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from akv.log import log
from akv.pauses import pauses

Registrar = Callable[[], Coroutine[Any, Any, None]]
"""Registers the regions as they are now, and returns once no earlier registration is left."""


class Registrars:
    """A runtime appends its registrar on its own loop, and removes it when it has closed."""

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
        """Block until each runtime has registered anew or has closed. No loop may call this."""
        persist(self._renew)

    def _renew(self) -> None:
        calls = []
        for registrar, (loop, removed) in self._entries.copy().items():
            calls.append((asyncio.run_coroutine_threadsafe(registrar(), loop), removed))
        for call, removed in calls:  # a runtime's loop may end before it gets to the call
            wait([call, removed], return_when=FIRST_COMPLETED)
        for call, removed in calls:
            if not removed.done():
                call.result()


def persist(step: Callable[[], None]) -> None:
    """Repeat a step until it succeeds. Half a change cannot stay, and undoing it is no easier."""
    for pause in pauses():
        try:
            step()
        except Exception as error:
            log("error", "cache_change_delayed", cause=f"{type(error).__name__}: {error}")
            time.sleep(pause)
        else:
            return
