"""Filling a fetch's pages from peers' memory tiers, with ordinary receives."""

import secrets
import time
from contextlib import aclosing

from akv.errors import AkvError, OverloadedError, TransferTimeoutError
from akv.outcomes import Result, Shortfall
from akv.prefix.catalog import PageNames
from akv.prefix.job import Receive, StoreJob
from akv.prefix.peers.remote import RemoteMemory
from akv.prefix.peers.sources import Candidates
from akv.ticket import Ticket

_PARTS_PER_TIMEOUT = 20  # a part is sized to take this share of the peer's timeout
_LEAST_PART = 1 << 20
_KEY_CHARACTERS = 200


class PeerReceives:
    """The part of one fetch that comes from peers.

    A receive moves its pages layer by layer, so one that stops early leaves no usable token. A
    prefix therefore comes in parts, and a peer that stalls still leaves the parts before. On a fast
    link one part is the whole prefix. With windows or state there is only one part.

    Attributes:
        arrived: How many leading tokens are in the pages, or 0 if this has not run.
        cause: Why there are no more, unless that is only that no peer has them.
    """

    def __init__(self, sources: Candidates, receive: Receive) -> None:
        self.sources, self._receive = sources, receive
        self.arrived = 0
        self.cause: Shortfall | None = None

    async def run(self, job: StoreJob, names: PageNames, have: int) -> None:
        self.arrived = have
        async with aclosing(self.sources.best_first(names, have)) as remotes:
            async for remote in remotes:
                async with remote.receiving:
                    await self._take(job, remote, names)
                if self.arrived == names.tokens:
                    return
        if self.sources.any_silent:
            self.cause = self.cause or "store_failed"

    async def _take(self, job: StoreJob, remote: RemoteMemory, names: PageNames) -> None:
        catalog, goal = job.context.catalog, names.tokens
        per_token = job.context.transfers.cache.layout.size(job.tables) / (goal - job.have)
        while self.arrived < goal:
            steps = max(1, int(remote.part_bytes / per_token / catalog.step))
            stop = min(goal, self.arrived + steps * catalog.step) if catalog.whole else goal
            size = (stop - self.arrived) * per_token
            # A part that cannot be cut gets longer, but leaves time for the tiers after this one.
            usual, left = remote.tier.settings.timeout, job.deadline - time.monotonic()
            timeout = max(usual, min(usual * size / remote.part_bytes, left / 2))
            key = f"{job.ticket.key[:_KEY_CHARACTERS]} {secrets.token_hex(8)}"
            if (offer := await remote.offer(names.up_to(stop), key, timeout)) is None:
                self.cause = "store_failed"
                return
            if offer.tokens < stop:
                remote.tier.counts["misses"] += (
                    goal - max(offer.tokens, self.arrived)
                ) // catalog.step
                goal = offer.tokens if catalog.whole else 0
            elif not await self._part(
                job, remote, Ticket(key, source=offer.sources, tokens=stop), timeout
            ):
                return

    async def _part(
        self, job: StoreJob, remote: RemoteMemory, ticket: Ticket, timeout: float
    ) -> bool:
        """Receive the ticket's tokens. Return only once the peer can no longer write the pages."""
        started = time.monotonic()
        try:
            record = self._receive(job, ticket, self.arrived, timeout)
        except AkvError as error:
            self.cause = "overloaded" if isinstance(error, OverloadedError) else "store_failed"
            return False
        await record.when_ended.wait()
        seconds = time.monotonic() - started
        if not isinstance(result := record.outcome, Result) and job.copying:  # we did not cancel it
            if isinstance(result, TransferTimeoutError):
                remote.part_bytes = max(_LEAST_PART, remote.part_bytes // 8)
            self.cause = "store_failed"
            remote.failed(str(result), moving=True)
        await record.when_released.wait()
        if not isinstance(result, Result):
            return False
        pages = (ticket.tokens - self.arrived) // job.context.catalog.step
        self.arrived = ticket.tokens
        job.moved += result.bytes
        remote.tier.counts.update(hits=pages, fetched_bytes=result.bytes)
        remote.moved()
        wanted = remote.tier.settings.timeout / _PARTS_PER_TIMEOUT
        fits = max(_LEAST_PART, int(result.bytes / seconds * wanted))
        # A short receive is mostly latency, so it does not show that the link is slow.
        remote.part_bytes = fits if seconds > wanted else max(fits, remote.part_bytes)
        return True
