"""Receive producer.py's pages, as a decode worker would. Either script may start first.

Usage: python examples/consumer.py [ADDRESS]
"""

import asyncio
import sys

import torch

import akv


async def main(address: str) -> None:
    layers = [torch.zeros(2, 64, 16, 4, 32) for _ in range(4)]
    cache = akv.Cache.from_tensors(layers, axes="kv page token head dim")
    pool = akv.PagePool(cache)
    async with akv.Runtime(cache, akv.Scope(model="toy", revision="1")) as runtime:
        ticket = akv.Ticket("req-1", source=address, tokens=160, content="toy prompt")
        pages = await pool.allocate(tokens=ticket.tokens)
        try:
            print(f"waiting for {address}", flush=True)
            result = await runtime.receive(ticket, pages, timeout=300)
            for position, page in enumerate(pages):  # stands in for decode
                assert all((layer[:, page] == position + 1).all() for layer in layers)
            print(f"received {result.bytes} bytes and first token {result.aux['first_token']}")
        finally:
            pool.free(pages)  # safe after a timeout too: the pool waits for the release


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5600"))
