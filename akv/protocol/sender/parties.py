"""A send's seats, and the receivers that take them. A receiver is all the ranks of one engine."""

from dataclasses import dataclass, field

from akv.protocol.messages import Failure, Team

PartyId = tuple[str, int]
"""A team's name, and which of its receives of the ticket this is."""


@dataclass(eq=False)
class Party:
    size: int
    arrived: set[int] = field(default_factory=set)  # ranks
    finished: int = 0
    failure: Failure | None = None

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == self.size


class Seats:
    """Each party uses up a seat, unless it fails in a way that leaves the ticket to another."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._parties: dict[PartyId, Party] = {}

    @property
    def delivered(self) -> int:
        return sum(party.finished == party.size for party in self._parties.values())

    @property
    def busy(self) -> bool:
        return not all(party.over for party in self._parties.values())

    def take(self, team: Team, turn: int) -> Party | None:
        """Seat one rank with the others of its party, or return nothing if there is no room."""
        if (party := self._parties.get((team.name, turn))) is None and self.free:
            self.free -= 1
            party = self._parties[team.name, turn] = Party(team.size)
        if party is None or (team.rank in party.arrived and party.failure is None):
            return None
        party.arrived.add(team.rank)
        return party

    def awaiting(self, team: Team) -> Party | None:
        """Return a party that lacks this rank."""
        ours = (party for (name, _), party in self._parties.items() if name == team.name)
        return next((p for p in ours if not p.over and team.rank not in p.arrived), None)

    def skipped(self, team: Team, turn: int) -> list[Party]:
        """Return the parties that a rank will never join, now that it has come with a later one."""
        return [
            party
            for (name, own), party in self._parties.items()
            if name == team.name and own < turn and team.rank not in party.arrived
        ]

    def absentees(self) -> str | None:
        for party in self._parties.values():
            if not party.over and (count := party.size - len(party.arrived)):
                return f"{count} of its receiver's {party.size} ranks"
        return None
