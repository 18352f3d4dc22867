"""The sender's and the receiver's processes, as the command sees them."""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from akv.cli.bench.remote import WORKER, Remote, connect
from akv.cli.bench.workload import WrongBytesError
from akv.cli.children import Child, spawn, together


class Peer(NamedTuple):
    """A host that runs `akv bench --listen`."""

    address: str
    key: str | None
    insecure: bool


class Pair:
    def __init__(self, sender: Child, receiver: Child | Remote) -> None:
        self.sender, self.receiver = sender, receiver
        self.remote = isinstance(receiver, Remote)
        self.seeds = itertools.count()

    async def both(self, method: str, **arguments: Any) -> list[Any]:
        return await together(*(w.call(method, **arguments) for w in (self.sender, self.receiver)))

    @asynccontextmanager
    async def runtimes(self, link: str, size: int) -> AsyncIterator[str]:
        """Open a runtime on each side, and give the sender's endpoint."""
        source, _ = await self.both("open_runtime", link=link, fragment_bytes=size)
        yield source
        await self.both("close_runtime")

    @asynccontextmanager
    async def checked(self, name: str, size: int, total: int, seed: int) -> AsyncIterator[None]:
        """Draw fragments for the body to move, and check them afterwards."""
        await self.both("draw", fragment_bytes=size, total_bytes=total, seed=seed)
        yield
        await self.check(name, size)

    async def check(self, name: str, size: int, first: int | None = None) -> None:
        if not await self.receiver.call("check", first=first):
            raise WrongBytesError(f"{name} delivered wrong bytes at {size}-byte fragments")


@asynccontextmanager
async def on_this_host(module: str = WORKER, **setup: Any) -> AsyncIterator[Pair]:
    # It would override the choice of link, for every contender and without a word.
    env = {name: value for name, value in os.environ.items() if name != "UCX_TLS"}
    async with spawn("sender", module, env) as one, spawn("receiver", module, env) as other:
        await together(
            one.call("start", sends=True, **setup), other.call("start", sends=False, **setup)
        )
        yield Pair(one, other)


@asynccontextmanager
async def between_hosts(peer: Peer) -> AsyncIterator[Pair]:
    async with (
        connect(peer.address, peer.key, insecure=peer.insecure) as (remote, site),
        spawn("sender", WORKER, loopback=False) as sender,
    ):
        await sender.call("start", sends=True, site=site)
        yield Pair(sender, remote)
