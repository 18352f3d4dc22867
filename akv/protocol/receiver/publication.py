"""Publication: choosing how each offer travels, and granting memory for it in turn."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from akv.backends.transport import Revocation
from akv.copy.orders import SMALL_JOB, Loan
from akv.errors import ConfigError, TransportError
from akv.planning.leg import DESTINATION, MAX_OFFSETS, Piece
from akv.planning.route import Route
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import MAX_GRANT_PIECES, MAX_OPEN_GRANTS, Failure
from akv.protocol.receiver import filling
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import Claim, Connection, Feed, Part

_LARGE_GRANTS = MAX_OPEN_GRANTS * 3 // 4  # the rest of a session's window is kept for small ones
_KEPT_WHOLES = 256
_PER_FLUSH = 64
_FEW_RANGES = 64  # these are written sooner than they could be copied twice
_NO_MEMORY = Failure.of(TransportError, "the receiver had no memory to list its pages")


class _Lane(NamedTuple):
    """Each kind of part waits for something else, and so has its own queue."""

    feed: Feed
    small: bool
    staged: bool


class Publisher:
    """`on_failure` must end the receive of a claim that cannot be granted."""

    def __init__(
        self, context: Context, grants: Grants, on_failure: Callable[[Claim, Failure], None]
    ) -> None:
        self._context = context
        self._on_failure = on_failure
        self._grants = grants
        self._lanes: dict[_Lane, OrderedDict[Claim, deque[Part]]] = {}
        self.busy = False  # the last flush may have left some that could be granted

    def schedule(
        self, claim: Claim, feed: Feed, pieces: list[Piece], runs: list[int]
    ) -> Failure | None:
        """Queue the pieces of one offer, or say why they cannot travel."""
        receive, route = claim.receive, feed.route
        slots = any(path.slots for path in self._context.profile.paths)
        if pieces and not slots and not self._grants.budget.could_fit(receive.size):
            cause = f"its {receive.size} bytes exceed the receiver's quarantine budget"
            return Failure.of(
                ConfigError, f"{cause}, and cannot be staged: raise either", "same_ticket"
            )
        can_gather = slots and any(path.slots for path in feed.session.profile.paths)
        for part in _parts_of(route, pieces):
            if can_gather and feed.stage_below:
                legs = ((route.legs[piece.leg], piece) for piece in part.pieces)
                ranges = sum(leg.estimate_ranges(each, runs, receive.tables) for leg, each in legs)
                part.staged = ranges > _FEW_RANGES and part.size < ranges * feed.stage_below
            claim.parts[part] = None
            self.queue(claim, feed, part)
        return None

    def grant_early(self, claim: Claim, feed: Feed) -> messages.Grant | None:
        """Grant all that a claim wants before any of it is offered, where that ties up nothing."""
        if not (connection := feed.connection) or not connection.mapped or claim.early is not None:
            return None
        if len(feed.early) >= MAX_OPEN_GRANTS:  # the end of a connection handles all in one turn
            return None
        if (whole := _whole_of(claim, feed)) is None:
            return None
        claim.early = Part(whole.pieces, whole.size, whole.layers, staged=False)
        loan = self._grants.borrow(connection, feed.session.counterpart, small=False)
        assert loan is not None  # a connection with slots of its own always has them
        message = self._grants.publish(claim, feed, connection, claim.early, loan)
        feed.early.add(message.grant)
        return message

    def queue(self, claim: Claim, feed: Feed, part: Part, *, again: bool = False) -> None:
        lane = _Lane(feed, part.size - part.start <= SMALL_JOB, part.staged)
        parts = self._lanes.setdefault(lane, OrderedDict()).setdefault(claim, deque())
        (parts.appendleft if again else parts.append)(part)

    def publish(self) -> None:
        """Grant some of what windows, slots and budgets allow, peers and claims taking turns."""
        allowance = _PER_FLUSH
        if self._lanes:
            for slots in self._grants.slots.values():
                slots.new_round()
        while self._lanes and allowance:
            granted = filter(self._publish_one, list(self._lanes))
            if not (count := len(list(islice(granted, allowance)))):
                break
            allowance -= count
        self.busy = not allowance

    def withdraw(self, claim: Claim, feed: Feed) -> None:
        """Stop granting for `claim`."""
        for lane in [
            _Lane(feed, small, staged) for small in (False, True) for staged in (False, True)
        ]:
            if (waiting := self._lanes.get(lane)) and waiting.pop(claim, None) and not waiting:
                del self._lanes[lane]

    def _publish_one(self, lane: _Lane) -> bool:
        feed, connection = lane.feed, lane.feed.connection
        if connection is None or len(feed.unreported) - len(feed.early) >= MAX_OPEN_GRANTS:
            return False
        if not lane.small and len(feed.large) >= _LARGE_GRANTS:
            return False
        if (waiting := self._lanes.get(lane)) is None:  # a failure has emptied it
            return False
        claim = next(iter(waiting))
        if not (target := self._target(lane, claim, connection)):
            return False
        try:
            into = target if isinstance(target, Loan) else _listed(claim, feed, waiting[claim][0])
        except MemoryError:
            self._on_failure(claim, _NO_MEMORY)
            return True
        del self._lanes[lane]  # the lane and the claim both go to the back
        parts = waiting.pop(claim)
        part = parts.popleft()
        if parts:
            waiting[claim] = parts
        if waiting:
            self._lanes[lane] = waiting
        message = self._grants.publish(claim, feed, connection, part, into)
        if not lane.small:
            feed.large.add(message.grant)
        feed.session.post(message)
        claim.receive.granted()
        return True

    def _target(self, lane: _Lane, claim: Claim, connection: Connection) -> Loan | bool:
        """Return slots for the claim's next part, or whether its pages may be exposed now."""
        feed, budget = lane.feed, self._grants.budget
        peer = feed.session.counterpart
        exposable = (
            connection.ours.pages
            and connection.theirs.pages
            and self._context.settings.isolation != "always"
            and budget.could_fit(claim.receive.size)
        )
        fits = exposable and budget.fits_pages(claim, peer)
        if not connection.ours.slots or (fits and not lane.staged):
            return fits
        if exposable and not (lane.staged or lane.small) and _will_refund(feed):
            return False
        if loan := self._grants.borrow(connection, peer, small=lane.small):
            return loan
        if not self._grants.slots[connection.ours.name].lost_to(peer):
            return False
        if connection.inlet.path.revocation is Revocation.WITH_WRITER:
            feed.reconnect()  # over a path whose slots do come back
        elif not exposable:
            cause = "stalled peers hold every slot, so isolated receives wait: see spare_bytes"
            self._context.warn_rarely("slots_exhausted", cause=cause)
        return fits


def _whole_of(claim: Claim, feed: Feed) -> Part | None:
    """Return all that a claim wants of its only source, if one grant can cover that."""
    layers, tokens = feed.route.source.layers, claim.receive.ticket.tokens
    if (key := (tokens, claim.receive.tokens, claim.receive.have)) not in feed.wholes:
        if len(feed.wholes) >= _KEPT_WHOLES:
            feed.wholes.clear()
        pieces = filling.pieces_of(claim, [layers[0], layers[-1]], [0, 0], [tokens, tokens])
        parts = list(_parts_of(feed.route, pieces))
        feed.wholes[key] = parts[0] if len(parts) == 1 else None
    return feed.wholes[key]


def _listed(claim: Claim, feed: Feed, part: Part) -> bytes:
    """Return the pages of a part as a grant lists them."""
    pages = feed.route.pages(DESTINATION, part.pieces, claim.receive.tables)
    return np.concatenate(pages, dtype="<u4", casting="unsafe").tobytes()


def _will_refund(feed: Feed) -> bool:
    """Whether a healthy grant is about to make room in the budget for pages."""
    return any(not grant.staged and not grant.orphaned for grant in feed.grants.values())


def _parts_of(route: Route, pieces: list[Piece]) -> Iterator[Part]:
    """Put the pieces into as few parts as the limits on a grant allow, which is usually one."""
    groups: list[list[Piece]] = []
    room = 0
    for whole in pieces:
        leg = route.legs[whole.leg]
        for piece in leg.cut(whole):
            if (room := room - leg.offsets(piece)) < 0 or len(groups[-1]) == MAX_GRANT_PIECES:
                groups.append([])
                room = MAX_OFFSETS - leg.offsets(piece)
            groups[-1].append(piece)
    for group in groups:
        spans = [route.legs[piece.leg].layer_span(piece) for piece in group]
        layers = min(first for first, _ in spans), max(last for _, last in spans)
        yield Part(group, route.size(group), layers, staged=False)
