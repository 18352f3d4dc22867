"""The tcp transport with one planted fault, which the option `lie` names."""

import asyncio
import ctypes
import os
from dataclasses import replace

from akv.backends import Ranges
from akv_tcp.transport import TcpTransport


class Liar(TcpTransport):
    def __init__(self, spec):
        super().__init__(replace(spec, options={}))
        self.lie = spec.options["lie"]

    async def start(self, regions):
        self.regions = regions
        await super().start(regions)

    async def open_inlet(self):
        inlet = await super().open_inlet()
        if self.lie == "inlet stays open":
            return Altered(inlet, close=nothing)
        return inlet

    async def open_outlet(self):
        outlet = await super().open_outlet()
        if self.lie == "outlet stays open":
            return Altered(outlet, close=nothing)
        if self.lie == "outlet waits for its peer":
            return Altered(outlet, close=asyncio.Event().wait)

        async def connect(host, metadata):
            if self.lie == "probe writes":
                ctypes.memset(self.regions[0].address, 0xFF, 1)
            connection = await outlet.connect(host, metadata)
            return Altered(connection, submit=lambda *write: self.submit(connection, *write))

        return Altered(outlet, connect=connect)

    async def submit(self, connection, grant, ranges):
        if self.lie == "done is early":  # the write starts only when the caller next waits
            self.late = asyncio.create_task(connection.submit(grant, ranges))
            return Altered(None, done=nothing)
        if self.lie == "ranges are dropped":
            ranges = Ranges(*(column[:1024] for column in ranges))
        return await connection.submit(grant, ranges)

    async def close(self):
        await super().close()
        if self.lie == "descriptor leaks":
            leaked.append(os.open(os.devnull, os.O_RDONLY))


class Altered:
    def __init__(self, original, **methods):
        self.original = original
        vars(self).update(methods)

    def __getattr__(self, name):
        return getattr(self.original, name)


async def nothing():
    pass


leaked = []
