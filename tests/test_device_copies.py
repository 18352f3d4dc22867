"""Copies on a device, and the events that they wait for."""

import asyncio
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import akv
from akv.cache import device
from akv.planning.leg import SOURCE
from akv.planning.route import Route
from akv.runtime import assembly, prefixes
from akv.runtime.device_copying import DeviceCopier
from tests.support import devices
from tests.support.caches import Kv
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
    starts = np.array([tensors[number].data_ptr() + at for number, at in places])
    packed = torch.zeros(step + len(places) * width, dtype=torch.uint8, device=devices.device())
    packed = packed[step:]

    device.copy_fragments(starts, width, packed, gather=True)
    assert packed.tolist() == [byte for n, at in places for byte in hosts[n][at : at + width]]

    device.copy_fragments(starts, width, ~packed, gather=False)
    for number, at in places:
        hosts[number][at : at + width] ^= 0xFF
    assert [tensor.tolist() for tensor in tensors] == [host.tolist() for host in hosts]


def test_llama_70b_pages_are_gathered_by_one_kernel_in_words_of_eight_bytes():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.index_select:
                selected.append(args[0].dtype)
            return function(*args, **kwargs or {})

    kv, selected = Kv(pages=4, page_tokens=16, layers=80, heads=1, dim=64), []
    (leg,) = Route(kv.cache._layout, kv.cache._layout).legs
    (piece,) = leg.wanted((0, len(leg.pairs)), 0, 32, 32)
    copier = DeviceCopier(kv.cache, akv.Settings(staging_bytes=8 << 20, spare_bytes=0))
    with Watch():
        copier.gather(leg.rows(SOURCE, piece, np.array([3, 1])), 0)
    assert selected == [torch.int64]


SIDE = SimpleNamespace(device="cuda:1")


class LateEvents:
    """Stands in for CUDA's events. While `fired` is clear, none that is waited for completes."""

    def __init__(self, monkeypatch):
        self.fired, self.waiting = threading.Event(), set()
        self.fired.set()
        monkeypatch.setattr(assembly, "copier_for", DeviceCopier)
        monkeypatch.setattr(device.SideStreams, "completed", lambda _: device.completed_on(SIDE))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: self)

    def record(self, stream):
        assert stream is SIDE

    def synchronize(self):
        if not self.fired.is_set():
            self.waiting.add(threading.current_thread().name.partition("_")[0])
        assert self.fired.wait(30)


@pytest.mark.host_only
@pytest.mark.parametrize("copy", ["gather", "scatter"])
@pytest.mark.parametrize("ending", ["cancelled", "raises"])
async def test_pages_stay_leased_until_the_event_of_their_copy(
    start, gate, monkeypatch, copy, ending
):
    def copy_and_raise(*arguments, gather):
        device.copy_fragments(*arguments, gather=gather)
        if gather == (copy == "gather"):
            raise MemoryError("after a kernel was queued")

    events = LateEvents(monkeypatch)
    prefill, decode = [await start(path="plain", isolation="always") for _ in range(2)]
    if ending == "raises":
        monkeypatch.setattr("akv.runtime.device_copying.copy_fragments", copy_and_raise)
    ticket = prefill.ticket()
    gate.shut()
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
    seen = set(events.waiting), transfer.is_released(), worker.leased
    events.fired.set()
    assert seen == ({f"akv-{copy}"}, False, 3)
    await fails(akv.TransportError if ending == "raises" else akv.TransferCancelledError, transfer)
    await asyncio.gather(send.released(), receive.released())


async def test_stores_touch_no_page_until_the_engines_work_is_over(start, tmp_path, monkeypatch):
    fired = asyncio.Event()
    monkeypatch.setattr(prefixes, "mark", lambda _: fired.is_set)
    worker, prompt = await start(path="plain", stores=[tmp_path]), akv.Prompt(range(16))
    publish = worker.runtime.publish(prompt, [0, 1])
    await pause()
    assert files_of(tmp_path) == []
    worker.kv.fill([0, 1], 16)  # the work that was queued
    fired.set()
    await publish

    fired.clear()
    assert (await worker.runtime.fetch(prompt, [2, 3], timeout=0.1)).tokens == 0
    assert worker.kv.poisoned([2, 3])
    fetch = worker.runtime.fetch(prompt, [2, 3])
    fired.set()
    await fetch
    assert worker.kv.holds([2, 3], 16)


async def test_a_page_table_on_a_device_is_refused_and_not_waited_for(prefill):
    table = torch.tensor(
        [0, 1, 2], device="cuda" if prefill.kv.cache.device.type == "cuda" else "meta"
    )
    with pytest.raises(akv.PageError, match="must be on the host"):
        prefill.runtime.send(prefill.ticket(), table)


@pytest.mark.skipif(not devices.device().startswith("cuda"), reason="it needs --device cuda")
async def test_a_send_follows_work_that_is_still_queued_on_the_callers_stream(start, path):
    prefill, decode = await start(path=path), await start(path=path)
    await decode.runtime.connect(prefill.runtime.endpoint)
    ticket, pages = prefill.ticket(), [0, 1, 2]
    prefill.kv.fill([3, 4, 5], ticket.tokens)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # cycles: about half a second
        for layer in prefill.kv.logical:
            layer[:, :3] = layer[:, 3:6]
        send = prefill.runtime.send(ticket, pages)
        assert not torch.cuda.current_stream().query(), "the call waited for the stream"
    await asyncio.gather(send, decode.receive(ticket))
    assert decode.holds(ticket)
