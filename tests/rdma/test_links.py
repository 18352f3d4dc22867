"""A worker's RDMA port loses its carrier, and comes back.

Its own interface stays up. Soft-RoCE would otherwise fail its UD queue pair, and UCX then aborts.
"""

import asyncio
import subprocess
from contextlib import contextmanager

import pytest

from tests.rdma.peers import TOKEN_BYTES, UNHURRIED, serve
from tests.support.slowdown import EMULATED, SLOWDOWN
from tests.support.workers import until

pytestmark = pytest.mark.skipif(not EMULATED, reason="it takes down a port, so only in the guest")

TOKENS = 512
PAGES = list(range(32))
RECOVERY = 5 * SLOWDOWN


@contextmanager
def down(link):
    subprocess.run(["ip", "link", "set", link, "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", link, "up"], check=True)


def is_active(port):
    return "ACTIVE" in (port.folder / "state").read_text()


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_workers_outlive_a_port_that_goes_down_and_use_it_again(
    worker_apart, ports, wire, side
):
    """Each has one port. Both listen on the interface that stays up, so only their data is cut."""
    pair = [await worker_apart(environment={"UCX_NET_DEVICES": each.name}) for each in ports[:2]]
    sender, receiver = pair if side == "receiver" else pair[::-1]
    await serve(sender, receiver, "beforehand", TOKENS)

    try:
        with down("cable1"):
            await until(lambda: not is_active(ports[1]))
            ticket = sender.ticket("cut off", TOKENS)
            await sender.call("send", ticket=ticket, pages=PAGES, **UNHURRIED)
            await receiver.call("receive", ticket=ticket, pages=PAGES, timeout=SLOWDOWN)
            async with asyncio.timeout(RECOVERY):
                for worker in receiver, sender:
                    assert await worker.call("outcome_of", ticket=ticket) is not None
            await receiver.call("kv", action="poison", pages=PAGES)
    finally:
        await until(lambda: is_active(ports[1]))

    wire.restart()
    async with asyncio.timeout(4 * RECOVERY):
        await serve(sender, receiver, "afterwards", TOKENS)
    assert await receiver.call("kv", action="poisoned", pages=PAGES)
    wire.assert_rdma_carried(TOKENS * TOKEN_BYTES)
