"""The `scale` part: a runtime with many peers, with and without many waiting transfers."""

import time
from typing import Any

from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.terminal import progress
from benchmarks.workers.scale import PAGE_BYTES

_WORKER = "benchmarks.workers.scale"
_PROBES = 128


async def measure(peers: int, waiting: int, transport: str, rest: float) -> dict[str, Any]:
    progress(f"{peers} peers and {waiting:,} waiting transfers")
    probes = max(peers, _PROBES)
    async with on_this_host(_WORKER) as pair:
        senders, receiver = pair.sender, pair.receiver
        sources = await senders.call("open_peers", count=peers, transport=transport)
        await receiver.call("open_receiver", most_receives=waiting + 1, transport=transport)
        await pair.both(
            "draw", shape=PAGE_BYTES, total_bytes=(probes + waiting) * PAGE_BYTES, seed=0
        )
        started, resident = time.monotonic(), await receiver.call("resident_mib")
        await receiver.call("connect", sources=sources)
        await _probe(pair, peers)
        connect_s, connected = time.monotonic() - started, await receiver.call("resident_mib")
        none_waiting = await _probe(pair, _PROBES)

        started = time.monotonic()
        await receiver.call("wait_for_prefill", first=probes)
        await _probe(pair, peers)  # each peer answers this after the claims that came before it
        open_s = time.monotonic() - started
        resting = await receiver.call("rest", seconds=rest)
        all_waiting, full = await _probe(pair, _PROBES), await receiver.call("resident_mib")
        path = await pair.path("plain" if transport == "tcp" else "local", peers)

        started = time.monotonic()
        await receiver.call("cancel")
        cancel_s = time.monotonic() - started
        for process in receiver, senders:
            await process.call("close_runtime")
    return {
        "peers": peers,
        "waiting": waiting,
        "transport": transport,
        "path": path,
        "none_waiting": none_waiting,
        "all_waiting": all_waiting,
        **resting,
        "connect_s": connect_s,
        "open_s": open_s,
        "cancel_s": cancel_s,
        "peers_mib": connected - resident,
        "waiting_mib": full - connected,
        "resident_mib": full,
    }


async def _probe(pair: Pair, count: int) -> Any:
    """Return the cost of one more transfer, from each peer in turn."""
    key = str(next(pair.seeds))
    await pair.sender.call("offer", key=key, count=count)
    costs = await pair.receiver.call("take", key=key, count=count)
    await pair.check("akv", PAGE_BYTES, first=count)
    return costs
