"""Keeping quarantine within its budgets, by counting memory from the moment it is granted."""

from akv.protocol.peers import Peer
from akv.protocol.receiver.records import Claim, Grant
from akv.settings import Settings, slots_per_direction


class Budget:
    """Any grant may end in quarantine, and by then it is too late to refuse it.

    A grant in place exposes all the pages of its receive, since they are released together. Pages
    leave room for the working slots, so that healthy peers can still be served through those.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._for_pages = (
            settings.quarantine_bytes - slots_per_direction(settings) * settings.slot_bytes
        )
        self._exposed = 0

    def could_fit(self, pages: int) -> bool:
        """Whether that many bytes of pages fit when nothing else is exposed."""
        return pages <= min(self._settings.peer_quarantine_bytes, self._for_pages)

    def fits_pages(self, claim: Claim, peer: Peer) -> bool:
        return bool(claim.in_place) or self._fits(peer, *_cost(claim), self._for_pages)

    def fits_slot(self, peer: Peer) -> bool:
        size = self._settings.slot_bytes
        return self._fits(peer, size, size, self._settings.quarantine_bytes)

    def charge(self, grant: Grant) -> None:
        self._add(grant, +1)
        if grant.slot is None:
            grant.claim.receive.in_place += not grant.claim.in_place
            grant.claim.in_place += 1

    def refund(self, grant: Grant) -> None:
        if grant.slot is None:
            grant.claim.in_place -= 1
            grant.claim.receive.in_place -= not grant.claim.in_place
        self._add(grant, -1)

    def _add(self, grant: Grant, sign: int) -> None:
        size = self._settings.slot_bytes
        for_peer, overall = _cost(grant.claim) if grant.slot is None else (size, size)
        grant.feed.session.counterpart.exposed += sign * for_peer
        self._exposed += sign * overall

    def _fits(self, peer: Peer, for_peer: int, overall: int, limit: int) -> bool:
        return (
            peer.exposed + for_peer <= self._settings.peer_quarantine_bytes
            and self._exposed + overall <= limit
        )


def _cost(claim: Claim) -> tuple[int, int]:
    """What one more grant in place exposes to its writer, and to all writers together."""
    receive = claim.receive
    return 0 if claim.in_place else receive.size, 0 if receive.in_place else receive.size
