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
    describe,
)
from akv.copy.sockets import EventFd, Poller
from akv.log import log
from akv.pauses import pauses

G = TypeVar("G", bound=Gateway)

_LOOP_IS_BUSY = 0.02  # seconds after a job has come beside a large one, and more may follow
_CALM_GATHERS = 3  # in a row, before chunks are small again


class CopyEngine(Protocol):
    """A `Sender` or a `Receiver`."""

    @property
    def light(self) -> bool: ...

    @property
    def awaited(self) -> tuple[tuple[SignalSocket, bool], ...]: ...

    def post(self, order: Order) -> bool: ...

    def obey(self) -> None: ...

    def advance(self, readable: Collection[SignalSocket], now: float) -> float: ...

    def close(self) -> None: ...


class CopyThread(Generic[G]):
    """Its methods are for the loop. It reports through `emit`, and its last event is its end.

    A round that runs out of memory leaves the engine in an unknown state. From then on it only ends
    jobs, and the gateway is reported as outdated, so that closing it proves the rest.

    Args:
        open_gateway: Called on the thread.
        engine_for: Builds the gateway's engine, on the thread.
        inline: No call of the gateway blocks, so the loop may run a round of small jobs itself.
            That is quicker than waking the thread and being woken by it.
        crashed: Called with an error of akv's own. Nothing is then proven, or reported, any more.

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
        self._turn = threading.Lock()  # held by whichever thread runs a round
        self._awaited: tuple[tuple[SignalSocket, bool], ...] = ()  # by the thread
        self.gone = False  # the gateway has closed, or never opened
        self._wanted = self._examining = self._closing = self._abandoned = self._failed = False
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
        """Queue an order for a gateway that has opened. It waits for a `kick` or a `wake`."""
        assert self._engine is not None
        self._wanted |= self._engine.post(order)
        if isinstance(order, StartRead | StartWrite) and not self._engine.light:
            self._posted_at = time.monotonic()

    def kick(self) -> None:
        """Have the queued orders carried out, here and now if that is quicker."""
        if not self._wanted or (engine := self._engine) is None:
            return
        self._wanted = False
        serves = not (self._closing or self._failed)
        if self._inline and serves and self._turn.acquire(blocking=False):
            try:
                engine.obey()
                idle = engine.light and engine.advance((), time.monotonic()) == math.inf
                if idle and engine.awaited == self._awaited:
                    return
            except MemoryError:
                self._failed = True
            finally:
                self._turn.release()
        self._wakeup.ring()

    def wake(self) -> None:
        self._wakeup.ring()

    def examine(self) -> None:
        self._examining = True
        self._wakeup.ring()

    def close(self) -> None:
        """Have the thread end its jobs and close the gateway, however many tries that takes."""
        self._closing = True
        self._wakeup.ring()

    def finish(self) -> None:
        """The same, with one more try."""
        self._last_try.set()
        self.close()

    def abandon(self) -> None:
        """Have the thread end with the gateway left open, and referenced by this object."""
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
                self._revoke(NotOpened(describe(error)))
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
            with self._turn:
                if self._closing or self._failed:
                    return
                engine.obey()
                patience = engine.advance(readable, time.monotonic())
                self._awaited = awaited = engine.awaited
            if self._examining:
                self._examining = False
                with suppress(Exception):  # the failure has been reported, and this is a guess
                    if gateway.outdated():
                        self._emit(Outdated())
            if not engine.light and time.monotonic() < self._posted_at + _LOOP_IS_BUSY:
                blocking.sched_yield()  # or on a full machine the loop waits out our time slice
            readable = poller.wait(awaited, patience)

    def _end_jobs(self, engine: CopyEngine, poller: Poller) -> None:
        """Return once it has been told to close, and has ended every job that it was given."""
        for pause in pauses():
            try:
                while True:
                    last = self._closing  # no order comes after that
                    with self._turn:
                        engine.close()
                    if last:
                        return
                    poller.wait((), math.inf)
            except MemoryError:
                time.sleep(pause)

    def _revoke(self, end: Closed | NotOpened) -> None:
        for pause in pauses():
            if self._abandoned:
                return
            last = self._last_try.is_set()
            try:
                if self._gateway is not None:
                    self._gateway.close()
            except Exception as error:
                log("error", "revocation_failed", cause=describe(error))
                if last:
                    return
                self._last_try.wait(pause)
            else:
                self.gone = True
                self._emit(end)
                return


class AdaptiveCopier:
    """A copier that knows what size of chunk suits it.

    Small chunks stay in a CPU's cache between the gather and the scatter. But each costs a wait for
    the GIL, so while another thread keeps that, chunks are as large as they can be.
    """

    def __init__(self, copier: Copier, usual_bytes: int, most_bytes: int) -> None:
        self.scatter = copier.scatter
        self._copier, self._usual, self._most = copier, usual_bytes, most_bytes
        self._calm = _CALM_GATHERS

    @property
    def chunk_bytes(self) -> int:
        return self._usual if self._calm >= _CALM_GATHERS else self._most

    def gather(self, packing: Packing) -> None:
        idle = time.perf_counter() - time.thread_time()
        self._copier.gather(packing)
        waited = time.perf_counter() - time.thread_time() - idle
        self._calm = 0 if waited > 0.9 * sys.getswitchinterval() else self._calm + 1
