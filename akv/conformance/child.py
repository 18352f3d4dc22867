"""A peer in a process of its own, which a test can freeze."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from akv.conformance.arena import CHANGED, LARGE
from akv.conformance.processes import START_LIMIT, die_with_parent, environment
from akv.conformance.rig import Rig, Subject

GRANTS = range(1, 10_000)  # more than a writer can use before it is frozen


class Talk:
    """Messages between the two processes. Standard output is the transport's to spoil."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.setblocking(False)

    def say(self, message: object = None) -> None:
        self.sock.send(msgspec.msgpack.encode(message))

    async def hear(self) -> Any:
        if not (message := await asyncio.get_running_loop().sock_recv(self.sock, 1 << 18)):
            raise AssertionError("the other process has ended: see its standard error")
        return msgspec.msgpack.decode(message)


class Child:
    """Starts on first use, and serves one test after another because starting is slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @asynccontextmanager
    async def playing(self, role: str, rig: Rig) -> AsyncIterator[None]:
        self._rig = rig
        try:
            if self._process is None:
                self._spawn()
                await asyncio.wait_for(self._talk.hear(), START_LIMIT)
            self._talk.say([role, asdict(rig.subject)])
            yield
            await self.ask("close its transport")
        except BaseException:
            self.end()
            raise

    async def ask(self, what: str, message: object = None) -> Any:
        """Have the child take the next step of its role."""
        self._talk.say(message)
        return await self._rig.within(f"the child to {what}", self._talk.hear())

    async def freeze(self) -> None:
        assert self._process is not None
        pid, flags = self._process.pid, os.WSTOPPED | os.WNOHANG
        self._process.send_signal(signal.SIGSTOP)
        await self._rig.until("the child to stop", lambda: os.waitid(os.P_PID, pid, flags))

    def thaw(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGCONT)

    def end(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._talk.sock.close()
            self._process = None

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._talk = Talk(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import main; main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment(),
            )


def main(descriptor: int) -> None:
    die_with_parent()
    asyncio.run(_serve(Talk(socket.socket(fileno=descriptor))))


async def _serve(talk: Talk) -> None:
    talk.say()
    while True:
        role, subject = await talk.hear()
        async with Rig(Subject(**subject)) as rig:
            await {"writer": _write, "receiver": _receive}[role](rig, talk)
            await talk.hear()
        talk.say()


async def _write(rig: Rig, talk: Talk) -> None:
    """Write without a pause, so that more is to come wherever the freeze falls."""
    metadata, base = await talk.hear()
    side = await rig.side(LARGE, source=True)
    outlet = await rig.outlet(side)
    connection = await rig.connect(outlet, metadata)
    ranges = side.arena.whole().ranges(side.arena.base, base)

    async def flood() -> None:
        for grant in GRANTS:
            await (await connection.submit(grant, ranges)).done()
            await asyncio.sleep(0)

    talk.say()
    flooding = rig.spawn(flood())
    await talk.hear()
    await asyncio.wait([flooding], timeout=rig.subject.quiet)
    await rig.cancel_tasks()
    await rig.close_outlet(outlet)
    talk.say()


async def _receive(rig: Rig, talk: Talk) -> None:
    await talk.hear()
    side = await rig.side(LARGE, source=False)
    door = await rig.inlet(side)
    door.inlet.allow(GRANTS[0], lambda: side.arena.whole().spans(side.arena.base))
    door.expect(2)
    talk.say([door.inlet.metadata, side.arena.base])
    await talk.hear()
    await rig.settle()
    talk.say(int(np.count_nonzero(side.arena.bytes == CHANGED)))
