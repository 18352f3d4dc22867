"""Limiting how much memory stalled peers can leave in quarantine."""

from akv.copy.orders import MOST_SLOTS
from akv.protocol.context import CoreContext
from akv.protocol.peers import Peer
from akv.protocol.receiver.records import OutgoingClaim


class QuarantineBudget:
    """Counts memory when it is granted, because any grant may end in quarantine.

    A grant in place counts as all the pages of its receive, because they are released together.
    Pages may not use up the whole budget, so that healthy peers can still be served through slots.
    """

    def __init__(self, context: CoreContext) -> None:
        self._settings, self._slot_bytes = context.settings, context.profile.slot_bytes
        slots = min(max(path.slots for path in context.profile.paths), MOST_SLOTS)
        self._for_pages = context.settings.quarantine_bytes - slots * self._slot_bytes
        self._exposed = 0

    def could_fit(self, pages: int) -> bool:
        """Whether that many bytes of pages fit when nothing else is exposed."""
        return pages <= min(self._settings.peer_quarantine_bytes, self._for_pages)

    def fits_pages(self, claim: OutgoingClaim, peer: Peer) -> bool:
        for_peer, overall = _cost(claim)
        return bool(claim.in_place) or (
            peer.exposed + for_peer <= self._settings.peer_quarantine_bytes
            and self._exposed + overall <= self._for_pages
        )

    def room_for_slots(self, peer: Peer) -> int:
        """How many more slots this peer may be lent."""
        own = self._settings.peer_quarantine_bytes - peer.exposed
        return min(own, self._settings.quarantine_bytes - self._exposed) // self._slot_bytes

    def count_slots(self, peer: Peer, change: int) -> None:
        peer.exposed += change * self._slot_bytes
        self._exposed += change * self._slot_bytes

    def charge_pages(self, claim: OutgoingClaim, peer: Peer) -> None:
        self._add(claim, peer, +1)
        claim.receive.in_place += not claim.in_place
        claim.in_place += 1

    def refund_pages(self, claim: OutgoingClaim, peer: Peer) -> None:
        claim.in_place -= 1
        claim.receive.in_place -= not claim.in_place
        self._add(claim, peer, -1)

    def _add(self, claim: OutgoingClaim, peer: Peer, sign: int) -> None:
        for_peer, overall = _cost(claim)
        peer.exposed += sign * for_peer
        self._exposed += sign * overall


def _cost(claim: OutgoingClaim) -> tuple[int, int]:
    """Return what one more grant in place adds to its peer's count, and to the total."""
    receive = claim.receive
    return 0 if claim.in_place else receive.size, 0 if receive.in_place else receive.size
