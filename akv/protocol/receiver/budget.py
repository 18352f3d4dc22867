"""Keeping quarantine within its budgets, by counting memory from the moment it is granted."""

from akv.protocol.peers import Peer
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

    def fits_pages(self, peer: Peer, size: int) -> bool:
        return self._fits(peer, size, self._for_pages)

    def fits_slot(self, peer: Peer) -> bool:
        return self._fits(peer, self._settings.slot_bytes, self._settings.quarantine_bytes)

    def charge(self, peer: Peer, size: int) -> None:
        peer.exposed += size
        self._exposed += size

    def refund(self, peer: Peer, size: int) -> None:
        self.charge(peer, -size)

    def _fits(self, peer: Peer, size: int, overall: int) -> bool:
        return (
            peer.exposed + size <= self._settings.peer_quarantine_bytes
            and self._exposed + size <= overall
        )
