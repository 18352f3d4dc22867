"""Engines whose ranks are processes, started through `torch.distributed`."""

import asyncio
import gc
import os
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

import akv
from akv_nixl.agent import Agent
from tests.support.caches import SCOPE
from tests.support.forks import preload
from tests.support.gate import Gate, install
from tests.support.models import Family, Part, Rank, attention, logical
from tests.support.remote import child_serving
from tests.support.workers import options_for

preload(__name__)

MODEL = [
    Family("full", [0, 3], [attention(heads=4, dim=64)]),
    Family("window", [1, 4], [attention(heads=1, dim=64)], window=12, sinks=2),
    Family("mamba", [2], [Part("conv", {"channel": 6}, unit="request", sharded="channel")]),
]


class _Served:
    async def join(self, store, topology, rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        place = {"rank": rank, "world_size": topology.size, "timeout": timedelta(seconds=60)}
        dist.init_process_group("gloo", f"file://{store}", **place)
        self._gate, self._rank = Gate(), Rank(MODEL, topology, rank, seed=store.name)
        install(lambda: self._gate)

    async def start(self, path="local", scope=SCOPE, **options):
        self._exits, self._transfers = AsyncExitStack(), []
        settings = akv.Settings(stage_below=0, drain_timeout=0)
        options = options_for(path) | {"settings": settings, "ranks": akv.Ranks()} | options
        try:
            runtime = akv.Runtime(self._rank.cache, scope, **options)
            self._runtime = await self._exits.enter_async_context(runtime)
        except akv.AkvError as error:
            return error
        return runtime.sources

    async def give_up_starting(self):
        with suppress(TimeoutError):
            await asyncio.wait_for(self.start("plain"), 0.5)

    async def meet(self, sources):
        """Make contact with every rank, which opens this one's agents on a network path."""
        await self._runtime.connect(sources)

    async def attached(self):
        """Whether NIXL has an agent here, and whether the cache knows of a runtime."""
        agents = any(type(each) is Agent and each._agent for each in gc.get_objects())
        return agents, bool(self._rank.cache.internals.memory.registrars)

    async def feed(self, ticket, layers):
        self._tables = self._rank.draw_tables(ticket.tokens)
        self._rank.store(logical(MODEL, ticket.tokens), self._tables)
        self._transfers = [self._runtime.stream(ticket)]
        own = set(layers) & set(self._rank.cache.internals.layout.layers)
        self._transfers[0].feed(self._tables, layers=own)

    async def finish(self, aux=None):
        self._transfers[0].finish(aux=aux)

    async def receive(self, ticket):
        self._tables = self._rank.draw_tables(ticket.tokens)
        self._transfers = [self._runtime.receive(ticket, self._tables)]

    async def layer(self, layer):
        await self._transfers[0].layer(layer)

    async def shut_gate(self):
        self._gate.shut()

    async def at_gate(self):
        await self._gate.reached.wait()

    async def paths(self):
        return set(self._runtime.statistics().paths)

    async def outcome(self):
        """Wait for the release, and return the error or the result."""
        await self._transfers[0].released()
        return self._transfers[0].internals.outcome

    async def check(self, tokens):
        return self._rank.check(logical(MODEL, tokens), self._tables, tokens)

    async def agree(self):
        try:
            (verdict,) = await self._runtime.agree(self._transfers)
        except akv.PeerLostError as error:
            return error
        return verdict.ended, verdict.error and str(verdict.error), verdict.released

    async def stop(self):
        await self._exits.aclose()
        assert self._rank.cache.leased_pages == 0


class Engine(list):
    async def call(self, method, **arguments):
        alive = (rank for rank in self if not rank.killed)
        return await asyncio.gather(*(rank.call(method, **arguments) for rank in alive))


@asynccontextmanager
async def processes(topology, store):
    async with AsyncExitStack() as stack:
        ranks = [
            await stack.enter_async_context(child_serving(_Served)) for _ in range(topology.size)
        ]
        joins = (
            r.call("join", store=store, topology=topology, rank=n) for n, r in enumerate(ranks)
        )
        await asyncio.gather(*joins)
        yield Engine(ranks)
