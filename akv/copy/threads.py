"""The thread that owns one inlet or outlet, and runs its copy engine."""

import math
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from akv.backends import Gateway, SignalSocket, defer_to_loop
from akv.backends.calls import blocking
from akv.copy.copier import Copier, Packing
from akv.copy.orders import (
    Closed,
    Emit,
    NotOpened,
    Opened,
    Order,
    Outdated,
    StartRead,
    StartWrite,
)
from akv.copy.sockets import EventFd, Poller
from akv.errors import error_text
from akv.log import log
from akv.pauses import pauses

G = TypeVar("G", bound=Gateway)

# For this many seconds after a job is posted beside a large one, the loop may be posting more.
_LOOP_IS_BUSY = 0.02
_QUICK_GATHERS = 3  # this many gathers in a row without a wait make chunks small again


class CopyEngine(Protocol):
    """What a `CopyThread` needs of a `SendEngine` or a `ReceiveEngine`.

    An engine works in *rounds*. A round calls `run_orders` and then `advance`, and only
    one thread runs a round at a time.
    """

    @property
    def only_small_jobs(self) -> bool:
        """Whether all the engine's jobs are small, so that a round is brief."""

    @property
    def sockets_to_poll(self) -> tuple[tuple[SignalSocket, bool], ...]:
        """The sockets to wait on, each with a flag.

        With true, a signal on that socket ends the wait. With false, only its breaking does.
        """

    def post(self, order: Order) -> bool:
        """Queue an order, from any thread. Return whether it needs a round."""

    def run_orders(self) -> None:
        """Carry out the queued orders."""

    def advance(self, readable: Collection[SignalSocket], now: float) -> float:
        """Move some chunks. Return how long the next round may wait if nothing happens."""

    def close(self) -> None:
        """End every job that can be ended without closing the gateway."""


class CopyThread(Generic[G]):
    """The thread that opens one gateway, runs its copy engine, and closes it.

    The loop calls the public methods, and the thread reports through `emit`. Its last event is
    `Closed` or `NotOpened`.

    A round that runs out of memory leaves the engine in an unknown state. From then on the thread
    only ends jobs. It reports the gateway as outdated, so that the gateway is closed, which proves
    that its remaining writes have stopped.

    Args:
        open_gateway: Opens the gateway. It is called on the thread.
        engine_for: Builds the gateway's engine. It is called on the thread.
        inline: No call of the gateway blocks, so the loop may run a round of small jobs itself.
            That is quicker than waking the thread and being woken by it.
        crashed: Called if a bug in akv ends the thread. No event follows, so nothing more is
            proven.

    Raises:
        OSError, RuntimeError, MemoryError: No descriptor or thread was free.
    """

    def __init__(
        self,
        name: str,
        open_gateway: Callable[[], G],
        engine_for: Callable[[G], CopyEngine],
        emit: Emit,
        crashed: Callable[[Exception], None],
        *,
        inline: bool,
    ) -> None:
        self._emit, self._crashed, self._inline = emit, crashed, inline
        self._gateway: G | None = None
        self._engine: CopyEngine | None = None
        self._round_lock = threading.Lock()  # held by whichever thread runs a round
        self._awaited: tuple[tuple[SignalSocket, bool], ...] = ()  # what the thread is waiting on
        self.gone = False  # the gateway has closed, or never opened
        self._wanted = self._check_outdated = self._closing = self._abandoned = self._failed = False
        self._posted_at = 0.0
        self._last_try = threading.Event()
        self._wakeup = EventFd()
        self._thread = threading.Thread(
            target=self._run, args=(open_gateway, engine_for), name=name, daemon=True
        )
        try:
            self._thread.start()
        except (RuntimeError, MemoryError):
            self._wakeup.close()
            raise

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def post(self, order: Order) -> None:
        """Queue an order for a gateway that is open. It runs after a `kick` or a `wake`."""
        assert self._engine is not None
        self._wanted |= self._engine.post(order)
        if isinstance(order, StartRead | StartWrite) and not self._engine.only_small_jobs:
            self._posted_at = time.monotonic()

    def kick(self) -> None:
        """Have the queued orders carried out, on the caller's thread if that is quicker."""
        if not self._wanted or (engine := self._engine) is None:
            return
        self._wanted = False
        serves = not (self._closing or self._failed)
        if self._inline and serves and self._round_lock.acquire(blocking=False):
            try:
                engine.run_orders()
                idle = engine.only_small_jobs and engine.advance((), time.monotonic()) == math.inf
                if idle and engine.sockets_to_poll == self._awaited:
                    return
            except MemoryError:
                self._failed = True
            finally:
                self._round_lock.release()
        self._wakeup.ring()

    def wake(self) -> None:
        self._wakeup.ring()

    def check_outdated(self) -> None:
        """Have the thread ask the gateway whether it is outdated, and report `Outdated` if so."""
        self._check_outdated = True
        self._wakeup.ring()

    def close(self) -> None:
        """Have the thread end its jobs and close the gateway, however many tries that takes."""
        self._closing = True
        self._wakeup.ring()

    def finish(self) -> None:
        """Do as `close` does, but give up if one more try at closing the gateway fails."""
        self._last_try.set()
        self.close()

    def abandon(self) -> None:
        """Have the thread end without closing the gateway, which this object then keeps alive."""
        self._abandoned = True
        self.finish()

    def _run(self, open_gateway: Callable[[], G], engine_for: Callable[[G], CopyEngine]) -> None:
        defer_to_loop()
        try:
            try:
                poller = Poller(self._wakeup)
                self._gateway = gateway = open_gateway()
                self._engine = engine = engine_for(gateway)
                slots_at = getattr(gateway, "slots_at", None)
                self._emit(Opened(getattr(gateway, "metadata", b""), slots_at))
            except Exception as error:
                self._revoke(NotOpened(error_text(error)))
                return
            try:
                self._serve(gateway, engine, poller)
            except MemoryError:
                self._failed = True
            if self._failed:
                log("warning", "copy_engine_failed", cause="it ran out of memory")
                self._emit(Outdated(failed=True))
            self._end_jobs(engine, poller)
            self._revoke(Closed())
        except Exception as error:
            self._crashed(error)
        finally:
            self._wakeup.close()

    def _serve(self, gateway: G, engine: CopyEngine, poller: Poller) -> None:
        readable = list[SignalSocket]()
        while True:
            with self._round_lock:
                if self._closing or self._failed:
                    return
                engine.run_orders()
                timeout = engine.advance(readable, time.monotonic())
                self._awaited = awaited = engine.sockets_to_poll
            if self._check_outdated:
                self._check_outdated = False
                with suppress(Exception):  # only a hint, after a failure that was reported
                    if gateway.outdated():
                        self._emit(Outdated())
            if not engine.only_small_jobs and time.monotonic() < self._posted_at + _LOOP_IS_BUSY:
                blocking.sched_yield()  # with no idle core, the loop would wait out this time slice
            readable = poller.wait(awaited, timeout)

    def _end_jobs(self, engine: CopyEngine, poller: Poller) -> None:
        """Keep ending the engine's jobs, until `close` has been called and no job is left."""
        for pause in pauses():
            try:
                while True:
                    last = self._closing  # no order is posted after `close`
                    with self._round_lock:
                        engine.close()
                    if last:
                        return
                    poller.wait((), math.inf)
            except MemoryError:
                time.sleep(pause)

    def _revoke(self, end: Closed | NotOpened) -> None:
        """Close the gateway, which revokes its writes. Report `end` only if that succeeds."""
        for pause in pauses():
            if self._abandoned:
                return
            last = self._last_try.is_set()
            try:
                if self._gateway is not None:
                    self._gateway.close()
            except Exception as error:
                log("error", "revocation_failed", cause=error_text(error))
                if last:
                    return
                self._last_try.wait(pause)
            else:
                self.gone = True
                self._emit(end)
                return


class AdaptiveCopier:
    """A copier that chooses the size of chunks by how long its gathers wait for the GIL.

    Small chunks stay in a CPU's cache between the gather and the scatter. But each chunk costs one
    wait for the GIL, so while another thread keeps the GIL busy, chunks are as large as they can
    be.
    """

    def __init__(self, copier: Copier, usual_bytes: int, most_bytes: int) -> None:
        self.scatter = copier.scatter
        self._copier, self._usual, self._most = copier, usual_bytes, most_bytes
        self._quick_gathers = _QUICK_GATHERS

    @property
    def chunk_bytes(self) -> int:
        return self._usual if self._quick_gathers >= _QUICK_GATHERS else self._most

    def gather(self, packing: Packing) -> None:
        idle = time.perf_counter() - time.thread_time()
        self._copier.gather(packing)
        waited = time.perf_counter() - time.thread_time() - idle
        contended = waited > 0.9 * sys.getswitchinterval()
        self._quick_gathers = 0 if contended else self._quick_gathers + 1
