"""Who holds which staging slot."""

from collections import Counter


class Slots:
    """The slots of one direction, with a share for each peer so that none can take them all."""

    def __init__(self, count: int, per_peer: int) -> None:
        self._free = list(reversed(range(count)))  # a stack: the warmest slot is reused first
        self._per_peer = per_peer
        self._holders: dict[int, str] = {}
        self._shares: Counter[str] = Counter()

    def take(self, peer: str) -> int | None:
        if not self._free or self._shares[peer] >= self._per_peer:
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
