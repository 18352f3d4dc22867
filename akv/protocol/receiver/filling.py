"""What a receive asks of each source, and how much of that is ready to be asked for."""

import itertools
from collections.abc import Iterator

from akv.errors import TicketMismatchError
from akv.planning.leg import DESTINATION, Piece
from akv.planning.shares import deal
from akv.protocol.messages import Failure, Profile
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
        deals[routes] = deal(routes, profile.layout, profile.team.rank, together=teams[0].size > 1)
    for claim, shares in zip(receive.claims, deals[routes].shares, strict=False):
        claim.shares = shares
    return incompatible(deals[routes].obstacles)


def begin(receive: Receive) -> None:
    """Count what each buffer lacks. From here on, the shares are fixed."""
    receive.begun, tokens = True, receive.ticket.tokens
    for claim in receive.claims:
        for leg, pairs in claim.shares:
            for piece in leg.wanted(pairs, receive.have[leg.homes[DESTINATION]], tokens, tokens):
                leg.count(piece, receive.lacking, +1)
                claim.lacking += leg.size(piece)


def newly_ready(claim: Claim, layers: list[int], ready: list[int]) -> Iterator[Piece]:
    """Return what the claim wants of the tokens that each of the source's `layers` has gained."""
    receive, before, claim.asked = claim.receive, claim.asked or [0] * len(ready), ready
    first = 0
    for (start, stop), run in itertools.groupby(zip(before, ready, strict=True)):
        last = first + len(list(run)) - 1
        for leg, share in claim.shares if start < stop else ():
            pairs = leg.of_layers(share, layers[first], layers[last])
            if pairs[0] < pairs[1]:
                have = receive.have[leg.homes[DESTINATION]]
                yield from leg.wanted(pairs, max(start, have), stop, receive.ticket.tokens)
        first = last + 1
