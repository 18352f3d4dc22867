"""Publication: choosing how each piece travels, and granting memory for it in turn."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from akv.errors import ConfigError
from akv.planning.route import DESTINATION, Piece, count_runs
from akv.protocol.context import Context
from akv.protocol.messages import MAX_GRANT_RANGES, MAX_OPEN_GRANTS, Failure
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import Claim, Feed

# In place. Each piece costs a round of messages, and two can be copied at once.
_SMALLEST_PIECE, _LARGEST_PIECE = 8 << 20, 64 << 20
_PIECE_RANGES = 4096
_GRANTED_BYTES = 4 * _LARGEST_PIECE  # per session; bounds what a fence has to wait for
_FEW_RANGES = 64  # these are written sooner than two copies and their threads can start

_Lane = tuple[Feed, bool]  # staged claims wait for slots, and must not hold up the others


class Publisher:
    def __init__(self, context: Context, grants: Grants) -> None:
        self._context = context
        self._grants = grants
        self._lanes: dict[_Lane, OrderedDict[Claim, Piece]] = {}

    def schedule(self, claim: Claim, feed: Feed, source_runs: int) -> Failure | None:
        """Cut what an offered claim lacks into pieces and queue them, or say why not."""
        route, receive, settings = feed.route, claim.receive, self._context.settings
        wanted = route.whole(receive.have, receive.ticket.tokens)
        claim.lacking = route.size(wanted)
        if not claim.lacking:
            return None
        runs = source_runs + count_runs(receive.table[route.positions(DESTINATION, wanted)]) - 1
        ranges = route.estimate_ranges(wanted, max(runs, 1))
        range_bytes = max(claim.lacking // ranges, 1)
        oversized = not self._grants.budget.could_fit(receive.size)
        if oversized and not self._slot_room(feed):
            cause = f"its {receive.size} bytes exceed the receiver's quarantine budget"
            return Failure.of(ConfigError, f"{cause}, and cannot be staged: raise either")
        claim.isolated = (
            oversized
            or settings.isolation == "always"
            or (settings.isolation == "when_needed" and not feed.revocable)
        )
        small = ranges > _FEW_RANGES and range_bytes < settings.stage_below
        both_stage = self._slot_room(feed) and feed.session.profile.staging.slots
        claim.staged = claim.isolated or bool(small and both_stage)
        if claim.staged:
            claim.pieces = route.cut_by_buffers(wanted, self._slot_room(feed))
        else:
            # A little over half, so that rounding down to whole pages leaves no third piece.
            half = max(claim.lacking * 33 // 64, _SMALLEST_PIECE)
            most = min(range_bytes * _PIECE_RANGES, route.narrowest * MAX_GRANT_RANGES)
            claim.pieces = route.cut_by_tokens(wanted, min(half, _LARGEST_PIECE, most))
        self._queue_next(claim, feed)
        return None

    def publish(self) -> None:
        """Grant all that windows, slots and budgets allow, peers and claims taking turns."""
        while sum(self._publish_one(lane) for lane in list(self._lanes)):
            pass

    def withdraw(self, claim: Claim, feed: Feed) -> Iterator[Piece]:
        """Stop granting for `claim`, and return the pieces that were still to come."""
        lane = feed, claim.staged
        if claim not in (waiting := self._lanes.get(lane, OrderedDict())):
            return iter(())
        piece = waiting.pop(claim)
        if not waiting:
            del self._lanes[lane]
        return itertools.chain([piece], claim.pieces)

    def grant_again(self, claim: Claim, feed: Feed, piece: Piece) -> None:
        """Queue a piece that was not written."""
        room = self._slot_room(feed)
        pieces = feed.route.cut_by_buffers(piece, room) if claim.staged else [piece]
        claim.pieces = itertools.chain(pieces, self.withdraw(claim, feed))
        self._queue_next(claim, feed)

    def _publish_one(self, lane: _Lane) -> bool:
        feed, staged = lane
        window_full = len(feed.unreported) >= MAX_OPEN_GRANTS or feed.granted >= _GRANTED_BYTES
        if feed.connection is None or window_full or lane not in self._lanes:
            return False
        slots, budget, peer = self._grants.slots, self._grants.budget, feed.session.counterpart
        claim, piece = next(iter(self._lanes[lane].items()))
        gets_slot = staged and budget.fits_slot(peer) and slots.available_to(peer)
        if not gets_slot:
            if staged and not slots.lost_to(peer):
                return False
            if claim.isolated:
                cause = "stalled peers hold every slot, so isolated receives wait: see spare_bytes"
                self._context.warn_rarely("slots_exhausted", cause=cause)
                return False
            if not claim.in_place and not budget.fits_pages(peer, claim.receive.size):
                return not staged and self._stage_instead(claim, feed)
        waiting = self._lanes.pop(lane)
        del waiting[claim]
        if waiting:
            self._lanes[lane] = waiting
        self._queue_next(claim, feed)
        self._grants.publish(claim, feed, feed.connection, piece, gets_slot=gets_slot)
        return True

    def _stage_instead(self, claim: Claim, feed: Feed) -> bool:
        """The budget has no room for the pages. Unless some is about to return, expose a slot."""
        room = self._slot_room(feed)
        if not room or any(g.slot is None and not g.orphaned for g in feed.grants.values()):
            return False
        claim.pieces = itertools.chain.from_iterable(
            feed.route.cut_by_buffers(piece, room) for piece in self.withdraw(claim, feed)
        )
        claim.staged = True
        self._queue_next(claim, feed)
        return True

    def _slot_room(self, feed: Feed) -> int:
        """The bytes of the largest staged piece, or 0 if there can be none."""
        ours, theirs = self._context.profile.staging, feed.session.profile.staging
        token = feed.route.widest_token
        if not ours.slots or token > ours.slot_bytes:
            return 0
        gathers = theirs.slots and token <= theirs.slot_bytes
        room = min(ours.slot_bytes, theirs.slot_bytes) if gathers else ours.slot_bytes
        return min(room, feed.route.narrowest * MAX_GRANT_RANGES)

    def _queue_next(self, claim: Claim, feed: Feed) -> None:
        if (piece := next(claim.pieces, None)) is not None:
            self._lanes.setdefault((feed, claim.staged), OrderedDict())[claim] = piece
