"""A send's seats, and the receivers that take them. A receiver is all the ranks of one engine."""

from dataclasses import dataclass, field

from akv.protocol.messages import Failure, Replica

ReceiverGroupId = tuple[str, int]
"""A replica's name, and which of its receives of the ticket this is."""


@dataclass(eq=False)
class ReceiverGroup:
    size: int
    arrived: set[int] = field(default_factory=set)  # ranks
    finished: int = 0
    failure: Failure | None = None

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == self.size


class ReceiverQuota:
    """Each group uses up a seat, unless it fails in a way that leaves the ticket to another."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._groups: dict[ReceiverGroupId, ReceiverGroup] = {}

    @property
    def delivered(self) -> int:
        return sum(group.finished == group.size for group in self._groups.values())

    @property
    def busy(self) -> bool:
        return not all(group.over for group in self._groups.values())

    def take(self, replica: Replica, call_number: int) -> ReceiverGroup | None:
        """Seat one rank with the others of its group, or return nothing if there is no room."""
        if (group := self._groups.get((replica.name, call_number))) is None and self.free:
            self.free -= 1
            group = self._groups[replica.name, call_number] = ReceiverGroup(replica.size)
        if group is None or (replica.rank in group.arrived and group.failure is None):
            return None
        group.arrived.add(replica.rank)
        return group

    def awaiting(self, replica: Replica) -> ReceiverGroup | None:
        """Return a receiver group that lacks this rank."""
        ours = (group for (name, _), group in self._groups.items() if name == replica.name)
        return next((p for p in ours if not p.over and replica.rank not in p.arrived), None)

    def skipped(self, replica: Replica, call_number: int) -> list[ReceiverGroup]:
        """Return the groups that a rank will never join, now that it has come with a later one."""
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
