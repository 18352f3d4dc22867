"""What a runtime chooses for a cache on a GPU. Host memory stands in for the GPU's."""

import asyncio
import ctypes
import gc
from types import SimpleNamespace

import pytest
import torch

import akv
import akv_nixl
from akv.backends import Revocation, TransportSpec
from akv.cache.device import HOST, may_span_allocations
from akv.copy.device import DeviceCopier
from akv.copy.slots import DeviceSlots, HostSlots
from akv.runtime.peers import paths, service
from akv_nixl.agent import Agent
from akv_nixl.outlet import NixlOutlet
from tests.support.caches import Kv
from tests.support.gate import WITH_WRITER, Gate

pytestmark = pytest.mark.host_only

MiB, GPU = 1 << 20, torch.device("cuda")


@pytest.fixture
def allocated(gates, monkeypatch):
    """Has runtimes take their cache for a GPU's. Lists each allocation of slots on it."""
    allocated = []

    def build(transport, cache, settings, inner=service.Paths):
        on_gpu = SimpleNamespace(device=GPU, views=cache.views)
        return inner(transport._replace(memory="cuda"), on_gpu, settings)

    def allocate(count, size, cache):
        assert cache == GPU
        allocated.append(count * size)
        return HostSlots(count, size, HOST)

    monkeypatch.setattr(paths, "DeviceSlots", allocate)
    monkeypatch.setattr(service, "Paths", build)
    monkeypatch.setattr(paths, "copier_for", lambda *_: DeviceCopier(HOST, HOST))
    monkeypatch.setattr(
        "akv_nixl.transport.NixlOutlet", lambda *given, on_host: NixlOutlet(*given, on_host=False)
    )
    return allocated


@pytest.fixture
def registered(monkeypatch):
    """Returns how many agents have registered an address."""
    regions, create = [], Agent.create
    monkeypatch.setattr(Agent, "create", lambda *call: regions.extend(call[1]) or create(*call))
    return lambda address: sum(0 <= address - start < size for start, size in regions)


async def moves(prefill, decode, pages, key="req"):
    """Move every other page, so that no two ranges merge."""
    ticket, table = prefill.ticket(key, pages * prefill.kv.page_tokens), range(0, 2 * pages, 2)
    await asyncio.gather(prefill.send(ticket, table), decode.receive(ticket, table))
    return decode.kv.holds(table, ticket.tokens)


async def test_default_slots_take_half_a_gibibyte_and_a_peer_maps_only_its_own(start, allocated):
    await start(gate=Gate(with_writer=True))
    assert allocated == [128 * MiB, 128 * MiB, 256 * MiB]


async def test_small_ranges_are_staged_in_chunks_of_a_gpus_size(start, allocated):
    shape = {"pages": 1280, "page_tokens": 16, "layers": 8, "heads": 1, "dim": 64}  # 4 KiB ranges
    prefill, decode = [await start(Kv(**shape), uses=["nixl"]) for _ in range(2)]
    assert await moves(prefill, decode, 640)
    writes = prefill.gate.writes
    assert [(write.size, write.staged) for write in writes] == [(30 * MiB, True), (10 * MiB, True)]


async def test_large_ranges_move_in_place(start, allocated):
    shape = {"page_tokens": 16, "heads": 4, "dim": 128}  # 32 KiB ranges
    prefill, decode = [await start(Kv(**shape), uses=["nixl"]) for _ in range(2)]
    assert await moves(prefill, decode, 32)
    [write] = prefill.gate.writes
    assert (write.staged, write.lengths.tolist()) == (False, [32 << 10] * 128)


async def test_each_allocation_is_registered_once_for_each_direction_in_use(
    start, allocated, registered
):
    workers = [await start(uses=["nixl"]) for _ in range(4)]

    def counts():
        return [{registered(each.data_ptr()) for each in w.kv.storage} for w in workers]

    assert counts() == [{0}] * 4
    for prefill in workers[:2]:
        for number, decode in enumerate(workers[2:]):
            assert await moves(prefill, decode, 3, str(number))
    assert counts() == [{1}] * 4
    assert await moves(workers[3], workers[0], 3)
    assert counts() == [{2}, {1}, {1}, {2}]


async def test_peers_that_map_slots_have_no_page_registered(start, allocated, registered):
    workers = [await start(gate=Gate(with_writer=True)) for _ in range(2)]
    assert await moves(*workers, 3)
    for worker in workers:
        assert worker.paths == {WITH_WRITER}
        assert registered(worker.gate.regions[0].address) == 1
        assert not any(registered(each.data_ptr()) for each in worker.kv.storage)


async def test_a_reservation_is_never_registered(start, allocated, registered):
    memory, kv = akv.Reservation((4, 1 << 19), torch.int32), Kv()
    kv.cache = akv.Cache.from_tensors(memory, "page token")
    await kv.cache.grow(range(1))
    here = await start(kv, uses=["nixl"])
    await here.runtime.connect(here.runtime.endpoint)
    await kv.cache.grow(range(1, 2))
    memory.tensor(range(1)).fill_(7)
    ticket = here.ticket(tokens=1 << 19)
    await asyncio.gather(here.runtime.send(ticket, [0]), here.runtime.receive(ticket, [1]))
    assert (memory.tensor(range(1, 2)) == 7).all()
    assert (registered(memory.address), here.gate.revoked) == (0, {})
    assert {write.staged for write in here.gate.writes} == {True}


@pytest.mark.parametrize(
    ("backend", "expandable", "registrations"),
    [("native", False, 1), ("native", True, 0), ("cudaMallocAsync", False, 0)],
)
async def test_nor_is_a_cache_that_torch_may_have_made_of_several_allocations(
    start, allocated, registered, monkeypatch, backend, expandable, registrations
):
    kvs = Kv(), Kv()
    segments = [{"address": 4096, "total_size": 4096, "is_expandable": True}]  # another tensor's
    for tensor in (tensor for kv in kvs for tensor in kv.storage):
        place = {"address": tensor.data_ptr(), "total_size": tensor.nbytes}
        segments.append(place | {"is_expandable": expandable})

    def on_gpu(tensors):
        pretended = [SimpleNamespace(is_cuda=True, data_ptr=each.data_ptr) for each in tensors]
        return may_span_allocations(pretended)

    monkeypatch.setattr(paths, "may_span_allocations", on_gpu)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    assert await moves(*[await start(kv, uses=["nixl"]) for kv in kvs], 3)
    assert {registered(each.data_ptr()) for kv in kvs for each in kv.storage} == {registrations}


@pytest.mark.parametrize(
    ("memory", "tls", "names", "shared_slots"),
    [
        ("cuda", None, ["cuda-ipc", "nixl"], True),
        ("cuda", "rc,cuda", ["cuda-ipc", "nixl"], False),
        ("cuda", "tcp,cuda_copy", ["nixl"], False),
        ("cuda", "^cuda_ipc", ["nixl"], True),
        ("cpu", None, ["nixl"], True),
        ("cpu", "tcp,sm", ["nixl"], True),
        ("cpu", "^shm", ["nixl"], False),
    ],
)
def test_nixl_offers_the_paths_that_ucx_is_allowed(monkeypatch, memory, tls, names, shared_slots):
    if tls:
        monkeypatch.setenv("UCX_TLS", tls)
    transport = akv_nixl.create(TransportSpec("test", memory, 0, "127.0.0.1", False, {}))
    revocations = {"cuda-ipc": Revocation.WITH_WRITER, "nixl": Revocation.BY_CLOSING}
    offered = [(path.name, path.revocation) for path in transport.paths]
    assert offered == [(name, revocations[name]) for name in names]
    assert (transport.memory, transport.shared_slots) == (memory, shared_slots)


@pytest.mark.parametrize("tls", ["tcp", "rc,cuda_ipc", "^cuda", "^cuda_copy", None])
def test_a_setting_under_which_ucx_cannot_see_the_gpu_is_refused_at_the_start(monkeypatch, tls):
    if tls:
        monkeypatch.setenv("UCX_TLS", tls)
    options = {} if tls else {"engine_config": "TLS=tcp"}
    akv_nixl.create(TransportSpec("test", "cpu", 0, "127.0.0.1", False, options))
    with pytest.raises(ValueError, match="leaves out cuda_copy"):
        akv_nixl.create(TransportSpec("test", "cuda", 0, "127.0.0.1", False, options))


def test_slots_on_a_gpu_are_one_allocation_that_goes_with_them(monkeypatch):
    def allocate(address, size):
        if size.value > MiB:
            return 2  # CUDA_ERROR_OUT_OF_MEMORY
        memory = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(memory)
        live[ctypes.addressof(memory)] = memory
        return 0

    live = {}
    driver = SimpleNamespace(cuMemAlloc_v2=allocate, cuMemFree_v2=lambda at: live.pop(at.value))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    with pytest.raises(MemoryError, match="CUDA error 2"):
        DeviceSlots(2, MiB, HOST)
    slots = DeviceSlots(4, 4096, HOST)
    assert {address: len(memory) for address, memory in live.items()} == {slots.address: 16384}
    del slots
    gc.collect()
    assert not live
