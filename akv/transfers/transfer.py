"""The caller's view of a send or a receive."""

import asyncio
import copy
import reprlib
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from akv.errors import AkvError, ConfigError
from akv.prefix.shortfall import Shortfall
from akv.protocol.messages import Failure
from akv.ticket import Ticket


@dataclass(frozen=True)
class Result:
    """A successful outcome.

    Attributes:
        ticket: The transfer's ticket.
        bytes: How many bytes of cache moved. For a send, that is the sum over its receivers.
        aux: For a receive, the sender's auxiliary payload as plain data, or `None`.
        receivers: For a send, how many receivers got all that they asked for.
        tokens: How many leading tokens are now in the pages, or after a publish in a store. Only
            for a fetch, a publish or a receive of a prefix can that be fewer than the ticket's.
        shortfall: Why a publish was dropped or a fetch was cut short, such as "store_failed". It is
            `None` for one that did all that it could: an entry that no store has is only a miss.
    """

    ticket: Ticket
    bytes: int
    aux: Any
    receivers: int
    tokens: int
    shortfall: Shortfall | None = None


class Transfer:
    """Work that a runtime has started, and that goes on whether or not anyone awaits it.

    It has two ends. The *outcome*, `await transfer`, says what happened to the request: it returns
    a `Result` or raises an `AkvError`, and never changes. The *release* says that nothing can touch
    the pages any more. It never comes on a timer, and only a publish's comes before the outcome.
    A receive or a fetch that succeeds is released at that same instant, as seen from any thread.

    Cancelling a task that awaits the outcome cancels the transfer. One that is cancelled before it
    first runs, as by `asyncio.wait_for(transfer, 0)`, has not awaited it.
    """

    def __init__(
        self,
        ticket: Ticket,
        kind: str,
        cancel: Callable[[Failure | None], None],
        layers: Sequence[int] = (),
        has_layer: Callable[[int], bool] = lambda _: False,
        turn: int = 0,
    ) -> None:
        self.ticket = ticket
        self._kind, self._turn, self._cancel = kind, turn, cancel
        self._layers, self._has_layer = layers, has_layer
        self._agreed: Failure | None = None
        self._progressed: anyio.Event | None = None
        self._ends: tuple[Result | AkvError | None, bool] = None, False  # the outcome, the release
        self._ended = asyncio.Event()
        self._released = asyncio.Event()
        self._callbacks: list[Callable[[Transfer], object]] = []

    def __await__(self) -> Generator[Any, None, Result]:
        return self._wait().__await__()

    async def _wait(self) -> Result:
        try:
            await _passing(self._ended)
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
                f"this {self._kind} fills the layers {reprlib.repr(self._layers)}, not {layer!r}"
            )
        while not self.done():
            if self._has_layer(layer):
                return
            self._progressed = self._progressed or anyio.Event()
            await self._progressed.wait()
        self.result()

    def done(self) -> bool:
        """Whether the outcome is fixed. That says nothing about the pages: see `is_released`."""
        return self._ends[0] is not None

    def result(self) -> Result:
        """Return or raise the outcome, or raise `RuntimeError` if there is none yet."""
        if (outcome := self._outcome) is None:
            raise RuntimeError(f"{self.ticket} has no outcome yet: await it, or check done()")
        if isinstance(outcome, AkvError):
            raise copy.copy(outcome)  # a stored error would collect every caller's frames
        return outcome

    def cancel(self) -> None:
        """End the request now with `TransferCancelledError`, unless it has ended already.

        A send that some receiver has already received in full succeeds instead.
        """
        if not self.done():
            self._cancel(None)

    async def released(self) -> None:
        """Return once the pages may be reused. Cancelling this wait leaves the transfer alone."""
        await _passing(self._released)

    def is_released(self) -> bool:
        """Whether the pages may be reused."""
        return self._ends[1]

    def on_release(self, callback: Callable[["Transfer"], object]) -> None:
        """Have the loop call `callback(transfer)` once, soon after the release or now if past."""
        if self.is_released():
            asyncio.get_running_loop().call_soon(callback, self)
        else:
            self._callbacks.append(callback)

    @property
    def _outcome(self) -> Result | AkvError | None:
        return self._ends[0]

    def _show(self, outcome: Result | AkvError | None, released: bool) -> None:
        """Set both ends in one assignment, since other threads poll them."""
        self._ends = outcome, released
        if outcome is not None:
            self._ended.set()
            self._progress()
        if released:
            self._released.set()
            while self._callbacks:
                self.on_release(self._callbacks.pop(0))

    def _progress(self) -> None:
        if self._progressed is not None:
            self._progressed.set()
            self._progressed = None

    def _overrule(self, failure: Failure) -> None:
        """The ranks have agreed that the request failed."""
        self._agreed = failure
        if not self.done():
            self._cancel(failure)

    def __repr__(self) -> str:
        state = "released" if self.is_released() else "ended" if self.done() else "open"
        return f"<akv.Transfer of {self.ticket}: {state}>"


def _passing(event: asyncio.Event) -> Awaitable[object]:
    """Wait for `event`, and let other tasks run even if it is set already."""
    return asyncio.sleep(0) if event.is_set() else event.wait()
