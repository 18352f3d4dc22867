"""Copies on a device, and the events that they wait for."""

import asyncio
import itertools
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import akv
from akv.backends import Block
from akv.cache import device
from akv.cache.device import wait_for
from akv.copy.device import DeviceCopier, copy_block
from akv.planning.group_plan import SOURCE
from akv.planning.peer_plan import PeerPlan
from akv.prefix import job
from akv.runtime.peers import admission, paths
from tests.support import devices
from tests.support.caches import Kv
from tests.support.cuda_driver import Work
from tests.support.stores import files_of
from tests.support.workers import fails, pause, until


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("step", [1, 2, 4, 24, 512])
def test_fragments_of_several_tensors_move_whatever_their_alignment(step, deterministic, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    rng, width = np.random.default_rng(step), 3 * step
    hosts = [rng.integers(256, size=40 * step, dtype=np.uint8) for _ in range(3)]
    tensors = [torch.tensor(host, device=devices.device()) for host in hosts]
    places = [(number, at * step) for number in (2, 0, 1) for at in (31, 1, 9, 4)]
    bases = np.array([tensors[number].data_ptr() for number, _ in places[::4]])
    block = Block(bases, np.array([at for _, at in places[:4]]), width)
    packed = torch.zeros(step + len(places) * width, dtype=torch.uint8, device=devices.device())
    packed = packed[step:]

    copy_block(block, packed, gather=True)
    assert packed.tolist() == [byte for n, at in places for byte in hosts[n][at : at + width]]

    copy_block(block, ~packed, gather=False)
    for number, at in places:
        hosts[number][at : at + width] ^= 0xFF
    assert [tensor.tolist() for tensor in tensors] == [host.tolist() for host in hosts]


@pytest.mark.parametrize(("width", "step"), [(8, 8), (16, 8), (24, 12)])
@pytest.mark.parametrize(("buffers", "fragments"), [(1, 20_000), (5, 4000)])
def test_too_many_fragments_to_list_on_the_host_move_too(buffers, fragments, width, step):
    rng, pitch = np.random.default_rng(0), width + step
    host = rng.integers(256, size=(buffers, (fragments + 9) * pitch), dtype=np.uint8)
    tensor, order = torch.tensor(host, device=devices.device()), rng.permutation(buffers)
    offsets = rng.choice(fragments + 9, fragments, replace=False) * pitch
    block = Block(tensor.data_ptr() + order * host.shape[1], offsets, width)
    places = order[:, None], (offsets[:, None] + np.arange(width)).ravel()
    packed = torch.zeros(block.size, dtype=torch.uint8, device=devices.device())

    copy_block(block, packed, gather=True)
    assert np.array_equal(packed.cpu().numpy(), host[places].ravel())

    copy_block(block, ~packed, gather=False)
    host[places] ^= 0xFF
    assert np.array_equal(tensor.cpu().numpy(), host)


def test_llama_70b_pages_are_gathered_by_one_kernel_in_words_of_eight_bytes():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.index_select:
                selected.append(args[0].dtype)
            return function(*args, **kwargs or {})

    kv, selected = Kv(pages=4, page_tokens=16, layers=80, heads=1, dim=64), []
    (group_plan,) = (plan := PeerPlan(kv.cache.internals.layout, kv.cache.internals.layout)).groups
    (tile,) = group_plan.wanted((0, len(group_plan.pairs)), 0, 32, 32)
    copy = plan.describe(SOURCE, [tile], [np.array([3, 1])])
    slot = torch.empty(copy.size, dtype=torch.uint8, device=kv.cache.device)
    with Watch():
        DeviceCopier(slot.device, slot.device).gather(copy.packed(0, copy.size, slot.data_ptr()))
    assert selected == [torch.int64]


SIDE = SimpleNamespace(device="cuda:1")


class LateEvents:
    """Stands in for CUDA's events. While `fired` is clear, none that is waited for completes.

    Args:
        failing: The call that then fails, if any: "record" or "synchronize".
    """

    def __init__(self, monkeypatch, failing=None):
        self.fired, self.waiting, self.failing = threading.Event(), set(), failing
        self.fired.set()
        monkeypatch.setattr(paths, "copier_for", DeviceCopier)
        monkeypatch.setattr("akv.cache.retries.pauses", lambda: itertools.repeat(0.02))
        monkeypatch.setattr(device.SideStreams, "completed", lambda _: device.completed_on(SIDE))
        monkeypatch.setattr(device, "beside_captures", nullcontext)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: Event(self))

    def meet(self, call):
        if not self.fired.is_set() and call == (self.failing or "synchronize"):
            self.waiting.add(threading.current_thread().name)
            if self.failing:
                raise RuntimeError("CUDA error: unspecified launch failure")
            assert self.fired.wait(30)


class Event:
    """As CUDA's does, a wait covers only the work before the last `record` that succeeded."""

    def __init__(self, events):
        self.events, self.records = events, 0

    def record(self, stream):
        assert stream is SIDE
        if self.records:  # the first comes before any work
            self.events.meet("record")
        self.records += 1

    def synchronize(self):
        if self.records > 1:
            self.events.meet("synchronize")


@pytest.mark.host_only
@pytest.mark.parametrize("copy", ["gather", "scatter"])
@pytest.mark.parametrize(
    ("ending", "failing"),
    [
        ("cancelled", None),
        ("raises", None),
        ("cancelled", "record"),
        ("cancelled", "synchronize"),
        ("succeeds", "record"),
        ("succeeds", "synchronize"),
    ],
)
async def test_pages_stay_leased_until_the_event_of_their_copy(
    start, gate, monkeypatch, copy, ending, failing
):
    def copy_and_raise(*arguments, gather):
        copy_block(*arguments, gather=gather)
        if gather == (copy == "gather"):
            raise MemoryError("after a kernel was queued")

    events, hasty = LateEvents(monkeypatch, failing), {"fence_timeout": 0.05}
    gate.slots_only = True
    prefill, decode = [await start(path="plain", **hasty) for _ in range(2)]
    if ending == "raises":
        monkeypatch.setattr("akv.copy.device.copy_block", copy_and_raise)
    ticket = prefill.ticket()
    gate.shut()
    if copy == "gather":
        events.fired.clear()
    send, receive = prefill.send(ticket), decode.receive(ticket)
    if copy == "scatter":
        await gate.reached.wait()
    events.fired.clear()
    gate.open()
    await until(lambda: events.waiting)
    worker, transfer = (prefill, send) if copy == "gather" else (decode, receive)
    if ending == "cancelled":
        transfer.cancel()
    await pause()
    seen = set(events.waiting), transfer.done(), transfer.is_released(), worker.leased
    events.fired.set()
    thread = "akv-tcp-send" if copy == "gather" else "akv-tcp-receive"
    assert seen == ({thread}, ending == "cancelled", False, 3)
    if ending == "succeeds":
        await asyncio.gather(send, receive)
        assert decode.holds(ticket)
    else:
        error = akv.TransportError if ending == "raises" else akv.TransferCancelledError
        await fails(error, transfer)
    await asyncio.gather(send.released(), receive.released())


@pytest.fixture
def work(monkeypatch):
    """Returns work that only the next call of a runtime finds queued on its stream."""
    made, queued = [], []

    def work(stream="the engine's"):
        made.append(Work(stream))
        queued.append(made[-1].mark)
        return made[-1]

    for module in admission, job:
        monkeypatch.setattr(module, "mark", lambda _: queued.pop() if queued else None)
    yield work
    for each in made:
        each.end()


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_no_page_is_touched_until_the_engines_work_is_over(start, path, work, side):
    prefill, decode = await start(path=path), await start(path=path)
    ticket, pages = prefill.ticket(), [0, 1, 2]
    await decode.runtime.connect(prefill.runtime.endpoint)
    queued = work() if side == "sender" else None
    send = prefill.runtime.send(ticket, pages)
    queued = queued or work()
    receive = decode.receive(ticket)
    await until(lambda: queued.waiter)
    await pause()
    assert (prefill.gate.writes, decode.kv.written()) == ([], 0)
    assert queued.queries == 1, "the loop polls the event"
    assert queued.waiter is not threading.current_thread()
    prefill.kv.fill(pages, ticket.tokens)
    queued.end()
    await asyncio.gather(send, receive)
    assert decode.holds(ticket)


@pytest.mark.parametrize("call", ["query", "wait"])
@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_a_failed_wait_fails_its_request_and_moves_nothing(start, path, work, side, call):
    prefill, decode = await start(path=path), await start(path=path)
    await decode.runtime.connect(prefill.runtime.endpoint)
    ticket, calls = prefill.ticket(), [prefill.send, decode.receive]
    healthy = calls.pop(side == "sender")(ticket)
    work().end(failing=call)
    failed = calls[0](ticket)
    await fails(akv.TransportError, failed, "could not be awaited: RuntimeError: CUDA error")
    await failed.released()
    await pause()
    assert (prefill.gate.writes, decode.kv.written()) == ([], 0)
    healthy.cancel()
    await healthy.released()
    ticket = prefill.ticket("next")
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)


@pytest.mark.parametrize("kind", ["send", "receive"])
async def test_an_event_that_cannot_be_recorded_starts_nothing(prefill, monkeypatch, kind):
    def mark(_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(admission, "mark", mark)
    with pytest.raises(RuntimeError, match="CUDA error"):
        getattr(prefill, kind)(prefill.ticket())
    assert (prefill.leased, prefill.runtime.statistics().open_transfers) == (0, 0)


async def test_one_streams_work_holds_up_no_request_of_another(prefill, decode, work):
    slow, quick = prefill.ticket("slow"), prefill.ticket("quick")
    stuck = work("one")
    transfers = prefill.send(slow, [0, 1, 2]), decode.receive(slow, [0, 1, 2])
    await until(lambda: stuck.waiter)
    brief = work("another")
    send = prefill.send(quick, [3, 4, 5], salt=1)
    await until(lambda: brief.waiter)
    brief.end()
    await asyncio.gather(send, decode.receive(quick, [3, 4, 5]))
    assert decode.kv.holds([3, 4, 5], 20, salt=1)
    assert decode.kv.poisoned([0, 1, 2])
    stuck.end()
    await asyncio.gather(*transfers)


async def test_one_thread_at_a_time_waits_for_a_stream():
    queued = [Work("one") for _ in range(50)]
    waits = asyncio.gather(*(wait_for(each.mark) for each in queued))
    await until(lambda: queued[0].waiter)
    await pause()
    waiting = [each for each in queued if each.waiter]
    for each in queued:
        each.end()
    await waits
    assert waiting == queued[:1]


async def test_stores_touch_no_page_until_the_engines_work_is_over(start, tmp_path, work):
    worker, prompt = await start(path="plain", stores=[tmp_path]), akv.Prompt(range(16))
    queued = work()
    publish = worker.runtime.publish(prompt, [0, 1])
    await pause()
    assert files_of(tmp_path) == []
    worker.kv.fill([0, 1], 16)  # the work that was queued
    queued.end()
    await publish

    work()
    assert (await worker.runtime.fetch(prompt, [2, 3], timeout=0.1)).tokens == 0
    work("another").end(failing="wait")
    await fails(akv.TransportError, failed := worker.runtime.fetch(prompt, [2, 3]), "CUDA error")
    await failed.released()
    assert worker.kv.poisoned([2, 3])
    queued = work("a third")
    fetch = worker.runtime.fetch(prompt, [2, 3])
    queued.end()
    await fetch
    assert worker.kv.holds([2, 3], 16)


async def test_a_page_table_on_a_device_is_refused_and_not_waited_for(prefill):
    table = torch.tensor(
        [0, 1, 2], device="cuda" if prefill.kv.cache.device.type == "cuda" else "meta"
    )
    with pytest.raises(akv.PageError, match="must be on the host"):
        prefill.runtime.send(prefill.ticket(), table)
