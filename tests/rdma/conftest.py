"""Fixtures for tests over verbs. `make test-rdma` runs these tests, and `make test` does not.

Every test fails unless an RDMA port has received something during it, and TCP has carried little.
A test that means to move nothing over RDMA says so with `@pytest.mark.without_rdma`. A test that
knows how much it has moved also calls `wire.assert_rdma_carried(size)`.

A time limit is written for a real machine, and multiplied by `tests.support.slowdown.SLOWDOWN`.
"""

from contextlib import AsyncExitStack

import pytest

from tests.rdma.peers import FEW_SLOTS, peer
from tests.rdma.ports import active_ports
from tests.rdma.wire import Wire
from tests.support import forks
from tests.support.caches import Kv
from tests.support.remote import SHAPE
from tests.support.slowdown import SLOWDOWN

forks.preload("tests.support.bare_nixl", "akv.conformance.child")
forks.start_as_a_copy()

_WIRE = pytest.StashKey[Wire]()


def pytest_configure(config):
    config.addinivalue_line("markers", "without_rdma: the test need not move anything over RDMA")


def pytest_itemcollected(item):
    if not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(max(120, 40 * SLOWDOWN)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if not item.get_closest_marker("without_rdma"):
        item.stash[_WIRE].assert_rdma_carried()
    return result


@pytest.fixture(scope="session")
def ports():
    """The active `Port`s. The guest has rxe0:1 and rxe1:1, which reach each other."""
    if not (found := active_ports()):
        pytest.exit("This host has no active RDMA port. `make test-rdma` brings a guest that has.")
    if found[0].address is None:
        pytest.exit(f"Neither {found[0].name} nor this host has an IPv4 address beyond loopback.")
    return found


@pytest.fixture(scope="session")
def port(ports):
    """The first of them."""
    return ports[0]


@pytest.fixture(autouse=True)
def wire(request, ports):
    """A `Wire` that counts from the start of the test."""
    request.node.stash[_WIRE] = Wire(ports)
    return Wire(ports)  # the test may restart its own


@pytest.fixture
def listening(port):
    """The arguments of a runtime at the port's address, which admits only peers at that address."""
    return {"listen": f"tcp://{port.address}:0", "peers": [port.address], "insecure": True}


@pytest.fixture
def worker_here(start, listening):
    """Starts a `Worker` in this process, as `start` does, that must use the nixl path.

    Its `path` is "verbs" for verbs alone, "tcp" for NIXL over TCP, or "local" for akv's defaults.
    Other arguments are the runtime's, or its settings. It has `FEW_SLOTS` by default.
    """

    async def worker_here(path="verbs", shape=SHAPE, **options):
        return await start(Kv(**shape), path=path, uses=["nixl"], **listening | FEW_SLOTS | options)

    return worker_here


@pytest.fixture
async def worker_apart(listening):
    """Starts a worker in a process of its own, and returns a `tests.support.remote.Child`.

    It takes the arguments of `worker_here`, and variables as `environment`. Its `call` reaches the
    methods of `tests.rdma.peers.Peer`. Its timeouts are akv's defaults. A test that freezes it must
    thaw or kill it.
    """
    async with AsyncExitStack() as stack:

        async def worker_apart(path="verbs", **options):
            return await stack.enter_async_context(peer(path, **listening | FEW_SLOTS | options))

        yield worker_apart
