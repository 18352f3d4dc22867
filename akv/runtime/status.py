"""What a runtime says of itself: to its host, and to an operator."""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from akv.errors import AkvError
from akv.prefix.tier import Tier
from akv.protocol import operator
from akv.protocol.core import Core
from akv.protocol.operator import MOST_ROWS, HeldRow, OperatorReply, RuntimeStatus, TransferRow
from akv.protocol.request import Held
from akv.telemetry.statistics import Counters, Statistics
from akv.transfers.table import Entry, TransferTable


class StatusReporter:
    def __init__(
        self,
        core: Core,
        counters: Counters,
        transfers: TransferTable,
        tiers: Sequence[Tier],
        held: Callable[[], tuple[Held, ...]],
        confirm_dead: Callable[[str], None],
    ) -> None:
        self._core, self._counters, self._transfers, self._tiers = core, counters, transfers, tiers
        self._held, self._confirm_dead = held, confirm_dead

    def statistics(self) -> Statistics:
        held, peers = self._held(), self._core.peers()
        return replace(
            self._counters.statistics(self._tiers),
            open_transfers=self._open,
            oldest_open_seconds=self._transfers.oldest_seconds(),
            quarantined_bytes=sum(each.bytes for each in held),
            oldest_quarantine_seconds=max((each.seconds for each in held), default=0.0),
            rotations=self._core.rotations,
            peers=len({row.endpoint for row in peers}),
            paths=dict(Counter(row.path for row in peers if row.path)),
            networks=dict(Counter(row.network for row in peers if row.network)),
            lanes=dict(Counter(lane for row in peers for lane in row.lanes)),
            tcp_fallbacks=sum(row.fallback is not None for row in peers),
        )

    def answer(self, data: bytes, refusal: str | None) -> bytes:
        """Answer an operator, or with `refusal` someone who is not one."""
        try:
            if refusal is None:
                if (dead := operator.decode_request(data).confirm_dead) is not None:
                    self._confirm_dead(dead)
                return self._encoded_status()
        except AkvError as error:
            refusal = str(error)
        return operator.encode(OperatorReply(refusal=refusal))

    @property
    def _open(self) -> int:
        return len(self._transfers.entries)

    def _encoded_status(self) -> bytes:
        try:
            return operator.encode(OperatorReply(self._status()))
        except Exception as error:  # looking must never stop a worker
            raise AkvError(f"its status cannot be shown: {error!a}") from error

    def _status(self) -> RuntimeStatus:
        held, by_peer = self._held(), Counter[str]()
        for each in held:
            by_peer[each.peer] += each.bytes
        oldest = itertools.islice(self._transfers.entries.values(), MOST_ROWS)
        return RuntimeStatus(
            endpoint=self._core.profile.endpoint,
            transport=self._core.profile.transport,
            open_transfers=self._open,
            leased_bytes=self._counters.leased_bytes,
            quarantined_bytes=by_peer.total(),
            rotations=self._core.rotations,
            outcomes={
                f"{kind} {outcome}": count
                for kind, counts in sorted(self._counters.transfers.items())
                for outcome, count in sorted(counts.items())
            },
            held_by_peer=dict(by_peer),
            lookups=self._counters.lookups["lookups"],
            lookup_asked_tokens=self._counters.lookups["asked"],
            lookup_found_tokens=self._counters.lookups["found"],
            peers=self._core.peers(),
            transfers=list(map(_transfer_row, oldest)),
            held=list(map(_held_row, heapq.nlargest(MOST_ROWS, held, lambda each: each.seconds))),
        )


def _transfer_row(entry: Entry) -> TransferRow:
    transfer, ticket = entry.transfer, entry.transfer.ticket
    return TransferRow(
        *(transfer._kind, ticket.key, ticket.attempt, ticket.tokens, entry.peer),
        state="ended" if transfer.done() else "open",
        leased_bytes=0 if transfer.is_released() else entry.size,
        seconds=time.monotonic() - entry.started,
    )


def _held_row(held: Held) -> HeldRow:
    ticket = held.ticket
    return HeldRow(
        ticket.key, ticket.attempt, held.peer, held.memory, held.bytes, held.missing, held.seconds
    )
