"""The link between the protocol core and the event loop."""

import asyncio
import math
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any, cast

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from akv.copy.checksums import checksum
from akv.errors import AkvError, TransportError, UntrustedPeerError, error_text
from akv.log import log
from akv.outcomes import Result
from akv.protocol import actions
from akv.protocol.actions import Action, Origin
from akv.protocol.context import worth_moving
from akv.protocol.core import Core
from akv.protocol.messages import Failure
from akv.runtime.control.dialler import Handlers
from akv.runtime.control.sockets import ControlSockets
from akv.runtime.peers.copy_threads import CopyThreads
from akv.runtime.peers.processes import ExitWatcher
from akv.transfers import payload
from akv.transfers.table import TransferTable

_ON_TIME = 0.01  # an alarm that is later than this suggests that the loop was stalled
_HASHERS = 2
_ROUNDS = 4  # in one flush: busy copy threads could otherwise keep it from ending
_SHARE = 0.003  # seconds of one turn of the loop, for each kind of work that can wait for the next


def _own_context() -> Context:
    """Return a context with none of the caller's variables, in which anyio works in a callback.

    If sniffio is installed, anyio asks it which library is running, and outside a task it cannot
    tell.
    """
    context = Context()
    if (sniffio := sys.modules.get("sniffio")) is not None:
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    return context


class Driver:
    """Gives the core its events and timers, and carries out its actions. It decides nothing.

    A *flush* lets the core start whatever it can, exchanges orders and events with the copy
    threads, and sends the messages. All the driver's tasks run in the runtime's task group, never
    in a caller's.
    """

    def __init__(
        self,
        core: Core,
        transfers: TransferTable,
        sockets: ControlSockets,
        copy_threads: CopyThreads,
        tasks: TaskGroup,
    ) -> None:
        self.core = core
        self._device = transfers.cache.device
        self._tasks = tasks
        self._transfers = transfers
        self._sockets = sockets
        self._copy_threads = copy_threads
        self._hashers = anyio.CapacityLimiter(_HASHERS)
        self._watcher = ExitWatcher(tasks, self._exited, self._seen)
        self._loop = asyncio.get_running_loop()
        self._context = _own_context()
        self._flush_soon: asyncio.Handle | None = None
        self._work_soon: asyncio.Handle | None = None
        self._flushed: anyio.Event | None = None
        self._alarm: asyncio.Handle | None = None
        self._alarm_at = math.inf
        self._late = asyncio.Event()  # wakes `_keep_time`
        self._error: Exception | None = None
        self._steps = 0  # how many steps are open, one inside the other
        self._unflushed = self._performing = False
        self.stopped = False
        serve = sockets.serve_memory if core.serves_memory else sockets.serve
        serve(tasks, Handlers(self._deliver, self._flush, self._refused, self._warn))
        copy_threads.serve(tasks, self._flush)
        tasks.start_soon(self._keep_time)

    def step(self) -> AbstractContextManager[Core]:
        """Return a context in which to give the core an event. Leaving it runs the actions."""
        return self

    def __enter__(self) -> Core:
        self._steps += 1
        return self.core.at(self._loop.time())

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        """Flush at once after the first event in a turn of the loop, and batch the later ones.

        A lone request then waits for no turn of the loop, which takes 5 ms beside a thread that
        runs Python.
        """
        self._steps -= 1
        newest = self.core.newest_request if isinstance(raised, Exception) else None
        if newest is not None and newest not in self._transfers.records:
            # Its caller will reuse the pages, so no message about this request may ever leave.
            self._crash(cast(Exception, raised))
        if raised is not None or self._steps or self._performing:
            return
        if self._flush_soon is None:
            self._flush_soon = self._loop.call_soon(self._flush_rest)
            self._flush()
        else:
            self._unflushed = True
            self._perform_now()

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._context.copy().run(self._tasks.start_soon, function)

    def repeat_all(self) -> None:
        """After the task group has ended, send peers every message that they are still owed."""
        if self._error is not None:
            raise self._error
        self.core.at(self._loop.time()).repeat_all()
        while action := self.core.next_action():
            if isinstance(action, actions.Transmit) and self._sockets.reaches(action.to):
                self._sockets.send(action.to, action.data)

    def stop(self) -> None:
        """Cancel the callbacks that are left, now that the task group has ended."""
        for handle in filter(None, [self._flush_soon, self._work_soon, self._alarm]):
            handle.cancel()
        self._copy_threads.stop()
        self.stopped = True
        self._wake()

    async def until(self, condition: Callable[[], bool], timeout: float = math.inf) -> None:
        """Wait until `condition` holds, or until `timeout`. It is checked after each flush."""
        with anyio.move_on_after(timeout):
            while not condition():
                self._flushed = self._flushed or anyio.Event()
                await self._flushed.wait()

    async def _hash(self, job: actions.TakeChecksum) -> None:
        digest, failure = b"", None
        try:
            digest = await anyio.to_thread.run_sync(
                lambda: checksum(job.describe(), self._device),
                abandon_on_cancel=True,  # the core still counts it as an accessor
                limiter=self._hashers,
            )
        except Exception as error:
            failure = error_text(error)
        with self.step() as core:
            core.checksum_taken(job.job, digest, failure)

    def _deliver(self, origin: Origin, data: bytes) -> None:
        """Give the core a packet. The sockets ask for a flush after the last packet of a turn."""
        self.core.at(self._loop.time()).packet(origin, data)
        self._perform_now()

    def _refused(self, address: str, cause: str) -> None:
        with self.step() as core:
            core.cannot_dial(address, Failure.of(UntrustedPeerError, cause))

    def _warn(self, peer: str, cause: str) -> None:
        with self.step() as core:
            core.warn_of(peer, cause)

    async def _exited(self, incarnation: str) -> None:
        await self._sockets.catch_up()  # its last reports may spare a rotation, or a request
        with self.step() as core:
            core.exited(incarnation, "the peer's process has exited")

    def _seen(self, incarnation: str) -> None:
        with self.step() as core:
            core.set_watched(incarnation, True)

    def _ring(self, deadline: float) -> None:
        """Fire timers at once, unless packets that would call them off may be waiting unread."""
        self._alarm, self._alarm_at, now = None, math.inf, self._loop.time()
        if now > deadline + _ON_TIME or self._sockets.behind:
            self._late.set()
            return
        self._for_a_while(self.core.at(max(now, deadline)).fire_timer)

    async def _keep_time(self) -> None:
        """Fire late timers once the sockets have been read, and raise any error from a callback."""
        while self._error is None:
            await self._late.wait()
            due = self._loop.time()
            await self._sockets.catch_up()  # only once, since it is slow on a busy socket
            while self._error is None and self.core.deadline <= due:
                self._for_a_while(self.core.at(due).fire_timer)
                await anyio.lowlevel.checkpoint()
            self._late.clear()
            self._flush()
        raise self._error

    def _work(self) -> None:
        self._work_soon = None
        self._for_a_while(self.core.at(self._loop.time()).work)

    def _for_a_while(self, step: Callable[[], bool]) -> None:
        """Repeat a step of the core until it has nothing to do, or has had its share of a turn."""
        end = time.perf_counter() + _SHARE
        try:
            while self._error is None and step():
                self._perform_now()
                if time.perf_counter() > end:
                    break
        except Exception as error:
            self._crash(error)
        self._flush()

    def _crash(self, error: Exception) -> None:
        self._error = self._error or error
        self._late.set()

    def _flush_rest(self) -> None:
        self._flush_soon = None
        if self._unflushed:
            self._flush()

    def _perform_now(self) -> None:
        if self.core.has_actions:  # a caller's variables must not reach others' logs
            self._context.copy().run(self._perform_all)

    def _flush(self) -> None:
        self._context.copy().run(self._advance)

    def _advance(self) -> None:
        """Flush. Messages go last, so that one batch carries all that the other steps post."""
        if self._error is not None or self.stopped:
            return
        core, self._unflushed = self.core.at(self._loop.time()), False
        try:
            unheard = not self._exchange(core)
            core.transmit()
            self._perform_all()
            if (unheard or core.busy) and self._work_soon is None:
                self._work_soon = self._loop.call_soon(self._work)
        except Exception as error:
            self._crash(error)
        if worth_moving(self._alarm_at, deadline := core.deadline) and not self._late.is_set():
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm, self._alarm_at = None, deadline
            if deadline < math.inf:
                self._alarm = self._loop.call_at(deadline, self._ring, deadline)
        self._wake()

    def _exchange(self, core: Core) -> bool:
        """Exchange orders and events with the copy engines. Return false if events are left."""
        end = time.perf_counter() + _SHARE
        for _ in range(_ROUNDS):
            core.advance()
            self._perform_all()
            heard = False
            for gateway, event in self._copy_threads.take():
                core.copy_event(gateway, event)
                self._perform_all()
                heard = True
                if time.perf_counter() > end:
                    return False
            if not heard:
                return True
        return False

    def _wake(self) -> None:
        if self._flushed is not None:
            self._flushed.set()
            self._flushed = None

    def _perform_all(self) -> None:
        if self._performing:  # we are inside an action, and the outer call will do the rest
            return
        self._performing = True
        try:
            while action := self.core.next_action():
                self._perform(action)
        finally:
            self._performing = False

    def _end(self, end: actions.End) -> None:
        record = self._transfers.records[end.transfer]
        record.observer.peer = end.peer
        try:
            aux = payload.decode(end.aux)
            outcome = end.error or Result(record.ticket, end.moved, aux, end.receivers, end.tokens)
        except AkvError as error:
            outcome = error
        except MemoryError:
            outcome = TransportError(f"{record.ticket}: there was no memory for its aux")
        record.end(outcome, end.moving, end.trace)

    def _perform(self, action: Action) -> None:
        match action:
            case actions.Transmit():
                try:
                    self._sockets.send(action.to, action.data)
                except OSError as error:
                    cause = f"no socket could be opened to it: {error}"
                    self.core.cannot_dial(str(action.to), Failure.of(TransportError, cause))
            case actions.End():
                self._end(action)
            case actions.Release():
                self._transfers.records[action.transfer].release()
            case actions.LayersArrived():
                self._transfers.records[action.transfer].note_progress()
            case actions.TakeChecksum():
                self._tasks.start_soon(self._hash, action)
            case actions.Invite():
                self.core.invited(action.connection, self._copy_threads.invite(action))
            case actions.Watch():
                if not self._watcher.watch(action.incarnation, action.process):
                    self.core.set_watched(action.incarnation, False)
            case actions.Unwatch():
                self._watcher.unwatch(action.incarnation)
            case actions.HangUp():
                self._sockets.hang_up(action.address)
            case actions.Log():
                log(action.level, action.event, **action.fields)
            case _:
                self._copy_threads.perform(action)
