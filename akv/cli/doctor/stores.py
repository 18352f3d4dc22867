"""Trying a store with a write, a lookup, a read and a delete of one small value."""

import asyncio
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import unquote, urlsplit

import anyio.to_thread
import numpy as np

from akv.backends import Listable, Region
from akv.backends.locations import without_secrets
from akv.cli.doctor.finding import Finding
from akv.prefix.tier import Tier
from akv.runtime.load_backends import locate, tier_of
from akv.settings import StoreSettings

T = TypeVar("T")

_VALUE_BYTES = 1024
_SAMPLED = 8  # entries, as any one may be removed meanwhile
_LONGEST_STEP = 30.0
_GRACE = 1.0  # for a store to report its own timeout
_REMEDIES = {
    r"ssl|certificate": "give the server's CA in the store's options, and use its certified name",
    r"is a sentinel|need a sentinel": "give a sentinel's address, and the right name as master",
    r"only database 0|DB index": "correct the database's number in the store's URL",
    r"ClusterDown|cluster's nodes": "repair the cluster, until CLUSTER INFO says cluster_state:ok",
    r"profile in ~/.aws": "correct the profile, or name another with the option profile",
    r"s3:GetObject": "allow s3:GetObject, s3:PutObject and s3:DeleteObject under the prefix",
    r"SlowDown|status code: (429|503)": "the server is busy: try again later, or raise timeout",
    r"authentic|password|no permissions|credential|\b40[13]\b|refuses": (
        "check the store's login, and that it may read, write and delete there"
    ),
    r"read.?only": "make it writable, or set publish = false for it",
    r"permission denied|not permitted": "run as the directory's owner, or mount one of your own",
    r"maxmemory": "give Redis more memory, or a maxmemory-policy such as allkeys-lru",
    r"no space|quota": "free some of its disk, or lower max_bytes to fit",
    r"not a directory": "give the path of a directory",
    r"NoSuchBucket|\b404\b": "create the bucket, or correct its name and region",
    r"did not answer": "see that it runs and that no firewall is in the way, or raise timeout",
    r"connect|error sending request": "start the server, or correct its host and port",
    r"": "check the store's URL and options, and its own log",
}


class _StepError(Exception):
    pass


async def examine(check: str, settings: StoreSettings) -> Finding:
    place = locate(settings)
    settings = replace(settings, timeout=min(settings.timeout, _LONGEST_STEP))
    try:
        if place.scheme == "file":
            path = Path(unquote(urlsplit(place.url).path, errors="surrogateescape"))
            return await _directory(check, path, settings)
        if place.scheme.startswith(("redis", "valkey")):  # the value expires if the delete fails
            settings = replace(settings, options={**settings.options, "ttl": "60"})
        test = _StoreTest(settings, look_for_entry=place.scheme == "s3")
        done = await test.run()
        if test.unproven:
            detail = f"{place.name}: the login may not list, so a denied read looks like a miss"
            remedy = "allow s3:ListBucket, or see that the login has s3:GetObject"
            return Finding(check, "warning", detail, remedy)
        return Finding(check, "ok", f"{place.name}: {done}")
    except _StepError as error:
        cause = without_secrets(str(error), place.url, settings.options)
        remedy = next(text for sign, text in _REMEDIES.items() if re.search(sign, cause, re.I))
        return Finding(check, "error", f"{place.name}: {cause}", remedy)


async def _directory(check: str, path: Path, settings: StoreSettings) -> Finding:
    """Try a directory store. Writes go to a scratch store, so that the real one is unchanged.

    Otherwise a doctor with a lower `max_bytes` than the workers' would evict their entries, and a
    doctor that is run as root would leave folders that the workers cannot open.
    """

    def step(name: str, work: Callable[[], T]) -> Awaitable[T]:
        return _step(name, anyio.to_thread.run_sync(work, abandon_on_cancel=True), settings.timeout)

    root = path / "akv-store"
    if exists := await step("start", (root / "entries").is_dir):
        done = await _StoreTest(replace(settings, publish=False)).run()
    if not settings.publish:
        if exists:
            return Finding(check, "ok", f"{path}: {done}")
        detail = f"{path}: there is no store there, so every lookup misses"
        return Finding(check, "warning", detail, "mount the directory that the publishers use")
    nearest = await step("start", lambda: next(filter(os.path.lexists, [root, *root.parents])))
    scratch = await step("write", partial(tempfile.mkdtemp, prefix="akv-doctor-", dir=nearest))
    try:
        done = await _StoreTest(replace(settings, url=Path(scratch).as_uri())).run()
    finally:
        await step("delete", partial(shutil.rmtree, scratch))
    note = "" if exists else ", and the first worker to start will make the store"
    return Finding(check, "ok", f"{path}: {done}{note}")


class _StoreTest:
    """With `look_for_entry`, a store that may not be written is tried on one of its own entries.

    Attributes:
        unproven: The store would not list its entries for that.
    """

    def __init__(self, settings: StoreSettings, *, look_for_entry: bool = False) -> None:
        self._look_for_entry, self.unproven = look_for_entry, False
        self._settings, self._store = settings, cast(Tier, tier_of(settings)).store
        self._names, self._value = [secrets.token_hex(33)], secrets.token_bytes(_VALUE_BYTES)
        self._memory = np.frombuffer(bytearray(self._value + bytes(_VALUE_BYTES)), np.uint8)
        self._step = partial(_step, timeout=settings.timeout + _GRACE)

    async def run(self) -> str:
        """Return a sentence that says what has worked, or raise `_StepError`."""
        try:
            region = Region(self._memory.ctypes.data, self._memory.size)
            await self._step("start", self._store.start([region]))
            if not self._settings.publish:
                await self._read(written=False)
                if self._look_for_entry:
                    await self._find_an_entry()
                return "a lookup and a read work; publish is off, so nothing was written"
            await self._write_and_delete()
            read = "a read" if self._settings.fetch else "a lookup"
            return f"a write, {read} and a delete work"
        finally:
            with suppress(_StepError):
                await self._step("close", self._store.close())

    async def _find_an_entry(self) -> None:
        async def listed() -> list[str]:
            try:
                batch, _ = await cast(Listable, self._store).scan(None)
            except PermissionError:
                batch, self.unproven = [], True
            return [name for name, _ in batch[:_SAMPLED]]

        names = await self._step("listing", listed())
        if names and not any(await self._step("lookup", self._store.has(names))):
            raise _StepError("the lookup failed: reading what is listed needs s3:GetObject")

    async def _write_and_delete(self) -> None:
        try:
            source = self._memory.data[:_VALUE_BYTES]
            await self._step("write", self._store.write(self._names, [source]))
            await self._read(written=True)
        except _StepError:
            with suppress(_StepError):  # even a write that failed may have left its value
                await self._step("delete", self._store.delete(self._names))
            raise
        try:
            await self._step("delete", self._store.delete(self._names))
            if any(await self._step("lookup", self._store.has(self._names))):
                raise _StepError("the delete failed: the value is still there")
        except _StepError as error:
            raise _StepError(f"{error} (the value is named {self._names[0]})") from None

    async def _read(self, *, written: bool) -> None:
        found = await self._step("lookup", self._store.has(self._names))
        if written and not all(found):
            raise _StepError("the lookup failed: the value that was just written is not there")
        if self._settings.fetch or not written:
            target = self._memory.data[_VALUE_BYTES:]
            sizes = await self._step("read", self._store.read(self._names, [target]))
            if written and (list(sizes), bytes(target)) != ([_VALUE_BYTES], self._value):
                raise _StepError("the read failed: the value is not the one that was written")


async def _step(name: str, call: Awaitable[T], timeout: float) -> T:
    task = asyncio.ensure_future(call)  # a store's calls must not be cancelled
    if not (await asyncio.wait([task], timeout=timeout))[0]:
        raise _StepError(f"the {name} failed: it did not answer within {timeout:g} s")
    if error := task.exception():
        raise _StepError(f"the {name} failed: {str(error) or repr(error)}")
    return task.result()
