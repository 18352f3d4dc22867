"""The transfers that are not yet released, with their leases."""

from dataclasses import dataclass

from akv.cache.lender import Lease, Lender
from akv.errors import AkvError
from akv.protocol.actions import End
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
    def __init__(self, lender: Lender) -> None:
        self._lender = lender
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
            entry.log("transfer_failed", failed=True, **outcome.to_dict())
        else:
            entry.log("transfer_succeeded", bytes=end.moved)

    def release(self, number: int) -> None:
        """The one place where a transfer's lease ends."""
        entry = self._entries.pop(number)
        self._lender.release(entry.lease)
        entry.transfer._release()
        entry.log("transfer_released")

    def strand(self, error: AkvError) -> bool:
        """After a stop: fail what is open, release nothing, and say if anything is left."""
        for entry in self._entries.values():
            if not entry.transfer.done():
                entry.transfer._end(error)
        return bool(self._entries)
