"""Counting the receivers of one send. All ranks of one decode engine count as one receiver."""

from dataclasses import dataclass, field

from akv.protocol.messages import Failure, Replica

ReceiverGroupId = tuple[str, int]
"""A replica's name, and the call number that its ranks gave their claims."""


@dataclass(eq=False)
class ReceiverGroup:
    """The claims that the ranks of one replica make for one try at a ticket."""

    size: int
    arrived: set[int] = field(default_factory=set)  # ranks
    finished: int = 0
    failure: Failure | None = None

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == self.size


class ReceiverQuota:
    """A send allows so many receivers, and each group of claims uses up one of them.

    A group that could never have taken the send, such as one with another scope, gives its place
    back.

    Args:
        for_one_rank: A single rank is a whole receiver, whatever its replica's size.
    """

    def __init__(self, count: int, *, for_one_rank: bool = False) -> None:
        self.free, self._for_one_rank = count, for_one_rank
        self._groups: dict[ReceiverGroupId, ReceiverGroup] = {}

    @property
    def delivered(self) -> int:
        return sum(group.finished == group.size for group in self._groups.values())

    @property
    def busy(self) -> bool:
        return not all(group.over for group in self._groups.values())

    def take(self, replica: Replica, call_number: int) -> ReceiverGroup | None:
        """Add a rank to its group, or return nothing if the quota has no room for that."""
        if (group := self._groups.get((replica.name, call_number))) is None and self.free:
            self.free -= 1
            size = 1 if self._for_one_rank else replica.size
            group = self._groups[replica.name, call_number] = ReceiverGroup(size)
        if group is None or (replica.rank in group.arrived and group.failure is None):
            return None
        group.arrived.add(replica.rank)
        return group

    def awaiting(self, replica: Replica) -> ReceiverGroup | None:
        """Return a receiver group that lacks this rank."""
        ours = (group for (name, _), group in self._groups.items() if name == replica.name)
        return next((p for p in ours if not p.over and replica.rank not in p.arrived), None)

    def skipped(self, replica: Replica, call_number: int) -> list[ReceiverGroup]:
        """Return the earlier groups that this rank will never join, since it has moved on."""
        return [
            group
            for (name, own), group in self._groups.items()
            if name == replica.name and own < call_number and replica.rank not in group.arrived
        ]

    def absentees(self) -> str | None:
        for group in self._groups.values():
            if not group.over and (count := group.size - len(group.arrived)):
                return f"{count} of its receiver's {group.size} ranks"
        return None
