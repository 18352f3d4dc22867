"""A real transport, with a gate in front of its writes."""

import asyncio
import threading
from collections import Counter

import akv_nixl
import akv_tcp


class Gate:
    """While it is shut, a submitted write waits before its bytes move, as on a stalled network."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.opened.set()
        self.reached = asyncio.Event()
        self.writes = []
        self.submit_error = self.poll_error = self.connect_error = self.close_error = None
        self.closed = self.abandoned = 0
        self.revoked = Counter()  # inlets and outlets that have closed
        self.allowed = []  # grants
        self.hearing = threading.Event()
        self.hearing.set()
        self.slots_only = False  # as if the transport could not reach the cache's memory
        self.regions = None  # at the start
        self.inlets = {}  # what each open one expects

    def shut(self):
        self.opened.clear()
        self.reached.clear()

    def open(self):
        self.opened.set()
        self.hearing.set()
        for inlet, writes in self.inlets.items():
            inlet.expect(writes)

    def deafen(self):
        """On a network path, have inlets leave what arrives in their sockets until `open`."""
        self.hearing.clear()


def install(gate_for, patch=setattr):
    """Put `gate_for()` in front of each transport that is built from now on."""
    for module in akv_nixl, akv_tcp:

        def create(spec, inner=module.create):
            return _Transport(inner(spec), gate_for())

        patch(module, "create", create)


class _Wrapper:
    def __init__(self, inner, gate):
        self._inner, self._gate = inner, gate

    def __getattr__(self, name):
        return getattr(self._inner, name)

    async def _revoke(self, kind):
        if self._gate.close_error:
            raise self._gate.close_error
        await self._inner.close()
        self._gate.revoked[kind] += 1


class _Transport(_Wrapper):
    @property
    def in_place(self):
        return self._inner.in_place and not self._gate.slots_only

    async def start(self, regions):
        self._gate.regions = regions
        await self._inner.start(regions)

    async def open_inlet(self):
        return _Inlet(await self._inner.open_inlet(), self._gate)

    async def open_outlet(self):
        return _Outlet(await self._inner.open_outlet(), self._gate)

    async def close(self):
        self._gate.closed += 1
        await self._inner.close()

    def abandon(self):
        self._gate.abandoned += 1
        self._inner.abandon()


class _Inlet(_Wrapper):
    def allow(self, grant, spans):
        self._gate.allowed.append(grant)
        self._inner.allow(grant, lambda: self._gate.hearing.wait() and spans())

    def expect(self, writes):
        self._gate.inlets[self._inner] = writes
        self._inner.expect(writes if self._gate.hearing.is_set() else 0)

    async def close(self):
        self._gate.inlets.pop(self._inner, None)
        await self._revoke("inlet")


class _Outlet(_Wrapper):
    async def connect(self, host, metadata):
        if self._gate.connect_error:
            raise self._gate.connect_error
        return _Connection(await self._inner.connect(host, metadata), self._gate)

    async def close(self):
        await self._revoke("outlet")


class _Connection(_Wrapper):
    async def submit(self, grant, ranges):
        self._gate.writes.append(ranges)
        self._gate.reached.set()
        if self._gate.submit_error:
            raise self._gate.submit_error
        return _Handle(lambda: self._inner.submit(grant, ranges), self._gate)


class _Handle:
    def __init__(self, submit, gate):
        self._submit, self._gate, self._inner = submit, gate, None

    async def done(self):
        if self._gate.poll_error:
            raise self._gate.poll_error
        await self._gate.opened.wait()
        if self._submit is not None:
            submit, self._submit = self._submit, None
            self._inner = await submit()
        if self._inner is None:
            raise OSError("the submission failed")
        await self._inner.done()
