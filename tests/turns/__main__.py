"""Measures the longest turn of a worker's loop under each kind of load, in CPU time.

Its peer runs on another thread, whose time does not count. The garbage collector is off while a
load runs: a full collection takes as long as the host's heap is large, whoever sets it off.
"""

import argparse
import asyncio
import gc
import logging
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import torch

import akv
from tests.support.caches import SCOPE

LIMIT_MS = 20
_CALLS_PER_TURN = 20  # a caller's own turn is as long as the calls that it makes in it


def cache_of(pages, page_tokens=1):
    return akv.Cache.from_tensors([torch.zeros(pages, page_tokens, 2)], "page token dim")


@asynccontextmanager
async def pair(pages, page_tokens=1):
    options = {"settings": akv.Settings(drain_timeout=0, fence_timeout=0.1)}
    with akv.BlockingRuntime(cache_of(pages, page_tokens), SCOPE, **options) as peer:
        async with akv.Runtime(cache_of(pages, page_tokens), SCOPE, **options) as here:
            yield here, peer


@asynccontextmanager
async def measured(figures, name):
    async def watch():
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


async def paced(call, count, per_turn=_CALLS_PER_TURN):
    results = []
    for number in range(count):
        results.append(call(number))
        if number % per_turn == 0:
            await asyncio.sleep(0)
    return results


async def outcomes(transfers, expected=akv.Result):
    for transfer in transfers:
        try:
            outcome = await transfer
        except akv.AkvError as error:
            outcome = error
        assert isinstance(outcome, expected), outcome


def ticket(sender, number, tokens=1):
    return akv.Ticket(str(number), source=sender.sources, tokens=tokens)


def open_there(peer, call, count):
    """Make the peer's calls, and return once the other side has heard of them."""

    async def calls(runtime):
        transfers = await paced(partial(call, runtime), count)
        await runtime.connect(transfers[0].ticket.source)

    return asyncio.to_thread(peer.run, calls)


async def payloads(measure, count):
    aux = bytes(1_000_000)
    async with pair(count) as (here, peer):
        await open_there(peer, lambda there, n: there.receive(ticket(here, n), [n]), count)
        async with measure(f"Sending {count:,} payloads of 1 MB"):
            await outcomes(
                await paced(lambda n: here.send(ticket(here, n), [n], aux=aux), count, 1)
            )
        await open_there(peer, lambda there, n: there.send(ticket(peer, n), [n], aux=aux), count)
        async with measure("Receiving them"):
            await outcomes(got := await paced(lambda n: here.receive(ticket(peer, n), [n]), count))
        assert got[-1].result().aux == aux


async def failures(measure, count):
    name = f"{count:,} receives start, and their source dies"
    async with pair(count) as (here, peer), measure(name):
        receives = await paced(lambda n: here.receive(ticket(peer, n), [n]), count)
        await here.connect(peer.sources)
        here.confirm_dead(peer.sources[0])
        await outcomes(receives, akv.PeerLostError)
    async with pair(count) as (here, peer):
        async with measure(f"{count:,} streams start, and their receiver dies"):
            streams = await paced(lambda n: here.stream(ticket(here, n)), count)
            await open_there(peer, lambda there, n: there.receive(ticket(here, n), [n]), count)
            here.confirm_dead(peer.sources[0])
            await outcomes(streams, akv.PeerLostError)
        async with measure(f"A drain ends {count:,} sends"):
            sends = await paced(lambda n: here.send(ticket(here, -1 - n), [n]), count)
            await here.drain(0)
            await outcomes(sends, akv.ClosedError)


async def long_transfers(measure, tokens, page_tokens):
    pages = np.random.default_rng(0).permutation(tokens // page_tokens)
    async with pair(len(pages), page_tokens) as (here, peer):
        ours, theirs = ticket(here, 0, tokens), ticket(peer, 0, tokens)
        peer.receive(ours, pages)
        async with measure(f"Sending {tokens:,} tokens in scattered pages of {page_tokens}"):
            await (send := here.send(ours, pages))
            await send.released()
        await asyncio.to_thread(peer.run, lambda there: there.connect(here.sources))
        peer.send(theirs, pages)
        async with measure(f"Receiving them, in pages of {page_tokens}"):
            await here.receive(theirs, pages)


async def prefixes(measure, tokens, count):
    pages, ids = np.arange(tokens // 16), list(range(tokens))
    with tempfile.TemporaryDirectory() as folder:
        stores = [akv.StoreSettings(folder, timeout=60)]
        async with akv.Runtime(cache_of(len(pages), 16), SCOPE, stores=stores) as here:
            async with measure(f"Naming, publishing, looking up and fetching {tokens:,} tokens"):
                prompt = akv.Prompt(ids)
                await asyncio.sleep(0)
                assert (await here.publish(prompt, pages)).tokens == tokens
                assert await here.lookup(prompt) == tokens
                assert (await here.fetch(prompt, pages, timeout=None)).tokens == tokens
            async with measure(f"{count:,} different lookups at once"):
                lengths = [16 * (1 + number % len(pages)) for number in range(count)]
                asked = await paced(
                    lambda n: asyncio.create_task(here.lookup(prompt, tokens=lengths[n])), count
                )
                assert [await each for each in asked] == lengths


async def run(share):
    figures = {}
    measure, tokens = partial(measured, figures), (1 << 20) // share
    await payloads(measure, 512 // share)
    await failures(measure, 8000 // share)
    for page_tokens in 16, 1:
        await long_transfers(measure, tokens, page_tokens)
    await prefixes(measure, tokens, 1024 // share)
    return figures


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    figures = asyncio.run(run(share=1))
    for name, longest in figures.items():
        print(f"{longest:6.1f} ms  {name}")
    return max(figures.values()) > LIMIT_MS


if __name__ == "__main__":
    sys.exit(main())
