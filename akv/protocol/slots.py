"""Who holds which staging slot."""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from akv.protocol.messages import Staging
from akv.protocol.request import Accessor, Held
from akv.ticket import Ticket


class Holder(Accessor, Protocol):
    """A grant or a write."""

    @property
    def ticket(self) -> Ticket: ...

    @property
    def orphaned(self) -> bool:
        """Whether its claim has ended, so that it only waits for a proof."""


class Slots:
    """The slots of one direction.

    A session gets another only while it holds fewer than are free. Alone it gets half of them, and
    if its peer then freezes, the next gets half of the rest.
    """

    def __init__(self, staging: Staging) -> None:
        self._slot_bytes = staging.slot_bytes
        self._free = list(reversed(range(staging.slots)))  # a stack: the warmest is reused first
        self._holders: dict[int, tuple[str, Holder]] = {}
        self._shares: Counter[str] = Counter()

    def available_to(self, session: str) -> bool:
        return self._shares[session] < len(self._free)

    def lost_to(self, session: str) -> bool:
        """Whether every slot waits for a proof from some other peer, which may never come."""
        others_have_all = not self._free and not self._shares[session]
        return others_have_all and all(holder.orphaned for _, holder in self._holders.values())

    def take(self, session: str, holder: Holder) -> int:
        slot = self._free.pop()
        self._holders[slot] = session, holder
        self._shares[session] += 1
        return slot

    def give_back(self, slot: int) -> None:
        session, _ = self._holders.pop(slot)
        self._shares[session] -= 1
        if not self._shares[session]:
            del self._shares[session]
        self._free.append(slot)

    def held(self) -> Iterator[Held]:
        for _, holder in self._holders.values():
            if holder.orphaned:
                yield Held(holder.ticket, holder.peer, "slot", self._slot_bytes, holder.missing)
