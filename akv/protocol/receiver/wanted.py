"""Working out which tiles a receive wants from each source, given what each has offered."""

import itertools
from collections.abc import Iterator

from akv.errors import TicketMismatchError
from akv.planning.assignment import assign
from akv.planning.group_plan import DESTINATION, Tile
from akv.protocol.messages import Failure, Intent, Profile
from akv.protocol.receiver.records import OutgoingClaim, ReceiveRequest, RemoteSender
from akv.protocol.session import incompatible

_KEPT_ASSIGNMENTS = 16
_MIXED = Failure.of(
    TicketMismatchError, "its sources are ranks of different engines, or of different replicas"
)


def assign_sources(
    receive: ReceiveRequest, senders: list[RemoteSender], profile: Profile
) -> Failure | None:
    """Give each claim its share of the buffers, or say why these sources cannot fill this rank."""
    replicas = [sender.session.profile.replica for sender in senders]
    if len({replica.name for replica in replicas}) > 1 and any(
        replica.size > 1 for replica in replicas
    ):
        return _MIXED
    plans, assignments = tuple(sender.plan for sender in senders), senders[0].assignments
    if plans not in assignments:
        if len(assignments) >= _KEPT_ASSIGNMENTS:
            assignments.clear()
        theirs = set().union(*{replica.name: replica.buffers for replica in replicas}.values())
        absent = {n for n, buffer in enumerate(profile.layout.buffers) if buffer.key not in theirs}
        assignments[plans] = assign(
            plans,
            profile.layout,
            profile.replica.rank,
            together=replicas[0].size > 1,
            absent=absent,
        )
    assignment = assignments[plans]
    for claim, shares in zip(receive.claims, assignment.shares, strict=False):
        claim.shares = shares
    wanting = assignment.unserved if receive.intent is Intent.TAKE else ()
    lacking = [
        f"the sender lacks the buffers of group {profile.layout.groups[group].name!r}: "
        "to do without them, give have= all the tokens for that group"
        for group in wanting
        if receive.have[group] < receive.tokens
    ]
    return incompatible(assignment.obstacles + lacking)


def tiles_of(
    claim: OutgoingClaim, layers: list[int], before: list[int], ready: list[int]
) -> list[Tile]:
    """Return the tiles that a claim wants among the tokens between two offers.

    `before` and `ready` give, for each of the source's `layers`, how many tokens each offer had.
    """
    receive, tiles, first = claim.receive, [], 0
    for (start, stop), count in _runs(before, ready):
        last = first + count - 1
        for group_plan, share in claim.shares if start < stop else ():
            pairs = group_plan.of_layers(share, layers[first], layers[last])
            have = receive.have[group_plan.group_numbers[DESTINATION]]
            if pairs[0] < pairs[1] and have < receive.tokens:
                end = min(stop, group_plan.round_up(receive.tokens))
                tiles += group_plan.wanted(pairs, max(start, have), end, receive.ticket.tokens)
        first = last + 1
    return tiles


def lacks(claim: OutgoingClaim, layer: int) -> bool:
    """Whether some of what a claim wants of `layer` has not arrived. The receive has begun."""
    if any(portion.layers[0] <= layer <= portion.layers[1] for portion in claim.portions):
        return True
    if claim.sender is None or layer not in (layers := claim.sender.plan.source.layers):
        return False
    asked = claim.asked[layers.index(layer)] if claim.asked else 0
    return bool(tiles_of(claim, [layer], [asked], [claim.receive.ticket.tokens]))


def _runs(before: list[int], ready: list[int]) -> Iterator[tuple[tuple[int, int], int]]:
    """Count the neighbouring layers that have gained the same tokens."""
    if before.count(before[0]) == ready.count(ready[0]) == len(ready):  # as in any whole send
        yield (before[0], ready[0]), len(ready)
    else:
        for gained, run in itertools.groupby(zip(before, ready, strict=True)):
            yield gained, len(list(run))
