"""Checking a grant against what was offered, and against the receiver's own profile."""

import itertools

import numpy as np

from akv.cache.layout import Ints
from akv.copy.orders import Loan
from akv.errors import ProtocolError
from akv.planning.leg import DESTINATION, MAX_OFFSETS, Piece
from akv.planning.route import Route
from akv.protocol.messages import Grant
from akv.protocol.sender.records import Connection, Send


def size_of(grant: Grant, send: Send, route: Route) -> int:
    """Return the bytes of all its pieces, or raise `ProtocolError`."""
    for piece in grant.pieces:
        if not _offered(send, route, piece):
            raise ProtocolError(f"grant {grant.grant} asks for {piece}, which was not offered")
    if sum(route.legs[piece.leg].offsets(piece) for piece in grant.pieces) > MAX_OFFSETS:
        raise ProtocolError(f"grant {grant.grant} takes over {MAX_OFFSETS} offsets to describe")
    if grant.start > (size := route.size(grant.pieces)):
        raise ProtocolError(f"grant {grant.grant} starts past its end")
    return size


def target_of(grant: Grant, connection: Connection, route: Route) -> list[Ints] | Loan:
    """Return the pages for each of its pieces or its slots, or raise `ProtocolError`."""
    if not isinstance(grant.target, bytes):
        slots = grant.target.slots
        if max(slots) >= connection.theirs.slots or len(set(slots)) < len(slots):
            raise ProtocolError(f"grant {grant.grant} lends a slot twice, or one that it lacks")
        return Loan(grant.target.number, slots)
    if not (connection.ours.pages and connection.theirs.pages):
        raise ProtocolError(f"grant {grant.grant} lists pages, on a path that reaches only slots")
    legs = [route.legs[piece.leg] for piece in grant.pieces]
    entries = (leg.entries(DESTINATION, p) for leg, p in zip(legs, grant.pieces, strict=True))
    edges = [0, *itertools.accumulate(each.stop - each.start for each in entries)]
    if len(grant.target) != 4 * edges[-1]:
        raise ProtocolError(f"grant {grant.grant} lists the wrong number of pages")
    listed = np.frombuffer(grant.target, "<u4").astype(np.int64)
    pages = [listed[start:stop] for start, stop in itertools.pairwise(edges)]
    if any(
        some.max() >= leg.groups[DESTINATION].pages for leg, some in zip(legs, pages, strict=True)
    ):
        raise ProtocolError(f"grant {grant.grant} lists a page that its cache does not have")
    return pages


def _offered(send: Send, route: Route, piece: Piece) -> bool:
    """Whether all of `piece` is ready and none of it stale, so that every entry has a page."""
    if not 0 <= piece.leg < len(route.legs):
        return False
    leg, tokens = route.legs[piece.leg], send.ticket.tokens
    if not 0 <= piece.first_pair < piece.stop_pair <= len(leg.pairs):
        return False
    ready = tokens if send.aux is not None else min(map(send.ready.__getitem__, leg.layers(piece)))
    return any(
        whole.first_cell <= piece.first_cell < piece.stop_cell <= whole.stop_cell
        for whole in leg.wanted((piece.first_pair, piece.stop_pair), 0, ready, tokens)
    )
