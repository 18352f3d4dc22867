"""Lending staging slots to connections."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from akv.copy.orders import MOST_SLOTS, Loan
from akv.outcomes import Held
from akv.protocol.context import CoreContext
from akv.protocol.peers import Peer
from akv.protocol.request import Accessor


@dataclass(eq=False)
class _OpenLoan:
    loan: Loan
    peer: Peer
    since: float
    holders: dict[Accessor, None] = field(default_factory=dict)

    @property
    def orphaned(self) -> bool:
        return all(holder.orphaned for holder in self.holders)


class SlotLender:
    """Lends the staging slots of one path and one direction.

    All the grants of a connection share one loan, which comes back when none of them can touch it
    any more. A connection can take at most half of the free slots, so a frozen peer cannot starve
    the others. While a connection is waiting for slots, no existing loan takes on a new grant, so
    that busy connections take turns.
    """

    def __init__(self, context: CoreContext, count: int) -> None:
        self._context = context
        self._free = list(reversed(range(count)))  # the most recently used is reused first
        self._lent: dict[Hashable, _OpenLoan] = {}  # by connection
        self._wanted = self._waking = False

    def new_round(self) -> None:
        """Every connection that waits for slots is about to ask again."""
        self._wanted = False

    def count(self, connection: Hashable) -> int:
        return len(lent.loan.slots) if (lent := self._lent.get(connection)) else 0

    def lend(self, connection: Hashable, peer: Peer, wanted: int) -> Loan | None:
        """Return the connection's loan, grown towards `wanted` slots. Call `hold` right after."""
        lent = self._lent.get(connection)
        slots = lent.loan.slots if lent else ()
        if lent and self._wanted:
            return None
        share = min(wanted, MOST_SLOTS, (len(slots) + len(self._free) + 1) // 2)
        slots += tuple(self._free.pop() for _ in range(share - len(slots)))
        if lent:
            lent.loan = Loan(lent.loan.number, slots)
        elif slots:
            loan = Loan(next(self._context.ids), slots)
            lent = self._lent[connection] = _OpenLoan(loan, peer, self._context.now)
        else:
            self._wanted |= wanted > 0
            if not self._waking:  # `lost_to` can become true with time alone, so flush again later
                self._waking = True
                self._context.after(self._context.settings.fence_timeout, self._wake)
        return lent.loan if lent else None

    def hold(self, connection: Hashable, holder: Accessor) -> None:
        self._lent[connection].holders[holder] = None

    def release(self, connection: Hashable, holder: Accessor) -> int:
        """A holder can touch the slots no more. Return how many that frees: all, or none."""
        lent = self._lent[connection]
        del lent.holders[holder]
        if lent.holders:
            return 0
        self._free += reversed(self._lent.pop(connection).loan.slots)
        return len(lent.loan.slots)

    def lost_to(self, peer: Peer) -> bool:
        """Whether `peer` should stop waiting, because stalled peers hold every slot.

        A loan counts as stalled if its requests have ended, or if it is older than `fence_timeout`.
        """
        stale = self._context.now - self._context.settings.fence_timeout
        return not self._free and all(
            lent.peer is not peer and (lent.since <= stale or lent.orphaned)
            for lent in self._lent.values()
        )

    def held(self) -> Iterator[Held]:
        for lent in self._lent.values():
            if lent.orphaned:
                oldest, age = next(iter(lent.holders)), self._context.now - lent.since
                size = len(lent.loan.slots) * self._context.profile.slot_bytes
                yield Held(oldest.ticket, oldest.peer, "slot", size, oldest.missing, age)

    def _wake(self) -> None:
        self._waking = False
