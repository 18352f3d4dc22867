"""The transfers that are not yet released, with their leases."""

from dataclasses import dataclass

from akv.cache.cache import Cache
from akv.cache.lender import Lease
from akv.errors import AkvError, ClosedError
from akv.protocol.actions import End
from akv.protocol.request import Held
from akv.runtime import payload
from akv.runtime.log import log
from akv.runtime.transfer import Result, Transfer


@dataclass
class _Entry:
    kind: str
    transfer: Transfer
    lease: Lease
    peer: str | None

    def log(self, event: str, *, failed: bool = False, **fields: object) -> None:
        ticket = self.transfer.ticket
        bound = {"request": ticket.key, "attempt": ticket.attempt, "peer": self.peer}
        log("info" if failed else "debug", event, kind=self.kind, **bound, **fields)


class Ledger:
    def __init__(self, cache: Cache) -> None:
        self._lender, self._page_bytes = cache._lender, cache.page_bytes
        self._entries: dict[int, _Entry] = {}

    def open(self, number: int, kind: str, transfer: Transfer, lease: Lease) -> None:
        peer = None if kind == "send" else str(transfer.ticket.source)
        self._entries[number] = entry = _Entry(kind, transfer, lease, peer)
        entry.log("transfer_started", tokens=transfer.ticket.tokens)

    def end(self, end: End) -> None:
        entry = self._entries[end.transfer]
        entry.peer = end.peer
        try:
            ticket = entry.transfer.ticket
            outcome = end.error or Result(ticket, end.moved, payload.decode(end.aux), end.receivers)
        except AkvError as error:
            outcome = error
        entry.transfer._end(outcome)
        if isinstance(outcome, AkvError):
            fields = {
                "error": type(outcome).__name__,
                "cause": str(outcome),
                "retry": outcome.retry,
            }
            entry.log("transfer_failed", failed=True, **fields)
        else:
            entry.log("transfer_succeeded", bytes=end.moved)

    def release(self, number: int) -> None:
        """The one place where a transfer's lease ends."""
        entry = self._entries.pop(number)
        self._lender.release(entry.lease)
        entry.transfer._release()
        entry.log("transfer_released")

    def strand(self, reported: tuple[Held, ...]) -> tuple[Held, ...]:
        """After a stop, fail what is open, release nothing, and describe what is not `reported`.

        That is nothing after a drain. After an internal error, the core is not to be trusted.
        """
        known, stranded = {held.ticket for held in reported if held.memory == "pages"}, []
        for entry in self._entries.values():
            ticket, size = entry.transfer.ticket, len(entry.lease.pages) * self._page_bytes
            if not entry.transfer.done():
                entry.transfer._end(ClosedError(f"{ticket}: the runtime stopped without draining"))
            if ticket not in known:
                missing = "a drain, which this runtime can no longer do"
                stranded.append(Held(ticket, entry.peer or "no peer", "pages", size, missing))
        return tuple(stranded)
