"""Runtimes for tests, over real sockets and real transports."""

import asyncio
import os
from dataclasses import dataclass

import pytest

import akv
from tests.support.caches import Kv, scattered
from tests.support.devices import device, on_host
from tests.support.ports import free_ports

PATHS = {
    "local": {},  # the default within a host: shared slots, or CUDA IPC on a GPU
    "tcp": {"transport_options": {"engine_config": "TLS=tcp"}},  # NIXL, over TCP
    "plain": {"transport": "tcp"},
}

# NIXL over verbs alone, for `tests/rdma`. The runtime must listen beyond loopback.
_VERBS = {"transport_options": {"engine_config": "TLS=rc"}}

# Nothing is revoked unless a test asks for it.
PATIENT = {"drain_timeout": 0, "fence_timeout": 20, "rotation_timeout": 20}


def options_for(path):
    """Return a runtime's arguments for a key of `PATHS`, or for "verbs".

    On a device, "tcp" and "verbs" hold for the whole process.
    """
    if path in ("tcp", "verbs") and not on_host():  # a value in `engine_config` can have no comma
        os.environ["UCX_TLS"] = {"tcp": "tcp,cuda_copy", "verbs": "rc,cuda_copy"}[path]
    return _VERBS if path == "verbs" else PATHS[path]


def name_of(path):
    """Return what a runtime calls a key of `PATHS`."""
    local = "shared-slots" if device().startswith("cpu") else "cuda-ipc"
    return {"local": local, "tcp": "nixl", "verbs": "nixl", "plain": "tcp"}[path]


@dataclass
class Worker:
    kv: Kv
    runtime: akv.Runtime
    gate: object = None

    @property
    def paths(self):
        """The names of the paths that its sessions use now."""
        return set(self.runtime.statistics().paths)

    def assert_uses(self, path):
        """It has a session, and all that it has use this key of `PATHS`."""
        assert self.paths == {name_of(path)}, f"{self.paths} is not the path {path!r}"

    @property
    def leased(self):
        return self.kv.cache.leased_pages

    def ticket(self, key="req", tokens=20, **fields):
        return akv.Ticket(key, source=self.runtime.endpoint, tokens=tokens, **fields)

    def send(self, ticket, pages=None, salt=0, **options):
        pages = scattered(self.kv, ticket.tokens, seed=1) if pages is None else pages
        self.kv.fill(pages, ticket.tokens, salt)
        return self.runtime.send(ticket, pages, **options)

    def receive(self, ticket, pages=None, **options):
        return self.runtime.receive(
            ticket, self.table(ticket) if pages is None else pages, **options
        )

    def table(self, ticket):
        """The pages that `receive` uses unless it is given others."""
        return scattered(self.kv, ticket.tokens, seed=2)

    def holds(self, ticket, **options):
        return self.kv.holds(self.table(ticket), ticket.tokens, **options)


def free_address():
    return f"tcp://127.0.0.1:{free_ports(1)[0]}"


async def round_trip(receiver, sender):
    """Return once each has acted on all that the other has said: messages keep their order."""
    await receiver.runtime.connect(sender.runtime.endpoint)


async def until(condition):
    """For the few conditions that have nothing to await. The test's timeout bounds it."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


async def pause():
    """For a test that something does not happen. A slow machine cannot make that one fail."""
    await asyncio.sleep(0.3)


async def fails(kind, transfer, match=None):
    with pytest.raises(kind, match=match):
        await transfer


async def fails_and_is_released(kind, transfer, match=None):
    """For a failure with no write under way. Its release must not wait for `fence_timeout`.

    It may trail the outcome, because a copy thread may have to give up a grant that went with the
    receive's claim.
    """
    await fails(kind, transfer, match)
    async with asyncio.timeout(PATIENT["fence_timeout"] / 2):
        await transfer.released()


async def stall(sender, receiver, key="req", attempt=0, source=None, salt=0, tokens=20, **options):
    """Return a send and its receive, once their write waits at the sender's gate."""
    ticket = sender.ticket(key, tokens, attempt=attempt)
    sender.gate.shut()
    transfers = sender.send(ticket, source, salt), receiver.receive(ticket, **options)
    await until(lambda: sender.gate.reached.is_set() or transfers[1].done())
    assert sender.gate.reached.is_set(), "the receive ended before its write"
    return transfers
