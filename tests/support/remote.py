"""A worker in a process of its own, which a test may freeze or kill."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import akv
import akv_nixl.agent
from akv.cli.children import serve
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate, install
from tests.support.workers import PATHS, Worker


class _Freezer(list):
    def append(self, ranges):
        super().append(ranges)
        if len(self) == 1:
            os.kill(os.getpid(), signal.SIGSTOP)


class Remote:
    async def start(self, shape, path, listen="tcp://127.0.0.1:0"):
        self._gate = Gate()
        install(lambda: self._gate)
        kv, self._exits = Kv(**shape), AsyncExitStack()
        runtime = akv.Runtime(kv.cache, SCOPE, listen=listen, **PATHS[path])
        self._worker = Worker(kv, await self._exits.enter_async_context(runtime))
        return runtime.endpoint

    async def freeze_at_next_write(self):
        """Stop the whole process between deciding to submit and submitting."""
        self._gate.writes = _Freezer()

    async def send(self, ticket):
        self._worker.send(akv.Ticket.from_dict(ticket), aux=os.getpid())

    async def stop_polling(self):
        """Over TCP, writes then stay pending, while the control plane goes on."""
        akv_nixl.agent.Agent.progress = lambda _: None

    async def receive(self, ticket, pages=None):
        self._ticket = akv.Ticket.from_dict(ticket)
        self._transfer = self._worker.receive(self._ticket, pages)
        await self._worker.runtime.connect(self._ticket.source)

    async def received(self):
        await self._transfer
        return self._worker.holds(self._ticket)

    async def stop(self):
        await self._exits.aclose()


if __name__ == "__main__":
    asyncio.run(serve(Remote()))
