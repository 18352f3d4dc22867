"""Reading the key files again while a runtime runs, so that a fleet can change its keys."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio

from akv.copy.executor import DaemonExecutor
from akv.log import log
from akv.runtime.control.keys import Keys

_READ_EVERY = 1.0  # seconds
_PATIENCE = 1.0  # seconds that a handshake waits for a stalled read, before it uses the old keys


class Keyring:
    """Reads the key files before a first connection, and once a second while there is any.

    A runtime with no connection therefore does nothing. Polling sees a change however it was made,
    which inotify would not on a network file system.
    """

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._problems: set[str] = set()
        self._wanted, self._read = anyio.Event(), anyio.Event()
        self._wanted.set()  # until `follow` runs, `current` returns these keys at once
        self._impatient_at = 0.0

    def wake(self) -> None:
        if not self._wanted.is_set():
            self._impatient_at = anyio.current_time() + _PATIENCE
            self._wanted.set()

    async def current(self) -> Keys:
        self.wake()
        if not self._read.is_set() and anyio.current_time() < self._impatient_at:
            with anyio.CancelScope(deadline=self._impatient_at):
                await self._read.wait()
        return self.keys

    async def follow(
        self, in_use: Callable[[], bool], apply: Callable[[Keys], Awaitable[None]]
    ) -> None:
        """Call `apply` after each reading."""
        thread = DaemonExecutor(1, "akv-keys")
        try:
            while True:
                if not in_use():
                    self._wanted, self._read = anyio.Event(), anyio.Event()
                await self._wanted.wait()
                await self._reread(thread)
                await apply(self.keys)
                self._read.set()
                await anyio.sleep(_READ_EVERY)
        finally:
            thread.shutdown()

    async def _reread(self, thread: DaemonExecutor) -> None:
        try:
            keys, problems = await asyncio.wrap_future(thread.submit(self.keys.reread))
        except (RuntimeError, MemoryError) as error:
            keys, problems = self.keys, {f"cannot read the key files: {error!r}"}
        for problem in problems - self._problems:
            log("warning", "key_file_unusable", cause=f"{problem}; its last keys stay in force")
        if keys is not self.keys:
            counts = {"peer_keys": len(keys.accepted), "operator_keys": len(keys.operators)}
            log("info", "keys_changed", own=list(map(repr, keys.own)), **counts)
        self.keys, self._problems = keys, problems
