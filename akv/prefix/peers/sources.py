"""Choosing which worker to take a prefix from: a router's hint, or a configured peer."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from akv.errors import UntrustedPeerError
from akv.prefix.catalog import PageNames
from akv.prefix.peers.remote import PeerLink, RemoteMemory
from akv.prefix.tier import BaseTier
from akv.settings import StoreSettings
from akv.telemetry.statistics import StoreStatistics
from akv.ticket import Endpoint
from akv.trust import TrustedPeers

Hint = str | Sequence[str] | None
"""The address or the endpoint of any rank of a worker, or its `sources`."""

_REMEMBERED_HINTS = 1024
_PATIENCE = 0.2  # of a peer's timeout, for a query: a healthy one answers in a few milliseconds


class PeerTier(BaseTier):
    """A `peer://` entry of `stores`. One more, with no address, takes the counts of all hints."""

    def __init__(self, settings: StoreSettings, name: str, address: str | None) -> None:
        super().__init__(replace(settings, publish=False), name)
        self.address = address


class PeerSources:
    """The workers that one runtime, or one `PrefixLookup`, may ask."""

    def __init__(self, tiers: Sequence[PeerTier], link: PeerLink, trusted: TrustedPeers) -> None:
        self._link, self._trusted = link, trusted
        self._hints = PeerTier(StoreSettings("peer://"), "peer://", None)
        self._configured = {t.address: self._remote(t.address, t) for t in tiers if t.address}
        self._hinted = OrderedDict[str, RemoteMemory]()

    def of(self, hint: Hint) -> "Candidates":
        """Raises `AddressError` or `UntrustedPeerError` for a hint that may not be dialled."""
        hinted = None if (address := self.check(hint)) is None else self._hinted_at(address)
        others = [each for each in self._configured.values() if each is not hinted]
        return Candidates(hinted, others)

    def statistics(self, tiers: Sequence[BaseTier]) -> dict[str, StoreStatistics]:
        """Return the counts of `tiers`, and those of the hints if there have been any."""
        listed = [*tiers, self._hints] if self._hinted else tiers
        return {tier.name: tier.statistics() for tier in listed}

    def check(self, hint: Hint) -> str | None:
        """Return a hint's address, or raise if it may not be dialled. Any thread may call this."""
        if hint is None:
            return None
        text = hint[0] if isinstance(hint, list | tuple) and hint else hint
        host, port, *_ = Endpoint.parse(text)  # type: ignore[arg-type]
        if not self._trusted.trusts(endpoint := Endpoint(host, port)):
            raise UntrustedPeerError(
                f"the source {endpoint.address} is not a trusted peer: "
                "if it should be, add it to this runtime's peers="
            )
        return endpoint.address

    def _hinted_at(self, address: str) -> RemoteMemory:
        if (remote := self._configured.get(address)) is None:
            remote = self._hinted.pop(address, None) or self._remote(address, self._hints)
            self._hinted[address] = remote
            if len(self._hinted) > _REMEMBERED_HINTS:
                self._hinted.popitem(last=False)
        return remote

    def _remote(self, address: str, tier: PeerTier) -> RemoteMemory:
        return RemoteMemory(address, tier, self._link, _PATIENCE * tier.settings.timeout)


class Candidates:
    """The workers that one lookup or one fetch may use. The hint comes first."""

    def __init__(self, hinted: RemoteMemory | None, others: Sequence[RemoteMemory]) -> None:
        self._hinted = None if hinted is None or hinted.is_us else hinted
        self._others = [each for each in others if not each.is_us]
        self.tiers = list({each.tier: None for each in (self._hinted, *self._others) if each})

    def __bool__(self) -> bool:
        return bool(self.tiers)

    @property
    def any_silent(self) -> bool:
        return any(each and each.silent for each in (self._hinted, *self._others))

    async def longest(self, names: PageNames, have: int) -> int:
        """Return the tokens of the first worker in `best_first` that has more than `have`."""
        async with aclosing(self.best_first(names, have)) as remotes:
            async for remote in remotes:
                if (tokens := await remote.longest(names)) > have:
                    return tokens
        return have

    async def best_first(self, names: PageNames, have: int) -> AsyncGenerator[RemoteMemory]:
        """Yield the hint. Then ask one rank of each other worker, and yield any that has more."""
        if self._hinted is not None:
            yield self._hinted
        if len(self._others) == 1:
            yield self._others[0]
        elif self._others:
            guesses = await asyncio.gather(*(each.guess(names) for each in self._others))
            ranked = sorted(zip(guesses, self._others, strict=True), key=lambda pair: -pair[0])
            for tokens, remote in ranked:
                if tokens > have and not remote.is_us:
                    yield remote
