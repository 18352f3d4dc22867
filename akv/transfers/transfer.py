"""The caller's handle on a send, a receive, a fetch or a publish."""

import asyncio
import copy
import reprlib
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any

from akv.errors import AkvError, ConfigError
from akv.outcomes import Result
from akv.transfers.table import TransferRecord


class Transfer:
    """Work that a runtime has started, and that goes on whether or not anyone awaits it.

    Two things happen to every transfer. The *outcome* says what happened to the request. `await
    transfer` returns a `Result` or raises an `AkvError`, and that never changes. The *release* says
    that nothing can touch the pages any more, and it never comes from a timer. A receive or a fetch
    that succeeds is released at the same instant, as seen from any thread. Only a publish can be
    released before its outcome.

    Cancelling a task that awaits the outcome cancels the transfer. A task that is cancelled before
    it first runs, as by `asyncio.wait_for(transfer, 0)`, has not awaited it yet, and so does not.
    """

    def __init__(
        self,
        record: TransferRecord,
        layers: Sequence[int] = (),
        has_layer: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.ticket = record.ticket
        self.internals = record  # for akv's own use, and not part of the public API
        self._layers, self._has_layer = layers, has_layer

    def __await__(self) -> Generator[Any, None, Result]:
        return self._wait().__await__()

    async def _wait(self) -> Result:
        try:
            await _passing(self.internals.when_ended)
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()

    async def layer(self, layer: int) -> None:
        """Return once this receive has all of one layer in its pages, or raise its failure.

        The layer may then be read, though the receive can still fail. Cancelling this wait leaves
        the transfer alone.
        """
        if layer not in self._layers:
            raise ConfigError(
                f"this {self.internals.kind} fills the layers {reprlib.repr(self._layers)}, "
                f"not {layer!r}"
            )
        while not self.done():
            if self._has_layer(layer):
                return
            await self.internals.next_progress()
        self.result()

    def done(self) -> bool:
        """Whether the outcome is fixed. That says nothing about the pages: see `is_released`."""
        return self.internals.outcome is not None

    def result(self) -> Result:
        """Return or raise the outcome, or raise `RuntimeError` if there is none yet."""
        if (outcome := self.internals.outcome) is None:
            raise RuntimeError(f"{self.ticket} has no outcome yet: await it, or check done()")
        if isinstance(outcome, AkvError):
            raise copy.copy(outcome)  # a stored error would collect every caller's frames
        return outcome

    def cancel(self) -> None:
        """End the request now with `TransferCancelledError`, unless it has ended already.

        A send that some receiver has already received in full succeeds instead.
        """
        if self.internals.cancel is not None:
            self.internals.cancel(None)

    async def released(self) -> None:
        """Return once the pages may be reused. Cancelling this wait leaves the transfer alone."""
        await _passing(self.internals.when_released)

    def is_released(self) -> bool:
        """Whether the pages may be reused."""
        return self.internals.released

    def on_release(self, callback: Callable[["Transfer"], object]) -> None:
        """Have the loop call `callback(transfer)` once, soon after the release or now if past."""
        if self.is_released():
            asyncio.get_running_loop().call_soon(callback, self)
        else:
            self.internals.release_callbacks.append(partial(callback, self))

    def __repr__(self) -> str:
        state = "released" if self.is_released() else "ended" if self.done() else "open"
        return f"<akv.Transfer of {self.ticket}: {state}>"


def _passing(event: asyncio.Event) -> Awaitable[object]:
    """Wait for `event`, and let other tasks run even if it is set already."""
    return asyncio.sleep(0) if event.is_set() else event.wait()
