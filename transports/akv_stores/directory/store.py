"""The directory store's calls. `quota` describes its files."""

import asyncio
import errno
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from akv.backends import Region
from akv_stores.directory.cached import CachedFiles
from akv_stores.directory.listing import FileStatus, exist, values_in
from akv_stores.directory.quota import BATCHES, DirectoryQuota, charge
from akv_stores.directory.reservations import opened
from akv_stores.directory.threads import FileCall, FileThreads

_Values = dict[str, memoryview]

_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # or opening a FIFO would wait
_FULL = errno.ENOSPC, errno.EDQUOT
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM
_NO_VALUE = errno.ENOENT, errno.ELOOP
_RETRIES_WHEN_FULL = 3  # other writers may take the room that one has freed
_SMALL = 32 << 10  # for smaller values, several threads would only fight over the GIL
_LISTED = 1024  # values in one batch of a scan
_OPEN_SCANS = 16  # each holds a descriptor until it ends, so the oldest is then dropped
_TICK = 1000  # nanoseconds between stamps, as some file systems keep only microseconds


class DirectoryStore:
    memory = ("cpu",)
    batch = 65_536

    def __init__(self, path: str, limit: int, timeout: float) -> None:
        self._path, self._limit = path, limit
        self._quota = DirectoryQuota(path, limit, self._report_evicted)
        self._lookups = FileThreads("akv-directory-has", 2, timeout)
        self._reads = FileThreads("akv-directory-read", 4, timeout)
        self._small_reads = FileThreads("akv-directory-read-small", 1, timeout)
        self._writes = FileThreads("akv-directory-write", 2, timeout)
        self._touches = FileThreads("akv-directory-touch", 1, timeout)
        self._last_stamp = 0
        self._cached: CachedFiles | None = None
        self._on_evicted: Callable[[Sequence[str]], None] | None = None
        self._scans: dict[bytes, Iterator[tuple[str, FileStatus]]] = {}

    @property
    def reads_cached(self) -> bool:
        return self._cached is not None

    def capacity(self, size: int) -> int:
        """Leave a margin, because a value counts twice while it is moved into place."""
        most = self._limit // charge(size)
        return most - 2 * most // BATCHES

    def on_evicted(self, callback: Callable[[Sequence[str]], None]) -> None:
        self._on_evicted = callback

    async def start(self, regions: list[Region]) -> None:
        self._loop = asyncio.get_running_loop()
        with suppress(TimeoutError):  # a mount whose server is down
            await self._writes.run(lambda _: self._prepare())

    async def has(self, names: Sequence[str]) -> list[bool]:
        return await self._lookups.run(lambda _: exist(self._quota.entries, names))

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        small = sum(map(len, buffers)) < _SMALL * len(buffers)
        threads = self._small_reads if small else self._reads
        return await threads.run(lambda call: self._read_all(call, names, buffers))

    def read_cached(self, name: str, buffer: memoryview) -> bool:
        return self._cached is not None and self._cached.read(name, buffer)

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        values = dict(zip(names, buffers, strict=True))
        await self._writes.run(lambda call: self._write(call, values))

    async def touch(self, names: Sequence[str]) -> None:
        await self._touches.run(lambda _: self._touch(names))

    async def delete(self, names: Sequence[str]) -> None:
        await self._writes.run(lambda _: self._quota.remove(names))

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        """A cursor stands for an open folder, since an offset in one may not survive a deletion."""
        values = values_in(self._quota.entries) if cursor is None else self._scans.pop(cursor, None)
        if values is None:
            raise OSError("the directory's scan is no longer open: start it again")
        try:
            batch = await self._lookups.run(
                lambda _: [(name, status.size) for name, status in islice(values, _LISTED)]
            )
        except FileNotFoundError:
            return [], None
        if len(batch) < _LISTED:
            return batch, None
        if len(self._scans) == _OPEN_SCANS:
            del self._scans[next(iter(self._scans))]
        self._scans[cursor := secrets.token_bytes(8)] = values
        return batch, cursor

    async def close(self) -> None:
        self._on_evicted = None
        self._scans.clear()
        for threads in self._lookups, self._reads, self._small_reads, self._writes, self._touches:
            threads.stop()

    def _report_evicted(self, names: list[str]) -> None:
        if callback := self._on_evicted:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback, names)

    def _prepare(self) -> None:
        try:
            if not os.path.isdir(self._quota.entries):
                self._quota.make_folders()
        except OSError as error:
            read_only = error.errno in _READ_ONLY and os.path.isdir(self._path)
            if not read_only and error.errno not in _FULL:
                reason = "Not a directory" if error.errno == errno.EEXIST else error.strerror
                raise OSError(f"cannot keep a store in {error.filename!r}: {reason}") from error
        self._cached = CachedFiles.of(self._quota.entries)

    def _read_all(
        self, call: FileCall, names: Sequence[str], buffers: Sequence[memoryview]
    ) -> list[int | None]:
        try:
            with opened(self._quota.entries, os.O_DIRECTORY) as folder:
                pairs = zip(names, buffers, strict=True)
                return [self._read(call, folder, name, buffer) for name, buffer in pairs]
        except FileNotFoundError:
            return [None] * len(names)

    def _read(self, call: FileCall, folder: int, name: str, buffer: memoryview) -> int | None:
        try:
            file = os.open(name, _READING, dir_fd=folder)
        except OSError as error:
            if error.errno in _NO_VALUE:
                return None
            raise
        try:
            if not stat.S_ISREG((status := os.fstat(file)).st_mode):
                return None
            done, wanted = 0, min(status.st_size, len(buffer))
            while done < wanted:
                with call:
                    count = os.readv(file, [buffer[done:wanted]])
                if not count:
                    return done
                done += count
            return status.st_size
        finally:
            os.close(file)

    def _write(self, call: FileCall, values: _Values) -> None:
        for batch, size in self._batches(values):
            for retries in reversed(range(_RETRIES_WHEN_FULL + 1)):
                try:
                    self._write_batch(call, batch, size)
                    break
                except OSError as error:
                    if not (error.errno in _FULL and retries and self._quota.free(2 * size)):
                        raise

    def _batches(self, values: _Values) -> Iterator[tuple[_Values, int]]:
        batch: _Values = {}
        size = 0
        for name, buffer in values.items():
            if (cost := charge(len(buffer))) > self._limit:
                raise OSError(f"a value of {len(buffer)} bytes exceeds max_bytes={self._limit}")
            if batch and size + cost > self._limit // BATCHES:
                yield batch, size
                batch, size = {}, 0
            batch[name] = buffer
            size += cost
        if batch:
            yield batch, size

    def _write_batch(self, call: FileCall, values: _Values, size: int) -> None:
        while True:
            call.check()
            try:
                with self._quota.room_for(size) as reservation:
                    for name, buffer in values.items():
                        self._write_file(call, f"{reservation}/{name}", buffer)
                    self._quota.commit(
                        reservation, {name: len(each) for name, each in values.items()}
                    )
                return
            except FileNotFoundError:
                self._quota.make_folders()

    def _write_file(self, call: FileCall, path: str, buffer: memoryview) -> None:
        with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            done = 0
            while done < len(buffer):
                with call:
                    done += os.write(file, buffer[done:])
            os.utime(file, ns=self._stamp())

    def _touch(self, names: Sequence[str]) -> None:
        try:
            with opened(self._quota.entries, os.O_DIRECTORY) as folder:
                for name in names:
                    with suppress(FileNotFoundError):
                        os.utime(name, ns=self._stamp(), dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_READ_ONLY):
                raise

    def _stamp(self) -> tuple[int, int]:
        """Return a time of use that is later than every earlier one, as `utime` takes it.

        The kernel's own timestamps move only once in a few milliseconds, which would lose the
        order.
        """
        self._last_stamp = stamp = max(time.time_ns(), self._last_stamp + _TICK)
        return stamp, stamp
