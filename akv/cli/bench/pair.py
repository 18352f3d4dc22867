"""The sender's and the receiver's processes, as the command sees them."""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from akv.cli.bench.remote import PATIENCE, WORKER
from akv.cli.bench.workload import WrongBytesError, WrongPathError
from akv.cli.children import WorkerProcess, spawn, together
from akv.cli.hosts import Remote, Rendezvous, connect

_PATHS = {"local": "shared-slots", "tcp": "nixl", "network": "nixl", "plain": "tcp"}


class Pair:
    """Calls the sender and the receiver. A `link` is one of the keys of `_PATHS`."""

    def __init__(self, sender: WorkerProcess, receiver: WorkerProcess | Remote) -> None:
        self.sender, self.receiver = sender, receiver
        self.remote = isinstance(receiver, Remote)
        self.seeds = itertools.count()
        self._paths = _PATHS

    async def both(self, method: str, **arguments: Any) -> list[Any]:
        return await together(*(w.call(method, **arguments) for w in (self.sender, self.receiver)))

    async def start(self, **setup: Any) -> None:
        if setup.get("device") == "cuda":
            self._paths = _PATHS | {"local": "cuda-ipc"}
        await together(
            self.sender.call("start", sends=True, **setup),
            self.receiver.call("start", sends=False, **setup),
        )

    @asynccontextmanager
    async def runtimes(self, link: str, shape: int | str, **options: Any) -> AsyncIterator[str]:
        """Open a runtime on each side, and yield the sender's endpoint."""
        source, _ = await self.both("open_runtime", link=link, shape=shape, **options)
        yield source
        await self.both("close_runtime")

    async def open_sockets(self) -> None:
        """Join the two by bare ZeroMQ sockets, until their runtimes close."""
        await self.receiver.call("open_socket", address=await self.sender.call("open_socket"))

    async def path(self, link: str, peers: int = 1) -> str:
        """Return the path that `link` stands for, if every session of both sides has used it."""
        path = self._paths[link]
        for used in await self.both("paths"):
            if used != {path: peers}:
                raise WrongPathError(f"the {link} link is meant to use {path}, and used {used}")
        return path

    @asynccontextmanager
    async def checked(
        self, name: str, shape: int | str, total: int, seed: int
    ) -> AsyncIterator[int]:
        """Draw pages for the body to move, yield their size, and check the bytes afterwards."""
        yield (await self.both("draw", shape=shape, total_bytes=total, seed=seed))[0]
        await self.check(name, shape)

    async def check(self, name: str, shape: int | str, first: int | None = None) -> None:
        if not await self.receiver.call("check", first=first):
            pages = shape if isinstance(shape, str) else f"fragments of {shape} bytes"
            raise WrongBytesError(f"{name} delivered wrong bytes for {pages}")


@asynccontextmanager
async def on_this_host(module: str = WORKER, **setup: Any) -> AsyncIterator[Pair]:
    # UCX_TLS would silently override the choice of link, for every contender.
    env = {name: value for name, value in os.environ.items() if name != "UCX_TLS"}
    async with spawn("sender", module, env) as one, spawn("receiver", module, env) as other:
        await (pair := Pair(one, other)).start(**setup)
        yield pair


@asynccontextmanager
async def between_hosts(peer: Rendezvous) -> AsyncIterator[Pair]:
    async with (
        connect("bench", peer, PATIENCE) as (remote, site),
        spawn("sender", WORKER, loopback=False) as sender,
    ):
        await sender.call("start", sends=True, site=site)
        yield Pair(sender, remote)
