"""Fetching from a directory and from Redis, beside reading the same values with nothing of akv."""

import asyncio
import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import akv
from akv.cli.bench.workload import WrongBytesError, lags_during
from akv.cli.terminal import progress

# Each shape is the number of layers, the number of heads and the axes of a layer.
# A head has 128 elements of two bytes, and a page has 16 tokens.
SHAPES = {
    "70B, one rank of 8": (80, 1, "kv page token head dim"),
    "8B, token-major": (32, 8, "kv page token head dim"),
}
LOOKUP_TOKENS = 32_000

_PAGE_TOKENS = 16
_PIPELINES = 8, 64  # how many values a Redis pipeline reads; the faster of the two counts
_Reader = Callable[[], None]


async def measure(total_bytes: int, rounds: int) -> dict[str, Any]:
    fetches, lookups = [], []
    for kind, fresh in (
        ("disk", directory_store),
        ("directory", directory_store),
        ("redis", _redis_store),
    ):
        if kind == "redis" and not (
            shutil.which("redis-server") and importlib.util.find_spec("redis")
        ):
            progress("skipping Redis: it needs redis-server on the PATH, and the [redis] extra")
            continue
        for shape in SHAPES:
            progress(f"{kind}, {shape}")
            with fresh() as (url, readers):
                before = partial(_uncache, url) if kind == "disk" else lambda: None
                rates = await _fetch(url, readers, before, shape, total_bytes, rounds)
            fetches.append({"store": kind, "shape": shape} | rates)
        if kind != "disk":
            with fresh() as (url, _):
                lookups.append({"store": kind} | await _lookup(url, rounds))
    return {"fetch": fetches, "lookup": lookups}


class StoredPrompt:
    """A runtime whose pages hold one prompt of random bytes, to be published and then fetched."""

    def __init__(self, url: str, shape: str, total_bytes: int) -> None:
        layers, heads, _ = SHAPES[shape]
        self._count = count = max(1, total_bytes // (layers * heads * 2 * _PAGE_TOKENS * 256))
        tensors, self.runtime = _runtime(url, shape, count, 128)
        self._shape, self._prompt = shape, akv.Prompt(range(count * _PAGE_TOKENS))
        self._rng = np.random.default_rng(0)
        # NumPy clears and compares the pages, because torch's threads would go on spinning
        # during the timed runs.
        self._arrays = [tensor.random_().numpy() for tensor in tensors]
        self._original = [array.copy() for array in self._arrays]

    async def publish(self) -> int:
        return (await self.runtime.publish(self._prompt, range(self._count))).bytes

    async def fetch(
        self, beside: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> float:
        """Return the seconds that a fetch into scattered pages takes, inside `beside()`."""
        pages = self._rng.permutation(self._count)
        for array in self._arrays:
            array.fill(0)
        with beside():
            started = time.perf_counter()
            await self.runtime.fetch(self._prompt, pages)
            elapsed = time.perf_counter() - started
        pairs = zip(self._arrays, self._original, strict=True)
        if not all(np.array_equal(array[:, pages], original) for array, original in pairs):
            raise WrongBytesError(f"a fetch of {self._shape} gave wrong bytes")
        return elapsed


async def _fetch(
    url: str,
    readers: Callable[[], list[_Reader]],
    before: Callable[[], None],
    shape: str,
    total_bytes: int,
    rounds: int,
) -> dict[str, float]:
    pages = StoredPrompt(url, shape, total_bytes)

    async def read(reader: _Reader) -> float:
        started = time.perf_counter()
        reader()
        return time.perf_counter() - started

    async with pages.runtime:
        size = await pages.publish()
        contenders: list[Callable[[], Awaitable[float]]] = [
            pages.fetch,
            *(partial(read, reader) for reader in readers()),
        ]
        times: list[list[float]] = [[] for _ in contenders]
        for turn in range(1 + rounds):  # the first warms up
            for index in np.roll(range(len(contenders)), turn):
                before()
                times[index].append(await contenders[index]())
    ours, *theirs = (size / statistics.median(each[1:]) / 1e9 for each in times)
    return {"akv_gbps": ours, "plain_gbps": max(theirs)}


async def _lookup(url: str, rounds: int) -> dict[str, float]:
    count, prompt = LOOKUP_TOKENS // _PAGE_TOKENS, akv.Prompt(range(LOOKUP_TOKENS))
    async with _runtime(url, "8B, token-major", count, 1)[1] as runtime:
        await runtime.publish(prompt, range(count))
        await asyncio.sleep(0.5)  # the publish refreshes its entries afterwards
        (before,), times, lags = runtime.statistics().stores.values(), [], []
        for _ in range(rounds):
            started, asking = time.perf_counter(), asyncio.ensure_future(runtime.lookup(prompt))
            lags += await lags_during(asking)
            times.append(time.perf_counter() - started)
            if asking.result() != LOOKUP_TOKENS:
                raise WrongBytesError(f"a lookup found {asking.result()} of {LOOKUP_TOKENS} tokens")
        (after,) = runtime.statistics().stores.values()
    return {
        "ms": 1e3 * statistics.median(times),
        "round_trips": (after.calls - before.calls) / rounds,
        "loop_lag_p99_ms": 1e3 * float(np.percentile(lags, 99)),
    }


def _runtime(url: str, shape: str, pages: int, dim: int) -> tuple[list[torch.Tensor], akv.Runtime]:
    layers, heads, axes = SHAPES[shape]
    size = 2, pages, _PAGE_TOKENS, heads, dim
    tensors = [torch.ones(size, dtype=torch.int16) for _ in range(layers)]
    cache, scope = akv.Cache.from_tensors(tensors, axes), akv.Scope(model=shape, revision="1")
    return tensors, akv.Runtime(cache, scope, transport="tcp", stores=[url])


def _uncache(folder: str) -> None:
    """Drop the entries from the page cache, so that the next reader gets them from the disk."""
    for path in Path(folder).glob("akv-store/entries/*"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def directory_store() -> Iterator[tuple[str, Callable[[], list[_Reader]]]]:
    """Yield a new store's URL, and a function that makes plain readers of all its entries."""

    def readers() -> list[_Reader]:
        paths = list(Path(folder).glob("akv-store/entries/*"))
        memory = np.empty((len(paths), paths[0].stat().st_size), np.uint8)

        def read() -> None:
            for path, row in zip(paths, memory, strict=True):
                with open(path, "rb", buffering=0) as file:
                    file.readinto(row.data)

        return [read]

    with tempfile.TemporaryDirectory(prefix="akv-bench-") as folder:
        yield folder, readers


@contextmanager
def _redis_store() -> Iterator[tuple[str, Callable[[], list[_Reader]]]]:
    import redis
    from redis.backoff import ConstantBackoff
    from redis.retry import Retry

    def read(keys: list[bytes], size: int) -> None:
        for start in range(0, len(keys), size):
            pipeline = client.pipeline(transaction=False)
            for key in keys[start : start + size]:
                pipeline.get(key)
            pipeline.execute()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="akv-bench-"))
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder)
        )
        stack.callback(server.kill)
        client: Any = redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.05), 200))
        stack.callback(client.close)
        client.ping()
        yield (
            f"redis://127.0.0.1:{port}",
            lambda: [partial(read, client.keys(), n) for n in _PIPELINES],
        )
