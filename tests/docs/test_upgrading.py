"""The recipe of docs/upgrading.md, with that page's own router, on processes under traffic."""

import asyncio
import itertools
import os
import re
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

import pytest
import torch

import akv
from akv.protocol import wire
from tests.support.caches import Kv
from tests.support.forks import preload
from tests.support.remote import child_serving
from tests.support.snippets import ROOT, blocks
from tests.support.workers import fails, free_address, name_of, options_for, until

preload(__name__)

pytestmark = pytest.mark.host_only

PAGES, CLIENTS = 128, 2
PATIENCE = 600  # longer than a test may take, so that no deadline ends a transfer or frees a page


class Release(NamedTuple):
    newest_protocol: int = 2
    weights: int = 1


class Server:
    """Runs in a worker's process. No call waits for a transfer, so that requests overlap."""

    async def start(self, release, path):
        torch.set_num_threads(1)
        wire.VERSIONS = wire.Versions(release.newest_protocol, 2)
        self._weights, self._kv = release.weights, Kv(PAGES, page_tokens=16, dim=32)
        self._pool, self._streams, self._receives = akv.PagePool(self._kv.cache), {}, {}
        self._runtime = akv.Runtime(
            self._kv.cache,
            akv.Scope(model="toy", revision=str(release.weights)),
            settings=akv.Settings(drain_timeout=PATIENCE),
            **options_for(path),
        )
        self._probes, self._paths, self._wrong = itertools.count(), set(), []
        started, terminated = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)

        async def serve():
            async with self._runtime:
                started.set()
                await terminated.wait()

        self._serving = asyncio.create_task(serve())
        await until(lambda: started.is_set() or self._serving.done())

    async def request(self, name, arguments):
        """Return the result of a method, or its error as a worker would put it in a reply."""
        try:
            return await getattr(self, name)(*arguments), None
        except akv.AkvError as error:
            return None, error.to_dict()

    async def offer(self, number, attempt):
        """Compute a prompt, and stream all but its last layer."""
        source, tokens = self._runtime.endpoint, 1 + number * 37 % 200
        ticket = akv.Ticket(str(number), attempt=attempt, source=source, tokens=tokens)
        pages = await self._pool.allocate(tokens)
        try:
            self._kv.fill(pages, tokens, self._salt(ticket))
            self._streams[ticket] = self._runtime.stream(ticket, claim_timeout=PATIENCE)
            self._streams[ticket].feed(pages, layers=[0])
        finally:
            self._pool.free(pages)
        return ticket

    async def finish(self, ticket):
        self._streams[ticket].finish()

    async def withdraw(self, ticket):
        self._streams.pop(ticket).cancel()

    async def receive(self, ticket):
        pages = await self._pool.allocate(ticket.tokens)
        try:
            self._kv.poison(pages)
            transfer = self._runtime.receive(ticket, pages, timeout=None)
        except akv.AkvError:
            self._pool.free(pages)
            raise

        async def decode():
            try:
                await transfer
                self._paths |= set(self._runtime.statistics().paths)
                if not self._kv.holds(pages, ticket.tokens, self._salt(ticket)):
                    self._wrong.append(ticket)
            finally:
                self._pool.free(pages)

        self._receives[ticket] = asyncio.create_task(decode())

    async def has_received(self, ticket):
        if done := self._receives[ticket].done():
            self._receives.pop(ticket).result()
        return done

    async def is_draining(self):
        ticket = akv.Ticket(f"probe {next(self._probes)}", source=self._runtime.endpoint, tokens=1)
        try:
            self._runtime.stream(ticket).cancel()
        except akv.ClosedError:
            return True
        return False

    async def is_idle(self):
        return self._pool.free_pages == PAGES and not self._runtime.held()

    async def has_closed(self):
        return self._serving.done() and all(task.done() for task in self._receives.values())

    async def stop(self):
        await self._serving
        return self._runtime.closed_clean, self._pool.free_pages, self._wrong, self._paths

    def _salt(self, ticket):
        """The bytes depend on the request, its attempt and the weights."""
        return (int(ticket.key) * 8 + ticket.attempt) * 4 + self._weights


class Request:
    """If `stop_before` names a step, its first attempt waits there until `go_on` is set."""

    def __init__(self, number, stop_before=None):
        self.number, self.errors, self._stop_before = number, [], stop_before
        self.stopped, self.go_on = asyncio.Event(), asyncio.Event()

    async def before(self, step):
        if step == self._stop_before:
            self.stopped.set()
            await self.go_on.wait()

    @asynccontextmanager
    async def noting_errors(self):
        try:
            yield
        except akv.AkvError as error:
            self.errors.append((type(error), error.retry))
            raise


class Offer(NamedTuple):
    """What the page's router passes from prefill to decode."""

    ticket: akv.Ticket
    request: Request
    prefill: "Client"


class Client:
    """The router's connection to one worker, with the two calls that the page assumes."""

    def __init__(self, child, release):
        self.child, self.release, self.served = child, release, 0
        self._turn = asyncio.Lock()  # the pipe carries one call at a time

    @asynccontextmanager
    async def offer(self, request, attempt):
        await request.before("offer")
        async with request.noting_errors():
            ticket = await self.call("offer", request.number, attempt)
        try:
            yield Offer(ticket, request, self)
            self.served += 1
        finally:
            with suppress(akv.PeerLostError):
                await self.call("withdraw", ticket)

    async def receive(self, offer):
        ticket, request, prefill = offer
        async with request.noting_errors():
            await request.before("receive")
            await self.call("receive", ticket)
            await request.before("finish")
            with suppress(akv.ConfigError):  # it was finished for a decode worker that did not fit
                await prefill.call("finish", ticket)
            await self.until("has_received", ticket)
        self.served += 1

    async def call(self, name, *arguments):
        async with self._turn:
            if self.child.killed:
                raise akv.PeerLostError("the connection to the worker has broken")
            result, error = await self.child.call("request", name=name, arguments=arguments)
            if name == "stop":
                await self.child.kill()
        if error:
            raise akv.AkvError.from_dict(error)
        return result

    async def until(self, name, *arguments):
        while not await self.call(name, *arguments):  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Fleet:
    def __init__(self, stack, tasks, path):
        self._stack, self._tasks, self._path = stack, tasks, path
        self.pools, self.requests = {"prefill": [], "decode": []}, []
        self._in_traffic = True
        (block,) = [each for each in blocks() if each.page == "upgrading.md"]
        exec(block.code, names := {"akv": akv})
        self._route = names["route"]

    async def add(self, role, release):
        """Step 1."""
        child = await self._stack.enter_async_context(child_serving(Server))
        self._stack.push_async_callback(child.kill)  # after a failure, its drain may never end
        await child.call("start", release=release, path=self._path)
        self.pools[role].append(Client(child, release))

    async def retire_oldest(self, role):
        """Steps 2 to 4, with a request at each stage of its way through the worker."""
        old, other = self.pools[role][0], "decode" if role == "prefill" else "prefill"
        fitting = [
            each for each in self.pools[other] if each.release.weights == old.release.weights
        ]
        late, *under_way = ["offer", "receive", "finish"][role == "decode" :]
        stopped = {
            step: await self._stopped_request(step, {role: [old], other: fitting[-1:]}, old)
            for step in ([late, *under_way] if fitting else [])
        }

        self.pools[role].remove(old)
        os.kill(old.child.pid, signal.SIGTERM)
        await old.until("is_draining")
        for step, (request, routing) in stopped.items():
            assert not await old.call("has_closed")
            request.go_on.set()
            await routing
            refused = [(akv.ClosedError, "prefill_again")] if step == late else []
            assert request.errors[:1] == refused
        await self._exit_of(old)

    async def every_worker_serves(self):
        """Wait for traffic through each worker that has a peer with the same weights."""
        prefills, decodes = (
            {each.release.weights for each in pool} for pool in self.pools.values()
        )
        usable = [each for each in self._workers() if each.release.weights in prefills & decodes]
        targets = [(each, each.served + 1) for each in usable]
        await until(lambda: all(each.served >= target for each, target in targets))

    @asynccontextmanager
    async def traffic(self):
        async def client():
            while self._in_traffic:
                await self._route(self._new_request(), *self.pools.values())

        clients = [self._tasks.create_task(client()) for _ in range(CLIENTS)]
        await self.every_worker_serves()
        yield
        self._in_traffic = False
        await asyncio.gather(*clients)
        for worker in self._workers():
            await worker.until("is_idle")  # before it closes, which would free any page that leaked
            os.kill(worker.child.pid, signal.SIGTERM)
        await asyncio.gather(*map(self._exit_of, self._workers()))

    def errors(self):
        return Counter(error for request in self.requests for error in request.errors)

    def _workers(self):
        return [*itertools.chain(*self.pools.values())]

    def _new_request(self, stop_before=None):
        self.requests.append(Request(len(self.requests), stop_before))
        return self.requests[-1]

    async def _stopped_request(self, step, chosen, old):
        """Route a request to the `chosen` workers. Its retries go to all but `old`."""
        request = self._new_request(step)
        routing = self._tasks.create_task(self._route(request, chosen["prefill"], chosen["decode"]))
        await request.stopped.wait()
        for name, pool in self.pools.items():
            chosen[name][:] = [each for each in pool if each is not old]
        return request, routing

    async def _exit_of(self, worker):
        await worker.until("has_closed")
        closed_clean, free_pages, wrong, paths = await worker.call("stop")
        assert (closed_clean, free_pages, wrong) == (True, PAGES, [])
        assert paths <= {name_of(self._path)}


@asynccontextmanager
async def fleet_under_traffic(path):
    """Two workers in each pool. A request that is lost fails the test at once."""
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        fleet = Fleet(stack, tasks, path)
        await asyncio.gather(*(fleet.add(role, Release()) for role in [*fleet.pools] * 2))
        async with fleet.traffic():
            yield fleet


TOO_LATE = {(akv.ClosedError, "prefill_again"), (akv.PeerLostError, "prefill_again")}


async def test_a_fleet_is_upgraded_and_then_half_rolled_back_one_worker_at_a_time():
    upgrade = Release(newest_protocol=3), ["prefill", "decode", "decode", "prefill"]
    rollback = Release(newest_protocol=2), ["decode", "prefill"]
    async with fleet_under_traffic("tcp") as fleet:  # NIXL's network path
        for release, order in upgrade, rollback:
            for role in order:
                await fleet.add(role, release)
                await fleet.retire_oldest(role)
                await fleet.every_worker_serves()
    assert set(fleet.errors()) <= TOO_LATE


async def test_new_weights_are_rolled_out_in_the_order_that_the_page_gives():
    new, unfit = Release(weights=2), (akv.IncompatiblePeerError, "same_ticket")
    async with fleet_under_traffic("plain") as fleet:
        for _ in range(2):
            await fleet.add("decode", new)
            await fleet.add("prefill", new)
            await until(lambda: fleet.errors()[unfit])
            for role in "prefill", "decode":
                await fleet.retire_oldest(role)
                await fleet.every_worker_serves()
    assert set(fleet.errors()) <= {unfit, *TOO_LATE}


async def test_a_ticket_that_outlives_its_source_fails_as_the_page_says(start):
    address, decode = free_address(), await start()
    old = await start(listen=address)
    ticket = old.ticket()
    await old.runtime.__aexit__(None, None, None)
    await fails(akv.TransferTimeoutError, decode.receive(ticket, [0, 1, 2], timeout=0.1))
    await start(listen=address)
    await fails(akv.SourceRestartedError, decode.receive(ticket, [3, 4, 5]))


def test_the_page_gives_each_error_its_real_advice():
    rows = re.findall(r"\| `(\w+Error)` \| `(\w+)` \|", (ROOT / "docs/upgrading.md").read_text())
    assert rows
    assert rows == [(name, getattr(akv, name).retry) for name, _ in rows]
