"""Asking all the ranks of one worker about their memory tiers."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from akv.errors import AkvError, OverloadedError, PeerLostError, ProtocolError, error_text
from akv.log import log
from akv.prefix.breaker import CircuitBreaker
from akv.prefix.catalog import Catalog, PageNames
from akv.prefix.pacing import LoopBudget
from akv.prefix.tier import BaseTier
from akv.protocol.queries import MemoryAnswer, MemoryQuery
from akv.ticket import Endpoint

_ROUNDS = 3  # in which ranks with windows or state may find a prefix that all of them have
_WANTED_FOR = 60.0  # seconds after its last use, in which a silent worker is still tried
_FIRST_PART = 32 << 20
_ASKING, _RECEIVING = 16, 4  # at once; the rest of a burst waits, with no deadline
_STALLED = 0.05  # a timer that is later than this shows that our own loop was stalled


@dataclass
class PeerLink:
    """What it takes to ask any worker.

    Attributes:
        caller: The address by which peers know this engine.
        ask: Sends a query to an address. It raises an `AkvError`, and has no deadline.
        spawn: Runs a task until the runtime closes.
    """

    catalog: Catalog
    caller: str
    ask: Callable[[str, MemoryQuery], Awaitable[MemoryAnswer]]
    spawn: Callable[[Coroutine[Any, Any, None]], None]
    budget: LoopBudget


class PeerOffer(NamedTuple):
    """How many tokens all ranks have. If that is all that was asked for, they are sending them."""

    tokens: int
    sources: tuple[str, ...]


class RemoteMemory:
    """The memory tiers of the worker that has a rank at `address`.

    A call never raises. After a failure the worker counts as having nothing, and no request waits
    for it, until it has answered a query in the background.

    Attributes:
        tier: Has the timeout, and takes the counts.
        silent: It has failed, and has not answered since.
        part_bytes: How much to ask for in one receive, going by the speed of the last.
    """

    def __init__(self, address: str, tier: BaseTier, link: PeerLink, patience: float) -> None:
        self.address, self.tier, self.part_bytes = address, tier, _FIRST_PART
        self.receiving = asyncio.Semaphore(_RECEIVING)
        self._asking = asyncio.Semaphore(_ASKING)
        self._link, self._patience = link, patience
        self._ranks: Sequence[str] = [address]  # the one at `address` comes first
        self._advertised: Sequence[str] = ()  # the ranks' own names for themselves
        self._breaker = CircuitBreaker()
        self.silent = False
        self._wanted = time.monotonic()

    @property
    def is_us(self) -> bool:
        return self._link.caller in self._advertised

    async def guess(self, names: PageNames) -> int:
        """Return how many tokens one rank has, which is the most that all can have."""
        answers = await self._ask(self._query(names), every_rank=False)
        return self._least(answers, names)

    async def longest(self, names: PageNames) -> int:
        """Return how many leading tokens every rank can serve."""
        for _ in range(_ROUNDS):
            answers = await self._ask(self._query(names))
            tokens = self._least(answers, names)
            if not tokens or self._link.catalog.whole or all(a.tokens == tokens for a in answers):
                return tokens
            names = names.up_to(tokens)
        return 0

    async def offer(self, names: PageNames, key: str, timeout: float) -> PeerOffer | None:
        """Have every rank start a send of all of `names`. Return nothing if the worker fails."""
        if not (answers := await self._ask(self._query(names, key, timeout))):
            return None
        sources = [
            Endpoint.parse(self._address_of(answers[0], each.rank))._replace(
                incarnation=each.incarnation, memory=True
            )
            for each in sorted(answers, key=lambda each: each.rank)
        ]
        return PeerOffer(self._least(answers, names), tuple(map(str, sources)))

    def moved(self) -> None:
        self._breaker.recovered(moved=True)

    def failed(self, cause: str, *, moving: bool) -> None:
        self.tier.counts["errors"] += 1
        if not self.silent:
            self._link.spawn(self._probe())
            self.silent = True
        if rest := self._breaker.failed(moving=moving):
            fields = {"store": self.tier.name, "peer": self.address, "direction": "fetch"}
            log("warning", "store_failed", **fields, rest=rest, cause=cause)

    def _query(self, names: PageNames, key: str | None = None, timeout: float = 0) -> MemoryQuery:
        caller, catalog = self._link.caller, self._link.catalog
        return MemoryQuery(
            caller, catalog.digest, names.unit, catalog.lookahead, names.packed, key, timeout
        )

    def _least(self, answers: Sequence[MemoryAnswer], names: PageNames) -> int:
        tokens = min(names.tokens, min((each.tokens for each in answers), default=0))
        return tokens - tokens % self._link.catalog.step

    async def _ask(self, query: MemoryQuery, *, every_rank: bool = True) -> list[MemoryAnswer]:
        """Return the ranks' answers, or none if the worker is silent or fails."""
        self._wanted = time.monotonic()
        if not self.silent:
            async with self._asking:
                await self._link.budget.turn()
                if not self.silent:
                    return await self._try(query, every_rank=every_rank)
        self.tier.counts["skipped"] += 1
        return []

    async def _try(self, query: MemoryQuery, *, every_rank: bool) -> list[MemoryAnswer]:
        self.tier.counts["calls"] += 1
        try:
            answers = await _within(self._patience, self._gather(query, every_rank=every_rank))
        except OverloadedError:  # that is our own limit, and no fault of the worker's
            self.tier.counts["skipped"] += 1
        except (AkvError, OSError) as error:
            self.failed(error_text(error), moving=False)
        else:
            self._breaker.recovered(moved=False)
            return answers
        return []

    async def _gather(self, query: MemoryQuery, *, every_rank: bool) -> list[MemoryAnswer]:
        """Ask all known ranks at once. The first one's answer says who the others are now."""
        asked: dict[str, asyncio.Future[MemoryAnswer]] = {}

        def ask(address: str) -> asyncio.Future[MemoryAnswer]:
            if address not in asked:
                asked[address] = asyncio.ensure_future(self._link.ask(address, query))
            return asked[address]

        try:
            for address in self._ranks if every_rank else ():
                ask(address)
            first = _accepted(await ask(self.address))
            others = [each for rank, each in enumerate(first.ranks) if rank != first.rank]
            self._ranks, self._advertised = [self.address, *others], first.ranks
            if not every_rank:
                return [first]
            answers = [_accepted(await each) for each in list(map(ask, self._ranks))]
        finally:
            for each in asked.values():
                if not each.cancel() and not each.cancelled():
                    each.exception()  # this marks it as seen
        ranks = {(each.engine, each.rank) for each in answers}
        if ranks != {(first.engine, rank) for rank in range(len(first.ranks))}:
            raise ProtocolError("its ranks do not answer as those of one engine")
        return answers

    def _address_of(self, first: MemoryAnswer, rank: int) -> str:
        return self.address if rank == first.rank else first.ranks[rank]

    async def _probe(self) -> None:
        nothing = self._query(PageNames(b"", self._link.catalog.unit))
        try:
            while time.monotonic() < self._wanted + _WANTED_FOR:
                await asyncio.sleep(self._breaker.resting_until - time.monotonic())
                if await self._try(nothing, every_rank=True):
                    return
        finally:
            self.silent = False


async def _within(seconds: float, work: Awaitable[list[MemoryAnswer]]) -> list[MemoryAnswer]:
    """Wait for `work`. If our own loop was stalled, the answer may be unread, so wait once more."""
    loop = asyncio.get_running_loop()

    def check(due: float) -> None:
        late = loop.time() > due + _STALLED
        timeout.reschedule(loop.time() + seconds * late)

    try:
        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(seconds, check, loop.time() + seconds)
            try:
                return await work
            finally:
                timer.cancel()
    except TimeoutError:
        raise PeerLostError(f"no answer within {seconds:g} s") from None


def _accepted(answer: MemoryAnswer) -> MemoryAnswer:
    if answer.refusal is not None:
        raise PeerLostError(answer.refusal)
    return answer
