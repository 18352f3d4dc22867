"""Drives a store as a runtime would, here or in a child, with a time limit on every wait."""

import asyncio
import os
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar, cast

import msgspec
import numpy as np

from akv.backends import STORE_ENTRY_POINTS, Listable, Region, Store, StoreSpec
from akv.conformance.processes import START_LIMIT, die_with_parent, environment

T = TypeVar("T")

_POISON = 0xA5
_GUARD = 64  # bytes after each buffer, which must not change
_SLOT = 8 << 20
LARGE = 1 << 20

_in_doubt: list[object] = []  # memory that a store may still touch is never freed


def new_names(count: int) -> list[str]:
    return [secrets.token_hex(33) for _ in range(count)]


class StoreDriver:
    """Calls a store as a runtime would, with buffers from one region that later calls reuse."""

    def __init__(self, store: Store, patience: float) -> None:
        self.store, self._patience = store, patience
        self.memory = np.full(_SLOT, _POISON, np.uint8)
        self._next = self._calls = 0

    async def start(self) -> None:
        await self.within(self.store.start([Region(self.memory.ctypes.data, _SLOT)]))

    async def within(self, call: Awaitable[T]) -> T:
        task = asyncio.ensure_future(call)  # the contract forbids cancelling it
        if not (await asyncio.wait([task], timeout=self._patience))[0]:
            _in_doubt.append((self, task))
            raise AssertionError(f"waited {self._patience} s for {call}")
        return task.result()

    async def has(self, names: Sequence[str]) -> list[bool]:
        found: list[bool] = []
        for start in range(0, len(names), self.store.batch):
            found += await self.within(self.store.has(names[start : start + self.store.batch]))
        return found

    async def write(self, names: Sequence[str], values: Sequence[bytes]) -> None:
        async with self._buffers([len(value) for value in values]) as buffers:
            for buffer, value in zip(buffers, values, strict=True):
                buffer[:] = value
            await self.within(self.store.write(names, buffers))
            assert [bytes(each) for each in buffers] == list(values), "a write changed its source"

    async def read(self, names: Sequence[str], room: int) -> list[tuple[int, bytes] | None]:
        """Return each value's size, and as much of it as fits."""
        async with self._buffers([room] * len(names)) as buffers:
            sizes = await self.within(self.store.read(names, buffers))
            return [
                None if size is None else (size, bytes(buffer[:size]))
                for size, buffer in zip(sizes, buffers, strict=True)
            ]

    async def holds(self, names: Sequence[str], values: Sequence[bytes | None]) -> bool:
        found = await self.read(names, max(len(value or b"") for value in values))
        return found == [None if value is None else (len(value), value) for value in values]

    async def scan(self) -> AsyncIterator[list[tuple[str, int]]]:
        """Yield each batch of a whole scan."""
        cursor = None
        while True:
            batch, cursor = await self.within(cast(Listable, self.store).scan(cursor))
            yield batch
            if cursor is None:
                return

    def is_untouched(self) -> bool:
        return bool((self.memory == _POISON).all())

    @asynccontextmanager
    async def _buffers(self, sizes: list[int]) -> AsyncIterator[list[memoryview]]:
        spans = []
        for size in sizes:
            spans.append((self._next, self._next + size))
            self._next += size + _GUARD
        assert self._next <= _SLOT
        self._calls += 1
        try:
            yield [self.memory.data[start:end] for start, end in spans]
            guarded = all((self.memory[end : end + _GUARD] == _POISON).all() for _, end in spans)
            assert guarded, "the store wrote beyond a buffer"
        finally:
            for start, end in spans:
                self.memory[start:end] = _POISON
            self._calls -= 1
            if not self._calls:
                self._next = 0


@asynccontextmanager
async def lend(
    spec: StoreSpec, factory: str | None = None, patience: float = 60.0
) -> AsyncIterator[StoreDriver]:
    """Build and start a store, yield its driver, and close the store afterwards."""
    if factory:
        entry = EntryPoint("", factory, STORE_ENTRY_POINTS)
    else:
        entry = entry_points(group=STORE_ENTRY_POINTS)[spec.url.partition(":")[0]]
    lent = StoreDriver(entry.load()(spec), patience)
    try:
        await lent.start()
        yield lent
    finally:
        await lent.within(lent.store.close())


@asynccontextmanager
async def flooding(
    spec: StoreSpec, factory: str | None, names: list[str]
) -> AsyncIterator[subprocess.Popen[bytes]]:
    """Have a child write `names` without a pause, and kill it when the block ends.

    Each value is a single byte repeated `LARGE` times, so that a mixture of two writes shows.
    """
    ours, theirs = os.pipe()
    with open(ours, "rb", buffering=0) as ready:  # noqa: ASYNC230 (a pipe)
        with open(theirs, "wb"):  # noqa: ASYNC230
            process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-c", f"from {__name__} import flood_main; flood_main({theirs})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs],
                env=environment(),
            )
        with process:
            try:
                assert process.stdin is not None
                process.stdin.write(msgspec.json.encode([spec, factory, names]))
                process.stdin.close()
                started = await asyncio.wait_for(asyncio.to_thread(ready.read, 1), START_LIMIT)
                assert started, "the writer failed: see its standard error"
                yield process
            finally:
                process.kill()


def flood_main(ready: int) -> None:
    async def flood(spec: StoreSpec, factory: str | None, names: list[str]) -> None:
        async with lend(spec, factory, START_LIMIT) as lent:
            buffers = [lent.memory.data[:LARGE]] * len(names)
            await lent.store.write(names, buffers)
            os.write(ready, b".")
            while True:
                lent.memory[:LARGE] += 1
                await lent.store.write(names, buffers)

    die_with_parent()
    kinds = tuple[StoreSpec, str | None, list[str]]
    asyncio.run(flood(*msgspec.json.decode(sys.stdin.buffer.read(), type=kinds)))
