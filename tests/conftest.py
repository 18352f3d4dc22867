import gc
import os
import signal
import threading
from contextlib import AsyncExitStack

import pytest
import torch

import akv
from akv.cache.device import StreamMark
from akv.runtime.control import keys
from akv.runtime.peers import admission
from akv.trust import TrustedPeers
from tests.support import devices, stores
from tests.support.caches import SCOPE, Kv
from tests.support.gate import WITH_WRITER, Gate, install
from tests.support.sysfs import Sysfs
from tests.support.workers import PATHS, PATIENT, Worker, name_of, options_for

# These would override the path that a test chooses.
os.environ.pop("UCX_TLS", None)
os.environ.pop("UCX_NET_DEVICES", None)

# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' caches are, such as cuda")


def pytest_configure(config):
    os.environ[devices.VARIABLE] = name = config.getoption("device")
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise pytest.UsageError(f"--device {name}: torch cannot use it: {error}") from None


def pytest_collection_modifyitems(items):
    """Start the long tests first, so that none runs alone at the end."""
    long = (
        "simulation",
        "demo",
        "examples",
        "chaos",
        "fuzz",
        "bench",
        "benchmarks",
        "soak",
        "operating",
    )
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in long)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    os.environ.pop("UCX_TLS", None)  # see `options_for`
    if item.get_closest_marker("host_only") and not devices.on_host():
        pytest.skip("it rests on host memory")


@pytest.fixture
def no_collections():
    """For a test that counts the process's calls, descriptors or memory, which finalizers alter."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def gates(monkeypatch):
    """The last is for the next runtime."""
    gates = [Gate()]
    install(lambda: gates[-1], monkeypatch.setattr)
    return gates


@pytest.fixture
def gate(gates):
    """Sees and can stall the writes of every runtime that has no gate of its own."""
    return gates[0]


@pytest.fixture
async def start(gates):
    """Starts workers. When the test is over, each must close with no lease left.

    Its sessions and writes must also have used `path`, or else the paths that `uses` names.
    """
    workers, expected = [], []
    async with AsyncExitStack() as stack:

        async def start(kv=None, scope=SCOPE, path="local", gate=None, uses=None, **options):
            kv, names = kv or Kv(), akv.Settings.__dataclass_fields__
            settings = {name: options.pop(name) for name in list(options) if name in names}
            if path == "plain" and not devices.on_host() and settings.get("staging_bytes") == 0:
                pytest.skip("the plain transport reaches a device only through slots")
            gates.append(gate or gates[0])
            try:
                settings = akv.Settings(**PATIENT | settings)
                runtime = akv.Runtime(
                    kv.cache, scope, settings=settings, **options_for(path) | options
                )
            finally:
                gate = gates.pop()
            workers.append(Worker(kv, await stack.enter_async_context(runtime), gate))
            expected.append(set(uses or [WITH_WRITER if gate.with_writer else name_of(path)]))
            return workers[-1]

        yield start
        for worker in workers:
            worker.gate.open()
        used = [worker.paths for worker in workers]
    assert [worker.leased for worker in workers] == [0] * len(workers)
    by_gate = {}
    for worker, paths, names in zip(workers, used, expected, strict=True):
        assert paths <= names, "a session used a path that the test did not ask for"
        by_gate.setdefault(worker.gate, set()).update(names)
    for gate, names in by_gate.items():  # this sees the sessions that have closed, too
        assert {write.path for write in gate.writes} <= names, "a write took another path"


@pytest.fixture
async def prefill(start):
    return await start()


@pytest.fixture
async def decode(start):
    return await start()


@pytest.fixture
def pair(start):
    """Starts a sender and a receiver that are alike. Only "tcp" exposes pages to a late writer."""

    async def pair(path, shape=None, **options):
        return [await start(Kv(**shape or {}), path=path, **options) for _ in range(2)]

    return pair


@pytest.fixture
def marks(monkeypatch):
    """Every call that gives a runtime pages finds work queued on the device, and adds its event.

    Set an event to end that work.
    """
    events = []

    def mark(_):
        events.append(event := threading.Event())
        return StreamMark(stream=event, fired=event.is_set, wait=event.wait)

    monkeypatch.setattr(admission, "mark", mark)
    yield events
    for event in events:
        event.set()


@pytest.fixture
def key(tmp_path):
    """Returns the file and the public key of the named secret."""

    def key(name):
        if not (path := tmp_path / name).exists():
            keys.generate(path)
        return path, repr(keys.Keys(path, TrustedPeers()).own[0])

    return key


@pytest.fixture
def sysfs(monkeypatch, tmp_path_factory):
    return Sysfs(tmp_path_factory.mktemp("sys"), monkeypatch)


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    return stores.install(monkeypatch, tmp_path)


@pytest.fixture
def store(faulty):
    store = faulty()
    yield store
    store.resume()
