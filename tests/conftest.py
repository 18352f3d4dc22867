import os
from contextlib import AsyncExitStack

import pytest

import akv
import akv_nixl
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate, GatedTransport
from tests.support.workers import PATHS, Worker

# These would override the path that a test chooses.
os.environ.pop("UCX_TLS", None)
os.environ.pop("UCX_NET_DEVICES", None)


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def gate(monkeypatch):
    """Sees and can stall the writes of every runtime that `start` makes."""
    gate, create = Gate(), akv_nixl.create
    monkeypatch.setattr(akv_nixl, "create", lambda spec: GatedTransport(create(spec), gate))
    return gate


@pytest.fixture
async def start(gate):
    """Starts workers. When the test is over, each must close with no lease left."""
    workers = []
    async with AsyncExitStack() as stack:

        async def start(kv=None, scope=SCOPE, listen="tcp://127.0.0.1:0", path="local", **settings):
            kv = kv or Kv()
            runtime = akv.Runtime(
                kv.cache,
                scope,
                listen=listen,
                settings=akv.Settings(**{"drain_timeout": 0, "fence_timeout": 20} | settings),
                transport_options=PATHS[path],
            )
            workers.append(Worker(kv, await stack.enter_async_context(runtime)))
            return workers[-1]

        yield start
        gate.open()
    assert [worker.leased for worker in workers] == [0] * len(workers)


@pytest.fixture
async def prefill(start):
    return await start()


@pytest.fixture
async def decode(start):
    return await start()
