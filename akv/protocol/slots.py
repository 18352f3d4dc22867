"""Who holds which staging slot."""

from collections import Counter


class Slots:
    """The slots of one direction.

    A peer gets another only while it holds fewer than are free. Alone it gets half of them, and
    if it then freezes, the next gets half of the rest.
    """

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))  # a stack: the warmest slot is reused first
        self._holders: dict[int, str] = {}
        self._shares: Counter[str] = Counter()

    def take(self, peer: str) -> int | None:
        if self._shares[peer] >= len(self._free):
            return None
        slot = self._free.pop()
        self._holders[slot] = peer
        self._shares[peer] += 1
        return slot

    def give_back(self, slot: int) -> None:
        peer = self._holders.pop(slot)
        self._shares[peer] -= 1
        if not self._shares[peer]:
            del self._shares[peer]
        self._free.append(slot)
