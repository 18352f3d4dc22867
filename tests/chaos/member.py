"""The supervisor's end of one worker process, and the record of what all workers have said."""

import asyncio
import itertools
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from tests.chaos.config import SETTLE_WITHIN, name_of
from tests.chaos.memory import Memory
from tests.chaos.processes import Child, shared_path

_PATIENCE = 4 * SETTLE_WITHIN  # a worker that takes longer to start or answer has hung
_calls = itertools.count()


class WorkerError(Exception):
    pass


@dataclass
class Hold:
    """A transfer that was not released together with its outcome."""

    kind: str
    owner: str
    peer: str | None
    start: float
    stop: float | None = None
    released: bool = False  # otherwise its owner had gone by `stop`


@dataclass
class Record:
    """What happened on one path."""

    counts: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)
    holds: dict = field(default_factory=dict)
    leaks: Counter = field(default_factory=Counter)
    corruptions: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    spells: list = field(default_factory=list)
    patients: list = field(default_factory=list)
    used: Counter = field(default_factory=Counter)  # sessions, by the path that carried them
    prefixes: Counter = field(default_factory=Counter)
    counting: bool = False  # `prefixes` leaves out the checks before and after a run


def say(text):
    print(text, file=sys.stderr, flush=True)


class Call:
    """An order's replies. Each is `None` if the worker will never give it."""

    def __init__(self):
        loop, self.number = asyncio.get_running_loop(), next(_calls)
        self.started, self.ended = loop.create_future(), loop.create_future()

    def reply(self, message):
        starts = message is not None and message["event"] == "started"
        if not self.started.done():
            self.started.set_result(message if starts else None)
        if not starts and not self.ended.done():
            self.ended.set_result(message)

    @property
    def succeeded(self):
        ended = self.ended.result() if self.ended.done() else None
        return ended is not None and ended["error"] is None


class Member:
    """One incarnation of a worker. Nothing but `kill` and `stop` may end it."""

    def __init__(self, config, record, memory=None):
        self.config, self.endpoint, self.serving = config, None, False
        self.record = record
        self.memory = memory or Memory.create(config.pages)
        path = shared_path(self.memory.file.fileno())
        self.child = Child("tests.chaos.worker:main", config, path, verbose=config.verbose)
        self._calls = {}
        self._expected_status = None
        self._ready = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    @property
    def backlog(self):
        return len(self._calls)

    async def successor(self, **changes):
        """Start the next incarnation. It inherits the memory, which is slow to fault in."""
        await self.gone()
        return Member(replace(self.config, **changes), self.record, self.memory)

    async def started(self):
        await self._within("start", self._ready.wait())
        if not self.serving:
            raise WorkerError(f"{self.config.name} did not start")

    def order(self, order, **arguments):
        call = Call()
        if self.serving:
            self._calls[call.number] = call
            self.child.line.post(order=order, call=call.number, **arguments)
        else:
            call.reply(None)
        return call

    def cancel(self, call):
        if self.serving:
            self.child.line.post(order="cancel", call=call.number)

    async def ask(self, order, **arguments):
        if (reply := await self._within(order, self.order(order, **arguments).ended)) is None:
            raise WorkerError(f"{self.config.name} has gone")
        return reply

    def kill(self):
        self.serving, self._expected_status = False, -signal.SIGKILL
        self.child.signal(signal.SIGKILL)

    def stop(self, drain):
        self.serving, self._expected_status = False, 0
        self.child.line.post(order="stop", drain=drain)

    async def gone(self):
        await self._within("exit", asyncio.shield(self._life))

    async def _within(self, what, waiting):
        try:
            return await asyncio.wait_for(waiting, _PATIENCE)
        except TimeoutError:
            text = f"{self.config.name} hung: no {what} in {_PATIENCE:g} s"
            raise WorkerError(f"{text}\n{self.child.last_words()}") from None

    async def _live(self):
        try:
            async for message in self.child.line:
                self._note(message)
                if call := self._calls.get(number := message.get("call")):
                    call.reply(message)
                    if message["event"] != "started":
                        del self._calls[number]
            self.serving = False
            if (status := await self.child.exit_status()) != self._expected_status:
                self._fail(f"exited with status {status}\n{self.child.last_words()}")
            for hold in self.record.holds.values():
                if hold.owner == self.endpoint and hold.stop is None:
                    hold.stop = time.monotonic()
            everything = list(range(self.memory.pages))
            if spoiled := await asyncio.to_thread(self.memory.spoiled, everything):
                self._note({"event": "corrupt", "text": f"{len(spoiled)} pages changed by its end"})
        finally:
            self.serving = False
            self._ready.set()
            for call in self._calls.values():
                call.reply(None)
            self.child.close()

    def _note(self, message):
        record = self.record
        match message:
            case {"event": "ready", "endpoint": endpoint}:
                self.endpoint, self.serving = endpoint, True
                self._ready.set()
            case {"event": "ended", "kind": "receive", "error": None}:
                record.counts["transfers"] += 1
            case {"event": "ended", "error": str(error)}:
                record.errors[error] += 1
            case {"event": "tally", "counts": counts} if record.counting:
                record.prefixes.update(counts)
            case {"event": "held", "hold": hold, "kind": kind, "peer": peer, "at": at}:
                record.holds[hold] = Hold(kind, self.endpoint, peer, at)
            case {"event": "released", "hold": hold, "at": at}:
                record.holds[hold].stop, record.holds[hold].released = at, True
            case {"event": "settled", "bytes": size, "held": held} if size:
                record.leaks[self.endpoint] = max(record.leaks[self.endpoint], size)
                say("\n  ".join([f"LEAKED: {self.config.name} has {size} bytes out", *held]))
            case {"event": "corrupt", "text": text}:
                record.corruptions.append(text)
                say(f"CORRUPT: {self.config.name}: {text}")
            case {"event": "connected", "path": "nixl", "maybe_tier": True} if (
                name_of(self.config.path, self.config.device) == "cuda-ipc"
            ):
                pass  # a tier is on the host, so it cannot use that path
            case {"event": "connected", "path": path}:
                record.used[path] += 1
                if path != (wanted := name_of(self.config.path, self.config.device)):
                    self._fail(f"a session uses the path {path}, and not {wanted}")
            case {"event": "failure", "text": text}:
                self._fail(text)
            case {"event": "rotation" | "cancellation" as event}:
                record.counts[f"{event}s"] += 1

    def _fail(self, text):
        self.record.failures.append(f"{self.config.name}: {text}")
        say(f"FAILED: {self.record.failures[-1]}")
