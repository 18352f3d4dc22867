"""A real directory store behind a `faulty://` URL, which a test can stall and break."""

import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path

from akv.runtime import load_backends as routes
from akv_stores import directory


def files_of(folder):
    """The entries of a directory store, the least recently used first."""
    return sorted(
        Path(folder).glob("akv-store/entries/*"), key=lambda path: path.stat().st_mtime_ns
    )


async def listed(lent):
    return {name: size async for batch in lent.scan() for name, size in batch}


class Faulty:
    memory, batch = ("cpu",), 65536
    reads_cached = False  # so that every read can be stalled

    def __init__(self, folder):
        self.folder, self.url = folder, f"faulty://{folder.name}"
        self.calls, self.errors, self.gates, self.waiting = Counter(), {}, {}, Counter()
        self.specs, self.regions = [], None

    def stall(self, method):
        self.gates[method] = asyncio.Event()

    def resume(self):
        while self.gates:
            self.gates.popitem()[1].set()

    def create(self, spec):
        self.specs.append(spec)
        return self

    def __getattr__(self, method):
        async def call(*arguments):
            self.calls[method] += 1
            if method == "start":  # not on `create`: a runtime that is refused would replace it
                spec = replace(self.specs[-1], url=self.folder.as_uri(), timeout=60)
                self._inner = directory.create(spec)
                (self.regions,) = arguments
            if method in self.gates:
                self.waiting[method] += 1
                await self.gates[method].wait()
            if method in self.errors:
                raise self.errors[method]
            return await getattr(self._inner, method)(*arguments)

        return call


def install(monkeypatch, tmp_path):
    """Return what makes a `Faulty` of a given name."""
    stores, factory_of = {}, routes.factory_of

    def make(name="store"):
        store = Faulty(tmp_path / name)
        stores[store.url] = store
        return store

    def find(group, scheme, what):
        if scheme == "faulty":
            return lambda spec: stores[spec.url].create(spec)
        return factory_of(group, scheme, what)

    monkeypatch.setattr(routes, "factory_of", find)
    return make
