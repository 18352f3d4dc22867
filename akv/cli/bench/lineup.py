"""Starting the other libraries that are installed, and saying why any is left out."""

import importlib.util
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import torch.distributed

from akv.cli.bench.pair import Pair
from akv.cli.children import spawn, together
from akv.cli.terminal import progress

_ENCLOSURE = "akv.cli.bench.enclosure"


class Lineup(NamedTuple):
    pair: Pair
    names: list[str]
    skipped: dict[str, str]


@asynccontextmanager
async def installed() -> AsyncIterator[Lineup]:
    with tempfile.TemporaryDirectory(prefix="akv-bench-") as folder:
        async with (
            spawn("rivals' sender", _ENCLOSURE) as sender,
            spawn("rivals' receiver", _ENCLOSURE) as receiver,
        ):
            pair, skipped = Pair(sender, receiver), {}
            if importlib.util.find_spec("mooncake") is None:
                skipped["mooncake"] = "mooncake-transfer-engine is not installed"
            elif refusal := await sender.call("enclose", join=None) or await receiver.call(
                "enclose", join=sender.process.pid
            ):
                skipped["mooncake"] = f"it needs a network namespace, which was refused: {refusal}"
            if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
                skipped["gloo"] = "this torch was built without it"
            await pair.start()
            for name in sorted({"gloo", "mooncake"} - skipped.keys()):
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
            yield Lineup(pair, sorted({"gloo", "mooncake"} - skipped.keys()), skipped)
