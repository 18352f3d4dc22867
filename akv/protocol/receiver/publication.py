"""Publication: choosing how each piece travels, and granting memory for it in turn."""

from collections import OrderedDict, deque
from enum import IntEnum, auto

from akv.errors import ConfigError
from akv.planning.leg import Leg, Piece
from akv.protocol.context import Context
from akv.protocol.messages import MAX_GRANT_RANGES, MAX_OPEN_GRANTS, SMALL_PIECE, Failure
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import Claim, Feed, Receive

# In place. Each piece costs a round of messages, and two can be copied at once.
_SMALLEST_PIECE, _LARGEST_PIECE = 8 << 20, 64 << 20
_PIECE_RANGES = 4096
_GRANTED_BYTES = 4 * _LARGEST_PIECE  # per session; bounds what a fence has to wait for
_LARGE_GRANTS = MAX_OPEN_GRANTS // 2
_FEW_RANGES = 64  # these are written sooner than two copies and their threads can start
_CHEAPER_RANGES = 2  # times, where a write is a copy within the host


class _Way(IntEnum):
    """Each waits for something else, and so has its own queue."""

    SMALL = auto()  # in place, at once
    LARGE = auto()  # in place, within the session's window
    STAGED = auto()  # when there is a slot


_Lane = tuple[Feed, _Way]
_Queue = deque[tuple[Piece, int]]  # each is cut to its limit only when its turn comes


class Publisher:
    def __init__(self, context: Context, grants: Grants) -> None:
        self._context = context
        self._grants = grants
        self._lanes: dict[_Lane, OrderedDict[Claim, _Queue]] = {}

    def schedule(self, claim: Claim, feed: Feed, piece: Piece, runs: list[int]) -> Failure | None:
        """Queue a piece that the source has ready, or say why it cannot travel."""
        leg, receive, settings = feed.route.legs[piece.leg], claim.receive, self._context.settings
        room, size = self._slot_room(feed, leg), leg.size(piece)
        if not room and not self._grants.budget.could_fit(receive.size):
            cause = f"its {receive.size} bytes exceed the receiver's quarantine budget"
            return Failure.of(ConfigError, f"{cause}, and cannot be staged: raise either")
        ranges = leg.estimate_ranges(piece, runs, receive.tables)
        range_bytes = max(size // ranges, 1)
        stage_below = settings.stage_below // (_CHEAPER_RANGES if feed.copies else 1)
        small = ranges > _FEW_RANGES and range_bytes < stage_below
        if self._isolates(receive, feed) or (small and room and feed.session.profile.staging.slots):
            self._queue((feed, _Way.STAGED), claim).append((piece, room))
        else:
            # A little over half, so that rounding down to whole pages leaves no third piece.
            half = max(size * 33 // 64, _SMALLEST_PIECE)
            most = min(range_bytes * _PIECE_RANGES, leg.narrowest * MAX_GRANT_RANGES)
            limit = min(half, _LARGEST_PIECE, most)
            self._queue((feed, _in_place(size)), claim).append((piece, limit))
        return None

    def publish(self) -> None:
        """Grant all that windows, slots and budgets allow, peers and claims taking turns."""
        while self._lanes and sum(map(self._publish_one, list(self._lanes))):
            pass

    def withdraw(self, claim: Claim, feed: Feed) -> None:
        """Stop granting for `claim`."""
        for way in _Way:
            self._dequeue((feed, way), claim)

    def grant_again(self, claim: Claim, feed: Feed, piece: Piece, *, staged: bool) -> None:
        """Queue a piece that was not written."""
        size = feed.route.legs[piece.leg].size(piece)
        self._queue((feed, _Way.STAGED if staged else _in_place(size)), claim).appendleft(
            (piece, size)
        )

    def _publish_one(self, lane: _Lane) -> bool:
        feed, way = lane
        staged, window_full = way is _Way.STAGED, len(feed.unreported) >= MAX_OPEN_GRANTS
        if way is _Way.LARGE:
            large = sum(grant.size > SMALL_PIECE for grant in feed.grants.values())
            window_full |= feed.granted >= _GRANTED_BYTES or large >= _LARGE_GRANTS
        if feed.connection is None or window_full or lane not in self._lanes:
            return False
        slots, budget, peer = self._grants.slots, self._grants.budget, feed.session.counterpart
        claim = next(iter(self._lanes[lane]))
        gets_slot = staged and budget.fits_slot(peer) and slots.available_to(peer)
        if not gets_slot:
            if staged and not slots.lost_to(peer):
                return False
            if staged and self._isolates(claim.receive, feed):
                cause = "stalled peers hold every slot, so isolated receives wait: see spare_bytes"
                self._context.warn_rarely("slots_exhausted", cause=cause)
                return False
            if not budget.fits_pages(claim, peer):
                return not staged and self._stage_instead(claim, lane)
        queue = self._dequeue(lane, claim)
        whole, limit = queue.popleft()
        piece, *rest = feed.route.legs[whole.leg].cut(whole, limit, staged=staged)
        queue.extendleft((part, limit) for part in reversed(rest))
        if queue:
            self._lanes.setdefault(lane, OrderedDict())[claim] = queue
        self._grants.publish(claim, feed, feed.connection, piece, gets_slot=gets_slot)
        return True

    def _isolates(self, receive: Receive, feed: Feed) -> bool:
        """Whether the pages of `receive` may never be granted to this writer."""
        isolation = self._context.settings.isolation
        return (
            isolation == "always"
            or self._context.profile.staging.required
            or feed.session.profile.staging.required
            or (isolation == "when_needed" and not feed.revocable)
            or not self._grants.budget.could_fit(receive.size)
        )

    def _stage_instead(self, claim: Claim, lane: _Lane) -> bool:
        """The budget has no room for the pages. Unless some is about to return, expose a slot."""
        feed, _ = lane
        if any(grant.slot is None and not grant.orphaned for grant in feed.grants.values()):
            return False
        pieces = [piece for piece, _ in self._lanes[lane][claim]]
        rooms = [self._slot_room(feed, feed.route.legs[piece.leg]) for piece in pieces]
        if all(rooms):
            self._dequeue(lane, claim)
            self._queue((feed, _Way.STAGED), claim).extend(zip(pieces, rooms, strict=True))
        return all(rooms)

    def _slot_room(self, feed: Feed, leg: Leg) -> int:
        """The bytes of the largest staged piece, or 0 if there can be none."""
        ours, theirs = self._context.profile.staging, feed.session.profile.staging
        if not ours.slots or leg.widest_cell > ours.slot_bytes:
            return 0
        gathers = theirs.slots and leg.widest_cell <= theirs.slot_bytes
        room = min(ours.slot_bytes, theirs.slot_bytes) if gathers else ours.slot_bytes
        return min(room, leg.narrowest * MAX_GRANT_RANGES)

    def _queue(self, lane: _Lane, claim: Claim) -> _Queue:
        return self._lanes.setdefault(lane, OrderedDict()).setdefault(claim, deque())

    def _dequeue(self, lane: _Lane, claim: Claim) -> _Queue:
        """Take a claim out of its lane, and send the lane to the back."""
        waiting = self._lanes.pop(lane, OrderedDict())
        queue = waiting.pop(claim, deque())
        if waiting:
            self._lanes[lane] = waiting
        return queue


def _in_place(size: int) -> _Way:
    return _Way.SMALL if size <= SMALL_PIECE else _Way.LARGE
