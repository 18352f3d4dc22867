"""What a receive asks of each source, and how much of that is ready to be asked for."""

import itertools
from collections.abc import Iterator

from akv.errors import TicketMismatchError
from akv.planning.leg import DESTINATION, Piece
from akv.planning.shares import deal
from akv.protocol.messages import Failure, Intent, Profile
from akv.protocol.receiver.records import Claim, Feed, Receive
from akv.protocol.session import incompatible

_KEPT_DEALS = 16
_MIXED = Failure.of(
    TicketMismatchError, "its sources are ranks of different engines, or of different replicas"
)


def share_out(receive: Receive, feeds: list[Feed], profile: Profile) -> Failure | None:
    """Give each claim its shares, or say why these sources cannot fill this rank."""
    teams = [feed.session.profile.team for feed in feeds]
    if len({team.name for team in teams}) > 1 and any(team.size > 1 for team in teams):
        return _MIXED
    routes, deals = tuple(feed.route for feed in feeds), feeds[0].deals
    if routes not in deals:
        if len(deals) >= _KEPT_DEALS:
            deals.clear()
        theirs = set().union(*{team.name: team.buffers for team in teams}.values())
        absent = {n for n, buffer in enumerate(profile.layout.buffers) if buffer.key not in theirs}
        deals[routes] = deal(
            routes, profile.layout, profile.team.rank, together=teams[0].size > 1, absent=absent
        )
    dealt = deals[routes]
    for claim, shares in zip(receive.claims, dealt.shares, strict=False):
        claim.shares = shares
    wanting = dealt.unserved if receive.intent is Intent.TAKE else ()
    lacking = [
        f"the sender lacks the buffers of group {profile.layout.groups[group].name!r}: "
        "to do without them, give have= all the tokens for that group"
        for group in wanting
        if receive.have[group] < receive.tokens
    ]
    return incompatible(dealt.obstacles + lacking)


def pieces_of(claim: Claim, layers: list[int], before: list[int], ready: list[int]) -> list[Piece]:
    """Return what the claim wants of the tokens that each of the source's `layers` has gained."""
    receive, pieces, first = claim.receive, [], 0
    for (start, stop), count in _runs(before, ready):
        last = first + count - 1
        for leg, share in claim.shares if start < stop else ():
            pairs = leg.of_layers(share, layers[first], layers[last])
            have = receive.have[leg.homes[DESTINATION]]
            if pairs[0] < pairs[1] and have < receive.tokens:
                end = min(stop, leg.round_up(receive.tokens))
                pieces += leg.wanted(pairs, max(start, have), end, receive.ticket.tokens)
        first = last + 1
    return pieces


def lacks(claim: Claim, layer: int) -> bool:
    """Whether some of what a claim that has begun wants of `layer` is not in the pages yet."""
    if any(part.layers[0] <= layer <= part.layers[1] for part in claim.parts):
        return True
    if claim.feed is None or layer not in (layers := claim.feed.route.source.layers):
        return False
    asked = claim.asked[layers.index(layer)] if claim.asked else 0
    return bool(pieces_of(claim, [layer], [asked], [claim.receive.ticket.tokens]))


def _runs(before: list[int], ready: list[int]) -> Iterator[tuple[tuple[int, int], int]]:
    """Count the neighbouring layers that have gained the same tokens."""
    if before.count(before[0]) == ready.count(ready[0]) == len(ready):  # as in any whole send
        yield (before[0], ready[0]), len(ready)
    else:
        for gained, run in itertools.groupby(zip(before, ready, strict=True)):
            yield gained, len(list(run))
