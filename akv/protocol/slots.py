"""Who holds which staging slot."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from akv.protocol.context import Context
from akv.protocol.peers import Peer
from akv.protocol.request import Accessor, Held
from akv.settings import slots_per_direction
from akv.ticket import Ticket


class Holder(Accessor, Protocol):
    """A grant or a write."""

    @property
    def ticket(self) -> Ticket: ...

    @property
    def orphaned(self) -> bool:
        """Whether its claim has ended, so that it only waits for a proof."""


class _Loan(NamedTuple):
    peer: Peer
    holder: Holder
    since: float


class Slots:
    """The slots of one direction.

    A peer gets another only while it holds fewer than are free. Alone it gets half of them, and if
    it then freezes, the next gets half of the rest. A slot is *lost* when its request has ended, or
    when it has been out for `fence_timeout`. A spare takes its place for the other peers.
    """

    def __init__(self, context: Context, spares: int = 0) -> None:
        self._context = context
        self._working = slots_per_direction(context.settings)
        self._free = list(reversed(range(self._working + spares)))  # the warmest is reused first
        self._loans: dict[int, _Loan] = {}
        self._shares: Counter[Peer] = Counter()
        self._waking = False

    def available_to(self, peer: Peer) -> bool:
        share, unused = self._shares[peer], self._working - len(self._loans)
        if share < unused or share < min(unused + self._lost_by_others(peer), len(self._free)):
            return True
        if not self._waking:  # nothing else need happen for a slot to become lost
            self._waking = True
            self._context.after(self._context.settings.fence_timeout, self._wake)
        return False

    def lost_to(self, peer: Peer) -> bool:
        """Whether every slot waits for a proof from some other peer, which may never come."""
        return not self._free and self._lost_by_others(peer) == len(self._loans)

    def take(self, peer: Peer, holder: Holder) -> int:
        slot = self._free.pop()
        self._loans[slot] = _Loan(peer, holder, self._context.now)
        self._shares[peer] += 1
        return slot

    def give_back(self, slot: int) -> None:
        peer = self._loans.pop(slot).peer
        self._shares[peer] -= 1
        if not self._shares[peer]:
            del self._shares[peer]
        self._free.append(slot)

    def held(self) -> Iterator[Held]:
        size = self._context.settings.slot_bytes
        for _, holder, since in self._loans.values():
            if holder.orphaned:
                yield Held(
                    holder.ticket,
                    holder.peer,
                    "slot",
                    size,
                    holder.missing,
                    self._context.now - since,
                )

    def _lost_by_others(self, peer: Peer) -> int:
        stale = self._context.now - self._context.settings.fence_timeout
        return sum(
            loan.peer is not peer and (loan.since < stale or loan.holder.orphaned)
            for loan in self._loans.values()
        )

    def _wake(self) -> None:
        self._waking = False
