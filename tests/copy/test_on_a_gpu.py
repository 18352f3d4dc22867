"""What only a real GPU can show: its streams, its graphs and its allocators."""

import asyncio
import os
import threading

import pytest
import torch

import akv
from tests.support import devices
from tests.support.caches import SCOPE, Kv
from tests.support.forks import run_forked
from tests.support.workers import Worker, options_for, until

pytestmark = pytest.mark.skipif(
    not devices.device().startswith("cuda"), reason="it needs --device cuda"
)

HALF_A_SECOND = 10**9  # of a GPU's cycles


async def test_a_send_follows_work_that_is_still_queued_on_the_callers_stream(start, path):
    prefill, decode = await start(path=path), await start(path=path)
    await decode.runtime.connect(prefill.runtime.endpoint)
    ticket, pages = prefill.ticket(), [0, 1, 2]
    prefill.kv.fill([3, 4, 5], ticket.tokens)
    for layer in prefill.kv.logical:  # loading a kernel would wait for the stream
        layer[:, 6:9] = layer[:, 3:6]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HALF_A_SECOND)
        for layer in prefill.kv.logical:
            layer[:, :3] = layer[:, 3:6]
        send = prefill.runtime.send(ticket, pages)
        assert not torch.cuda.current_stream().query(), "the call waited for the stream"
    await asyncio.gather(send, decode.receive(ticket))
    assert decode.holds(ticket)


async def test_a_receive_follows_work_that_still_uses_its_pages(start, path):
    prefill, decode = await start(path=path), await start(path=path)
    warm, ticket = prefill.ticket("warm"), prefill.ticket()
    await asyncio.gather(prefill.send(warm), decode.receive(warm))
    send = prefill.send(ticket, salt=1)
    decode.kv.storage[0].fill_(7)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(HALF_A_SECOND)
        decode.kv.storage[0].fill_(7)
        receive = decode.receive(ticket)
        assert not stream.query(), "the call waited for the stream"
    await asyncio.gather(send, receive)
    stream.synchronize()
    assert decode.holds(ticket, salt=1)


async def test_a_transfer_does_not_wait_for_work_that_is_queued_after_it(start, path):
    prefill, decode = await start(path=path), await start(path=path)
    warm, ticket = prefill.ticket("warm"), prefill.ticket()
    await asyncio.gather(prefill.send(warm), decode.receive(warm))
    torch.cuda._sleep(1)
    transfers = prefill.send(ticket, salt=1), decode.receive(ticket)
    torch.cuda._sleep(6 * HALF_A_SECOND)
    await asyncio.gather(*transfers)
    assert not torch.cuda.current_stream().query()
    assert decode.holds(ticket, salt=1)


async def test_a_graph_is_captured_while_pages_move(start, path, tmp_path):
    prefill, decode = await start(path=path, stores=[tmp_path]), await start(path=path)
    ticket, pages, prompt = prefill.ticket(), [0, 1, 2], akv.Prompt(range(16))
    prefill.kv.fill(pages, ticket.tokens)
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=devices.device())
    capturing, moved = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph):
            counter.add_(1)
            capturing.set()
            assert moved.wait(60)

    captured = asyncio.create_task(asyncio.to_thread(capture))
    try:
        await until(capturing.is_set)
        torch.cuda._sleep(HALF_A_SECOND // 5)  # so that a thread has to wait for an event
        await asyncio.gather(prefill.runtime.send(ticket, pages), decode.receive(ticket))
        await prefill.runtime.publish(prompt, pages[:2])
    finally:
        moved.set()
        await captured
    graph.replay()
    assert counter.item() == 1
    assert decode.holds(ticket)


@pytest.mark.parametrize("tokens", [20, 4000])
@pytest.mark.parametrize("on_host", ["sender", "receiver"])
async def test_a_peer_may_have_its_cache_on_the_host(start, path, on_host, tokens):
    shape, uses = {"pages": 512, "dim": 512}, ["tcp" if path == "plain" else "nixl"]
    workers = [await start(Kv(**shape, device=on), path=path, uses=uses) for on in ("cpu", None)]
    prefill, decode = workers if on_host == "sender" else reversed(workers)
    ticket = prefill.ticket(tokens=tokens)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
    assert decode.kv.written() == decode.kv.bytes_of(tokens)


def moves_pages_under(allocator, path):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator

    async def move():
        kvs = [Kv(pages=512, dim=512) for _ in range(2)]
        runtimes = [akv.Runtime(kv.cache, SCOPE, **options_for(path)) for kv in kvs]
        async with runtimes[0], runtimes[1]:
            prefill, decode = map(Worker, kvs, runtimes)
            ticket = prefill.ticket(tokens=4000)
            await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
            decode.assert_uses(path)
            assert decode.holds(ticket)

    asyncio.run(move())


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_cache_may_come_from_any_of_torchs_allocators(allocator, path):
    done = run_forked(moves_pages_under, allocator, path)
    assert done.returncode == 0, done.stderr
