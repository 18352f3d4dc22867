"""Offer some pages, as a prefill worker would. Run consumer.py too, before or after this.

Usage: python examples/producer.py [ADDRESS]
"""

import asyncio
import sys

import torch

import akv


async def main(address: str) -> None:
    layers = [torch.zeros(2, 64, 16, 4, 32) for _ in range(4)]
    cache = akv.Cache.from_tensors(layers, axes="kv page token head dim")
    pool = akv.PagePool(cache)
    async with akv.Runtime(cache, akv.Scope(model="toy", revision="1"), listen=address) as runtime:
        # A router would carry the ticket across. Here both scripts write the same ticket.
        ticket = akv.Ticket("req-1", source=address, tokens=160, content="toy prompt")
        pages = await pool.allocate(tokens=ticket.tokens)
        try:
            for position, page in enumerate(pages):  # stands in for prefill
                for layer in layers:
                    layer[:, page] = position + 1
            transfer = runtime.send(ticket, pages, aux={"first_token": 42}, claim_timeout=300)
        finally:
            pool.free(pages)  # the pool keeps them back until the transfer releases them
        print(f"offering {len(pages)} pages at {runtime.address}", flush=True)
        print(f"sent {(await transfer).bytes} bytes")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5600"))
