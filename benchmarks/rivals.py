"""Starting gloo and Mooncake, to be timed beside akv, and saying why either is left out."""

import importlib.util
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import torch.distributed

from akv.cli.bench.latency import elapsed
from akv.cli.bench.pair import Pair
from akv.cli.bench.transfers import START_IN, Contender
from akv.cli.children import spawn, together
from akv.cli.terminal import progress

_WORKER = "benchmarks.workers.namespace"
_MOONCAKE_FRAGMENTS = 4096


class Rivals(NamedTuple):
    """The libraries that can run, and the reason for each that cannot."""

    contenders: dict[str, Contender]
    skipped: dict[str, str]


@asynccontextmanager
async def installed() -> AsyncIterator[Rivals]:
    with tempfile.TemporaryDirectory(prefix="akv-bench-") as folder:
        async with (
            spawn("rivals' sender", _WORKER) as sender,
            spawn("rivals' receiver", _WORKER) as receiver,
        ):
            pair, skipped = Pair(sender, receiver), {}
            if importlib.util.find_spec("mooncake") is None:
                skipped["mooncake"] = "mooncake-transfer-engine is not installed"
            elif refusal := await sender.call("isolate", join=None) or await receiver.call(
                "isolate", join=sender.process.pid
            ):
                skipped["mooncake"] = f"it needs a network namespace, which was refused: {refusal}"
            if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
                skipped["gloo"] = "this torch was built without it"
            await pair.start()
            known = {
                "gloo": Contender(pair, _time_gloo),
                "mooncake": Contender(pair, _time_mooncake, _MOONCAKE_FRAGMENTS),
            }
            for name in sorted(known.keys() - skipped.keys()):
                ours, theirs = await pair.both("open_rival", name=name, folder=folder)
                if "missing" in ours:
                    skipped[name] = f"it cannot be imported: {ours['missing']}"
                    continue
                await together(
                    sender.call("connect_rival", name=name, **theirs),
                    receiver.call("connect_rival", name=name, **ours),
                )
            for name, reason in skipped.items():
                progress(f"skipping {name}: {reason}")
            yield Rivals({name: known[name] for name in known if name not in skipped}, skipped)


async def _time_gloo(pair: Pair, key: str, source: str) -> float:
    """Time it as akv is timed: from the first of the two calls until the receiver has it all."""
    return elapsed(*await pair.both("run_rival", name="gloo", at=time.monotonic() + START_IN))


async def _time_mooncake(pair: Pair, key: str, source: str) -> float:
    """Time the writer, since the receiver makes no call."""
    at = time.monotonic() + START_IN
    (started, written), _ = await pair.both("run_rival", name="mooncake", at=at)
    return float(written - started)
