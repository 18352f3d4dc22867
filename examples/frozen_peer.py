"""Freeze a prefill worker in the middle of a write, and watch what becomes of the pages.

Usage: python examples/frozen_peer.py
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

import torch

import akv

SCOPE = akv.Scope(model="toy", revision="1")
PAGES, TOKENS = 160, 16  # a page is 1 MiB
LONG, SHORT = 128 * TOKENS, 16 * TOKENS


def make_cache(value):
    memory = torch.full((16, 2, PAGES, TOKENS, 2048), value, dtype=torch.uint8)
    return memory.numpy(), akv.Cache.from_tensors(memory, axes="layer kv page token dim")


def prefill(pipe, value):
    """A worker whose pages all hold `value`. It sends whichever tickets it is given."""

    async def serve():
        async with akv.Runtime(make_cache(value)[1], SCOPE) as runtime:
            pipe.send(runtime.endpoint)
            while ticket := await asyncio.to_thread(pipe.recv):
                runtime.send(akv.Ticket.from_dict(ticket), range(ticket["tokens"] // TOKENS))

    asyncio.run(serve())


@contextmanager
def worker(value):
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=prefill, args=(theirs, value))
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
    """Start a long receive and stop its writer. If the write gets away, try again."""
    for attempt in range(50):
        ticket = akv.Ticket("long", source=source, tokens=LONG, attempt=attempt)
        pages = await pool.allocate(tokens=LONG)
        memory[:, :, pages] = 0
        pipe.send(ticket.to_dict())
        receive = runtime.receive(ticket, pages, timeout=3)
        pool.free(pages)  # safe at any moment: the pool waits for the release
        while not receive.done() and not memory[0, 0, pages, 0, 0].any():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        os.kill(pid, signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, pid, os.WUNTRACED)
        if (memory[0, 0, pages, 0, 0] != memory[-1, -1, pages, -1, -1]).any():  # half a page
            return receive, pages
        os.kill(pid, signal.SIGCONT)
        await receive.released()
    sys.exit("no write was caught halfway")


async def main(pid, slow, healthy):
    memory, cache = make_cache(0)
    pool, sources = akv.PagePool(cache), [slow.recv(), healthy.recv()]

    def landed(pages):
        return (memory[:, :, pages] == 1).sum() / 2**20

    async with akv.Runtime(cache, SCOPE) as runtime:
        receive, pages = await freeze_mid_write(runtime, pool, memory, pid, slow, sources[0])
        print(f"1. A writer is frozen with {(early := landed(pages)):.1f} of 128 MiB written.")
        (outcome,) = await asyncio.gather(receive, return_exceptions=True)
        check(isinstance(outcome, akv.TransferTimeoutError), f"2. The request fails: {outcome}")

        await asyncio.sleep(4)  # longer than any timeout that a cautious engine might trust
        check(pool.free_pages == PAGES - 128, f"3. Its pages stay held: {runtime.held()[0]}")

        ticket = akv.Ticket("short", source=sources[1], tokens=SHORT)
        healthy.send(ticket.to_dict())
        await runtime.receive(ticket, others := await pool.allocate(tokens=SHORT))
        check(not set(others) & set(pages), "4. Another request is served from the same pool.")

        os.kill(pid, signal.SIGCONT)
        await receive.released()
        late = landed(pages) - early
        check(late > 0, f"5. The writer thaws, and {late:.1f} MiB land late in the held pages.")
        intact = (memory[:, :, others] == 2).all() and landed(range(PAGES)) == landed(pages)
        check(intact, "6. No other page is touched, and the other request's bytes are right.")

        pool.free(others)
        check(pool.free_pages == PAGES, f"7. The writer has reported: all {PAGES} pages are free.")


if __name__ == "__main__":
    logging.getLogger("akv").setLevel(logging.ERROR)  # its warnings would tell the same story
    with worker(1) as (pid, slow), worker(2) as (_, healthy):
        asyncio.run(main(pid, slow, healthy))
