"""Checking a grant against what was offered, and against the receiver's own profile."""

import itertools

import numpy as np

from akv.cache.layout import Ints
from akv.copy.orders import Loan
from akv.errors import ProtocolError
from akv.planning.group_plan import DESTINATION, MAX_OFFSETS, Tile
from akv.planning.peer_plan import PeerPlan
from akv.protocol.messages import GrantMessage
from akv.protocol.sender.records import OutletConnection, SendRequest


def size_of(grant: GrantMessage, send: SendRequest, plan: PeerPlan) -> int:
    """Return the bytes of all its tiles, or raise `ProtocolError`."""
    for tile in grant.tiles:
        if not _offered(send, plan, tile):
            raise ProtocolError(f"grant {grant.grant} asks for {tile}, which was not offered")
    if sum(plan.groups[tile.group].offsets(tile) for tile in grant.tiles) > MAX_OFFSETS:
        raise ProtocolError(f"grant {grant.grant} takes over {MAX_OFFSETS} offsets to describe")
    if grant.start > (size := plan.size(grant.tiles)):
        raise ProtocolError(f"grant {grant.grant} starts past its end")
    return size


def target_of(
    grant: GrantMessage, connection: OutletConnection, plan: PeerPlan
) -> list[Ints] | Loan:
    """Return the pages for each of its tiles or its slots, or raise `ProtocolError`."""
    if not isinstance(grant.target, bytes):
        slots = grant.target.slots
        if max(slots) >= connection.theirs.slots or len(set(slots)) < len(slots):
            raise ProtocolError(f"grant {grant.grant} lends a slot twice, or one that it lacks")
        return grant.target
    if not (connection.ours.pages and connection.theirs.pages):
        raise ProtocolError(f"grant {grant.grant} lists pages, on a path that reaches only slots")
    group_plans = [plan.groups[tile.group] for tile in grant.tiles]
    entries = (
        group_plan.entries(DESTINATION, p)
        for group_plan, p in zip(group_plans, grant.tiles, strict=True)
    )
    edges = [0, *itertools.accumulate(each.stop - each.start for each in entries)]
    if len(grant.target) != 4 * edges[-1]:
        raise ProtocolError(f"grant {grant.grant} lists the wrong number of pages")
    listed = np.frombuffer(grant.target, "<u4").astype(np.int64)
    pages = [listed[start:stop] for start, stop in itertools.pairwise(edges)]
    if any(
        some.max() >= group_plan.layouts[DESTINATION].pages
        for group_plan, some in zip(group_plans, pages, strict=True)
    ):
        raise ProtocolError(f"grant {grant.grant} lists a page that its cache does not have")
    return pages


def _offered(send: SendRequest, plan: PeerPlan, tile: Tile) -> bool:
    """Whether all of `tile` is ready and none of it stale, so that every entry has a page."""
    if not 0 <= tile.group < len(plan.groups):
        return False
    group_plan, tokens = plan.groups[tile.group], send.ticket.tokens
    if not 0 <= tile.first_pair < tile.stop_pair <= len(group_plan.pairs):
        return False
    ready = (
        tokens
        if send.aux is not None
        else min(map(send.ready.__getitem__, group_plan.layers(tile)))
    )
    return any(
        whole.first_unit <= tile.first_unit < tile.stop_unit <= whole.stop_unit
        for whole in group_plan.wanted((tile.first_pair, tile.stop_pair), 0, ready, tokens)
    )
