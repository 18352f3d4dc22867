"""The `turns` part: the longest turn of a worker's loop under each kind of load, in CPU time.

The worker's peer runs on another thread, whose time does not count. The garbage collector is off
while a load runs, because a full collection's time depends on the host's heap and not on akv.
"""

import asyncio
import gc
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

import akv
from akv.cli.bench.side import SCOPE
from akv.cli.terminal import progress

T = TypeVar("T")
_Watch = Callable[[str], AbstractAsyncContextManager[None]]

LIMIT_MS = 20
_CALLS_PER_TURN = 20  # a caller's own turn is as long as the calls that it makes in it


def _cache_of(pages: int, page_tokens: int) -> akv.Cache:
    return akv.Cache.from_tensors([torch.ones(pages, page_tokens, 2)], "page token dim")


@asynccontextmanager
async def _pair(
    pages: int, page_tokens: int = 1
) -> AsyncIterator[tuple[akv.Runtime, akv.BlockingRuntime]]:
    options: dict[str, Any] = {"settings": akv.Settings(drain_timeout=0, fence_timeout=0.1)}
    with akv.BlockingRuntime(_cache_of(pages, page_tokens), SCOPE, **options) as peer:
        async with akv.Runtime(_cache_of(pages, page_tokens), SCOPE, **options) as here:
            yield here, peer


@asynccontextmanager
async def watched(figures: dict[str, float], name: str) -> AsyncIterator[None]:
    """Record in `figures[name]` the longest turn of the loop while the body runs."""

    async def watch() -> None:
        while True:
            began = time.thread_time()
            await asyncio.sleep(0)
            figures[name] = max(figures.get(name, 0), 1e3 * (time.thread_time() - began))
            time.sleep(0)  # noqa: ASYNC251 (lets the peer's thread have the GIL)

    gc.disable()
    watcher = asyncio.create_task(watch())
    try:
        await asyncio.sleep(0)
        yield
        await asyncio.sleep(0.001)
    finally:
        watcher.cancel()
        gc.enable()


async def _paced(call: Callable[[int], T], count: int, per_turn: int = _CALLS_PER_TURN) -> list[T]:
    results = []
    for number in range(count):
        results.append(call(number))
        if number % per_turn == 0:
            await asyncio.sleep(0)
    return results


async def _outcomes(transfers: Iterable[akv.Transfer], expected: type = akv.Result) -> None:
    outcome: object
    for transfer in transfers:
        try:
            outcome = await transfer
        except akv.AkvError as error:
            outcome = error
        assert isinstance(outcome, expected), outcome


def _ticket(sender: akv.Runtime | akv.BlockingRuntime, number: int, tokens: int = 1) -> akv.Ticket:
    return akv.Ticket(str(number), source=sender.sources, tokens=tokens)


async def _open_there(
    peer: akv.BlockingRuntime, call: Callable[[akv.Runtime, int], Any], count: int
) -> None:
    """Make the peer's calls, and return once the other side has heard of them."""

    async def calls(runtime: akv.Runtime) -> None:
        transfers = await _paced(partial(call, runtime), count)
        await runtime.connect(transfers[0].ticket.source)

    await asyncio.to_thread(peer.run, calls)


async def _payloads(watch: _Watch, count: int) -> None:
    aux = bytes(1_000_000)
    async with _pair(count) as (here, peer):
        await _open_there(peer, lambda there, n: there.receive(_ticket(here, n), [n]), count)
        async with watch(f"Sending {count:,} payloads of 1 MB"):
            await _outcomes(
                await _paced(lambda n: here.send(_ticket(here, n), [n], aux=aux), count, 1)
            )
        await _open_there(peer, lambda there, n: there.send(_ticket(peer, n), [n], aux=aux), count)
        async with watch("Receiving them"):
            await _outcomes(
                got := await _paced(lambda n: here.receive(_ticket(peer, n), [n]), count)
            )
        assert got[-1].result().aux == aux


async def _failures(watch: _Watch, count: int) -> None:
    name = f"{count:,} receives start, and their source dies"
    async with _pair(count) as (here, peer), watch(name):
        receives = await _paced(lambda n: here.receive(_ticket(peer, n), [n]), count)
        await here.connect(peer.sources)
        here.confirm_dead(peer.sources[0])
        await _outcomes(receives, akv.PeerLostError)
    async with _pair(count) as (here, peer):
        async with watch(f"{count:,} streams start, and their receiver dies"):
            streams = await _paced(lambda n: here.stream(_ticket(here, n)), count)
            await _open_there(peer, lambda there, n: there.receive(_ticket(here, n), [n]), count)
            here.confirm_dead(peer.sources[0])
            await _outcomes(streams, akv.PeerLostError)
        async with watch(f"A drain ends {count:,} sends"):
            sends = await _paced(lambda n: here.send(_ticket(here, -1 - n), [n]), count)
            await here.drain(0)
            await _outcomes(sends, akv.ClosedError)


async def _long_transfers(watch: _Watch, tokens: int, page_tokens: int) -> None:
    pages = np.random.default_rng(0).permutation(tokens // page_tokens)
    async with _pair(len(pages), page_tokens) as (here, peer):
        ours, theirs = _ticket(here, 0, tokens), _ticket(peer, 0, tokens)
        peer.receive(ours, pages)
        async with watch(f"Sending {tokens:,} tokens in scattered pages of {page_tokens}"):
            await (send := here.send(ours, pages))
            await send.released()
        await asyncio.to_thread(peer.run, lambda there: there.connect(here.sources))
        peer.send(theirs, pages)
        async with watch(f"Receiving them, in pages of {page_tokens}"):
            await here.receive(theirs, pages)


async def _prefixes(watch: _Watch, tokens: int, count: int) -> None:
    pages, ids = np.arange(tokens // 16), list(range(tokens))
    with tempfile.TemporaryDirectory() as folder:
        stores = [akv.StoreSettings(folder, timeout=60)]
        async with akv.Runtime(_cache_of(len(pages), 16), SCOPE, stores=stores) as here:
            async with watch(f"Naming, publishing, looking up and fetching {tokens:,} tokens"):
                prompt = akv.Prompt(ids)
                await asyncio.sleep(0)
                assert (await here.publish(prompt, pages)).tokens == tokens
                assert await here.lookup(prompt) == tokens
                assert (await here.fetch(prompt, pages, timeout=None)).tokens == tokens
            async with watch(f"{count:,} different lookups at once"):
                lengths = [16 * (1 + number % len(pages)) for number in range(count)]
                asked = await _paced(
                    lambda n: asyncio.create_task(here.lookup(prompt, tokens=lengths[n])), count
                )
                assert [await each for each in asked] == lengths


async def measure(divisor: int) -> dict[str, float]:
    """Return the milliseconds of the longest turn under each load, cut down by `divisor`."""
    progress("the longest turn of the loop under each load")
    figures: dict[str, float] = {}
    watch, tokens = partial(watched, figures), (1 << 20) // divisor
    logging.disable(logging.WARNING)  # thousands of transfers fail on purpose
    try:
        await _payloads(watch, 512 // divisor)
        await _failures(watch, 8000 // divisor)
        for page_tokens in 16, 1:
            await _long_transfers(watch, tokens, page_tokens)
        await _prefixes(watch, tokens, 1024 // divisor)
    finally:
        logging.disable(logging.NOTSET)
    return figures
