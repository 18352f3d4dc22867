"""The real NIXL transport, with a gate in front of its writes."""

import asyncio


class Gate:
    """While it is shut, a submitted write waits before its bytes move, as on a stalled network."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.opened.set()
        self.reached = asyncio.Event()
        self.writes = []
        self.submit_error = self.poll_error = self.connect_error = None
        self.closed = self.abandoned = 0

    def shut(self):
        self.opened.clear()
        self.reached.clear()

    def open(self):
        self.opened.set()


class GatedTransport:
    def __init__(self, inner, gate):
        self._inner, self._gate = inner, gate
        self.start, self.expect = inner.start, inner.expect

    async def connect(self, metadata):
        if self._gate.connect_error:
            raise self._gate.connect_error
        return _Connection(await self._inner.connect(metadata), self._gate)

    async def close(self):
        self._gate.closed += 1
        await self._inner.close()

    def abandon(self):
        self._gate.abandoned += 1
        self._inner.abandon()


class _Connection:
    def __init__(self, inner, gate):
        self._inner, self._gate = inner, gate
        self.close = inner.close

    async def submit(self, ranges):
        self._gate.writes.append(ranges)
        self._gate.reached.set()
        if self._gate.submit_error:
            raise self._gate.submit_error
        return _Handle(self._inner, ranges, self._gate)


class _Handle:
    def __init__(self, connection, ranges, gate):
        self._connection, self._ranges, self._gate = connection, ranges, gate

    async def done(self):
        if self._gate.poll_error:
            raise self._gate.poll_error
        await self._gate.opened.wait()
        await (await self._connection.submit(self._ranges)).done()
