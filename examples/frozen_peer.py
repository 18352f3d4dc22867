"""Freeze a prefill worker in the middle of a write, and watch what becomes of the pages.

Within one host, a writer only fills shared slots, and the receiver copies from those into its own
pages. So the pages can go to another request while the writer is still frozen.

Usage: python examples/frozen_peer.py
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

import numpy as np
import torch

import akv

SCOPE = akv.Scope(model="toy", revision="1")
PAGES, TOKENS = 160, 16  # a page is 1 MiB
LONG = 128 * TOKENS


def make_cache(value):
    memory = torch.full((16, 2, PAGES, TOKENS, 2048), value, dtype=torch.uint8)
    return memory.numpy(), akv.Cache.from_tensors(memory, axes="layer kv page token dim")


def prefill(pipe, value):
    """Run a worker whose pages all hold `value`. It sends each ticket, and reports the outcome."""

    async def serve():
        async with akv.Runtime(make_cache(value)[1], SCOPE) as runtime:
            pipe.send(runtime.endpoint)
            while ticket := await asyncio.to_thread(pipe.recv):
                send = runtime.send(akv.Ticket.from_dict(ticket), range(LONG // TOKENS))
                (outcome,) = await asyncio.gather(send, return_exceptions=True)
                await send.released()
                pipe.send(type(outcome).__name__)

    asyncio.run(serve())


@contextmanager
def worker(value):
    pipe, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")  # before this process has a runtime
    process = fork.Process(target=prefill, args=(theirs, value))
    process.start()
    theirs.close()
    try:
        yield process.pid, pipe
    finally:
        process.kill()
        process.join()


def check(condition, text):
    print(text if condition else f"NOT TRUE: {text}", flush=True)
    if not condition:
        sys.exit(1)


async def freeze_mid_write(runtime, pool, memory, pid, pipe, source):
    """Start a long receive and freeze its writer. Try again if the write finishes first."""
    for attempt in range(50):
        ticket = akv.Ticket("long", source=source, tokens=LONG, attempt=attempt)
        pages = await pool.allocate(tokens=LONG)
        try:
            memory[:, :, pages] = 0
            pipe.send(ticket.to_dict())
            receive = runtime.receive(ticket, pages, timeout=3)
        finally:
            pool.free(pages)  # safe at any moment: the pool waits for the release
        while not receive.done() and not memory[0, 0, pages, 0, 0].any():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        os.kill(pid, signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, pid, os.WUNTRACED)
        await asyncio.sleep(0.5)
        if not receive.done():  # what was in the slots has been placed, and some is still missing
            return receive, pages
        os.kill(pid, signal.SIGCONT)
        await asyncio.to_thread(pipe.recv)
    sys.exit("no write was caught halfway")


async def main(pid, slow, healthy):
    memory, cache = make_cache(0)
    pool, sources = akv.PagePool(cache), [slow.recv(), healthy.recv()]

    async with akv.Runtime(cache, SCOPE) as runtime:
        receive, pages = await freeze_mid_write(runtime, pool, memory, pid, slow, sources[0])
        arrived, (path,) = np.count_nonzero(memory) / 2**20, runtime.statistics().paths
        print(f"1. A writer is frozen with {arrived:.1f} of 128 MiB delivered, over {path}.")
        (outcome,) = await asyncio.gather(receive, return_exceptions=True)
        check(isinstance(outcome, akv.TransferTimeoutError), f"2. The request fails: {outcome}")

        await receive.released()
        returned = pool.free_pages == PAGES and not runtime.held()
        check(returned, "3. Its pages come back while the writer is frozen, and nothing is held.")

        ticket = akv.Ticket("next", source=sources[1], tokens=LONG)
        healthy.send(ticket.to_dict())
        others = await pool.allocate(tokens=LONG)
        try:
            await runtime.receive(ticket, others)
            reused = len(set(others) & set(pages))
            check(reused, f"4. Another worker's request is received into {reused} of those pages.")

            before = memory.copy()
            os.kill(pid, signal.SIGCONT)
            ending = await asyncio.to_thread(slow.recv)
            print(f"5. The writer thaws, and its send ends with a {ending}.")
            intact = np.array_equal(memory, before) and (memory[:, :, others] == 2).all()
            check(intact, "6. It has touched no page, and the other request's bytes are right.")
        finally:
            pool.free(others)
        check(pool.free_pages == PAGES, f"7. That request ends, and all {PAGES} pages are free.")


if __name__ == "__main__":
    logging.getLogger("akv").setLevel(logging.ERROR)  # its warnings would tell the same story
    with worker(1) as (pid, slow), worker(2) as (_, healthy):
        asyncio.run(main(pid, slow, healthy))
