"""A worker in a process of its own, with any number of transfers open."""

import asyncio
import os
import zlib
from collections.abc import Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from akv_nixl import topology, ucx
from tests.support.forks import preload
from tests.support.remote import SHAPE, Remote, child_serving

preload(__name__)

TOKEN_BYTES = 8 << 10  # in a cache of `SHAPE`
UNHURRIED = {"timeout": None, "claim_timeout": 600}  # for a send
# Registering the default 256 MiB of slots takes the emulator seconds, for each agent.
FEW_SLOTS = {"slot_bytes": 1 << 20, "staging_bytes": 8 << 20, "spare_bytes": 4 << 20}
_SCRIBBLE = -2


class Peer(Remote):
    """What runs in the child. Beside the calls of `Remote`, it has some that name a transfer."""

    def __init__(self):
        super().__init__()
        self._transfers = {}

    async def start(self, nearest=None, **options):
        """With `nearest`, it acts as if it had a GPU, and that port alone were near it."""
        if nearest:
            ucx.Ucx.gpu = Path("/nowhere")
            topology.nearest = lambda _, ports: [each for each in ports if each.name == nearest]
        return await super().start(**options)

    async def setenv(self, variables):
        os.environ.update(variables)
        return True

    async def send(self, ticket, **options):
        await super().send(ticket, **options)
        self._transfers[ticket] = self._transfer

    async def receive(self, ticket, **options):
        """Unlike that of `Remote`, this waits for no answer from the sender."""
        self._transfers[ticket] = self._transfer = self._worker.receive(ticket, **options)

    async def give_up(self, ticket):
        self._transfers[ticket].cancel()

    async def is_released(self, ticket):
        return self._transfers[ticket].is_released()

    async def outcome_of(self, ticket):
        """Wait for the release, and return the error if there is one."""
        transfer = self._transfers[ticket]
        await transfer.released()
        (outcome,) = await asyncio.gather(transfer, return_exceptions=True)
        return outcome if isinstance(outcome, Exception) else None

    async def kv(self, action, **arguments):
        """Call a method of its `Kv`."""
        return getattr(self._worker.kv, action)(**arguments)

    async def scribble(self, pages):
        """Fill pages, as their next owner would, with a value that no request has."""
        for layer in self._worker.kv.logical:
            layer[:, pages] = _SCRIBBLE

    async def count_scribbles(self):
        return sum(int((layer == _SCRIBBLE).sum()) for layer in self._worker.kv.logical)

    async def statistic(self, name):
        """Return one field of its runtime's statistics."""
        value = getattr(self._worker.runtime.statistics(), name)
        return dict(value) if isinstance(value, Mapping) else value


async def serve(sender, receiver, key, tokens=100):
    """Move a request from one `Peer` to another, and require its bytes to be right."""
    ticket, pages = sender.ticket(key, tokens), last_pages(tokens)
    salt = zlib.crc32(key.encode()) % 1000 + 1  # so that an earlier request's bytes would not pass
    await sender.call("send", ticket=ticket, pages=pages, salt=salt, **UNHURRIED)
    await receiver.call("receive", ticket=ticket, pages=pages, timeout=None)
    assert await receiver.call("outcome_of", ticket=ticket) is None
    assert await sender.call("outcome_of", ticket=ticket) is None
    assert await receiver.call("kv", action="holds", pages=pages, tokens=tokens, salt=salt)


def last_pages(tokens):
    """The pages that `serve` uses, which leave the first ones for a test's other request."""
    return list(range(SHAPE["pages"]))[::-1][: -(-tokens // SHAPE["page_tokens"])]


@asynccontextmanager
async def peer(path, shape=SHAPE, environment=None, own_namespace=False, **options):
    """With `own_namespace` it has a PID namespace, so that its peers cannot see it exit."""
    async with child_serving(Peer, own_namespace) as child:
        if not await child.call("setenv", variables=environment or {}):
            pytest.skip("this machine does not allow a PID namespace")
        child.endpoint, child.pid = await child.call("start", shape=shape, path=path, **options)
        yield child
