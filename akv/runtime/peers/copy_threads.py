"""The loop's side of the copy threads. It passes orders to them, and collects their events."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from akv.copy.orders import Attach, Broken, Closed, Detach, Event, NotOpened, Order
from akv.copy.sockets import EventFd, FramedSocket
from akv.copy.threads import CopyThread
from akv.errors import error_text
from akv.protocol import actions
from akv.runtime.peers.data_sockets import DataListener, dial
from akv.runtime.peers.paths import Paths

_CLOSING = 30.0  # seconds: opening, and so closing, may have tens of GB to register
_ABANDONING = 1.0
_GLANCE = 0.002


class CopyThreads:
    """Owns one thread for each inlet and outlet, and the sockets that senders dial.

    Both outlive the runtime's task group, so that closing can still revoke writes.
    """

    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[bool, DataListener] = {}  # by whether it is for shared slots
        self._threads: dict[int, tuple[CopyThread[Any], str]] = {}  # with the name of its path
        self._ended: list[CopyThread[Any]] = []  # some may not have returned yet
        self._posted: dict[CopyThread[Any], None] = {}
        # How to cancel each connection that has no socket yet, by its gateway.
        self._opening: dict[int, dict[int, Callable[[], object]]] = {}
        self._events: deque[tuple[int, Event | Exception]] = deque()
        self._wakeup, self._rung = EventFd(), False

    async def listen(self, host: str, port: int) -> None:
        self._listeners[False] = await DataListener.on_network(host, port)
        if any(self.paths.is_mapped(path.name) for path in self.paths.all):
            self._listeners[True] = DataListener.on_host()

    def serve(self, tasks: TaskGroup, on_events: Callable[[], None]) -> None:
        """Have `on_events` called when there are some to `take`."""

        def rung() -> None:
            self._wakeup.silence()
            on_events()

        self._tasks = tasks
        self._loop.add_reader(self._wakeup.descriptor, rung)

    def stop(self) -> None:
        """The task group has ended, so nobody takes events any more."""
        self._loop.remove_reader(self._wakeup.descriptor)
        for gateway in list(self._opening):
            self._cancel_openings(gateway)

    def take(self) -> Iterator[tuple[int, Event]]:
        """Let the threads start on their orders, and yield all that has been reported.

        Raises:
            Exception: What a thread has crashed with.
        """
        self._rung = True  # events from a round that runs on the loop need no wake-up
        posted, self._posted = self._posted, {}
        for thread in posted:
            thread.kick()
        self._rung = False
        for _ in range(len(self._events)):
            gateway, event = self._events.popleft()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Closed | NotOpened) and gateway in self._threads:
                self._ended = [each for each in self._ended if each.running]
                self._ended.append(self._threads.pop(gateway)[0])
            yield gateway, event

    def perform(self, action: actions.GatewayAction) -> None:
        match action:
            case actions.GiveOrder(gateway, order):
                self._post(gateway, order)
            case actions.OpenGateway():
                self._open(action)
            case actions.ExamineGateway(gateway):
                self._threads[gateway][0].check_outdated()
            case actions.CloseGateway(gateway):
                self._cancel_openings(gateway)
                self._threads[gateway][0].close()
            case actions.Dial(outlet, connection):
                scope = anyio.CancelScope()
                self._opening.setdefault(outlet, {})[connection] = scope.cancel
                self._tasks.start_soon(self._dial, action, scope)
            case actions.CloseConnection(gateway, connection):
                if cancel := self._opening.get(gateway, {}).pop(connection, None):
                    cancel()
                else:
                    self._post(gateway, Detach(connection))

    def invite(self, action: actions.Invite) -> bytes:
        """Wait for a sender to dial, and return the invitation that tells it how."""

        def take(connected: socket.socket) -> None:
            self._attach(action.inlet, Attach(action.connection, FramedSocket(connected)))

        listener = self._listeners[self.paths.is_mapped(self._threads[action.inlet][1])]
        invitation, withdraw = listener.invite(take)
        self._opening.setdefault(action.inlet, {})[action.connection] = withdraw
        return invitation

    async def close(self, *, in_doubt: bool) -> bool:
        """Close every gateway, and return whether all have. With memory in doubt, close none."""
        for listener in self._listeners.values():
            listener.close()
        threads = [thread for thread, _ in self._threads.values()]
        for thread in threads:
            (thread.abandon if in_doubt else thread.finish)()
        try:
            with anyio.move_on_after(_ABANDONING if in_doubt else _CLOSING):
                # Joining them would take another thread, and there may be none to be had.
                while any(thread.running for thread in threads + self._ended):  # noqa: ASYNC110
                    await anyio.sleep(_GLANCE)
        finally:
            self._wakeup.close()
        return not in_doubt and all(thread.gone for thread in threads)

    def _open(self, action: actions.OpenGateway) -> None:
        start = self.paths.inlet if action.direction == "inlet" else self.paths.outlet
        report = partial(self._report, action.gateway)
        try:
            self._threads[action.gateway] = start(action.path, report), action.path
        except (OSError, RuntimeError, MemoryError) as error:
            report(NotOpened(error_text(error)))

    def _post(self, gateway: int, order: Order) -> None:
        thread, _ = self._threads[gateway]
        thread.post(order)
        self._posted[thread] = None

    async def _dial(self, action: actions.Dial, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                connected = await dial(action.host, action.invitation)
            except (OSError, ValueError, MemoryError) as error:
                self._report(action.outlet, Broken(action.connection, str(error) or repr(error)))
                return
            if scope.cancel_called:
                connected.close()
            else:
                signals = FramedSocket(connected)
                order = Attach(action.connection, signals, action.metadata, action.slots)
                self._attach(action.outlet, order)

    def _attach(self, gateway: int, order: Attach) -> None:
        del self._opening[gateway][order.connection]
        thread, _ = self._threads[gateway]
        thread.post(order)
        thread.wake()

    def _cancel_openings(self, gateway: int) -> None:
        for cancel in self._opening.pop(gateway, {}).values():
            cancel()

    def _report(self, gateway: int, event: Event | Exception) -> None:
        """Any thread may call this."""
        self._events.append((gateway, event))
        if not self._rung:
            self._rung = True
            self._wakeup.ring()
