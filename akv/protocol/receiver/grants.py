"""Publication: choosing how each piece travels, granting memory for it, and settling the grant."""

from collections import OrderedDict

from akv.planning.route import DESTINATION, Piece, count_runs
from akv.protocol import messages
from akv.protocol.actions import Scatter
from akv.protocol.context import Context
from akv.protocol.messages import MAX_OPEN_GRANTS
from akv.protocol.receiver.records import Claim, Grant, Outlet
from akv.protocol.slots import Slots
from akv.protocol.states import GrantState

# In place. Each piece costs a round of messages, and two can be copied at once.
_SMALLEST_PIECE, _LARGEST_PIECE = 8 << 20, 64 << 20
_PIECE_RANGES = 4096
_GRANTED_BYTES = 4 * _LARGEST_PIECE  # per session; bounds what a fence has to wait for
_FEW_RANGES = 64  # these are written sooner than two copies and their threads can start

_Lane = tuple[Outlet, bool]  # staged claims wait for slots, and must not hold up the others


class Grants:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.slots = Slots(context.profile.staging)
        self._lanes: dict[_Lane, OrderedDict[Claim, Piece]] = {}
        self._grants: dict[int, Grant] = {}
        self.awaited = 0  # grants whose bytes may still arrive

    def __getitem__(self, grant: int) -> Grant:
        return self._grants[grant]

    def schedule(self, claim: Claim, outlet: Outlet, source_runs: int) -> None:
        """Cut what an offered claim lacks into pieces, and queue them."""
        route, receive = outlet.route, claim.receive
        wanted = route.whole(receive.have, receive.ticket.tokens)
        claim.lacking = route.size(wanted)
        if not claim.lacking:
            return
        runs = source_runs + count_runs(receive.table[route.positions(DESTINATION, wanted)]) - 1
        ranges = route.estimate_ranges(wanted, max(runs, 1))
        range_bytes = claim.lacking // ranges
        stagings = self._context.profile.staging, outlet.session.profile.staging
        slot_bytes = min(staging.slot_bytes if staging.slots else 0 for staging in stagings)
        claim.staged = (
            ranges > _FEW_RANGES
            and range_bytes < self._context.settings.stage_below
            and route.widest_token <= slot_bytes
        )
        if claim.staged:
            claim.pieces = route.cut_by_buffers(wanted, slot_bytes)
        else:
            # A little over half, so that rounding down to whole pages leaves no third piece.
            half = max(claim.lacking * 33 // 64, _SMALLEST_PIECE)
            limit = min(half, _LARGEST_PIECE, range_bytes * _PIECE_RANGES)
            claim.pieces = route.cut_by_tokens(wanted, limit)
        self._queue_next(claim, (outlet, claim.staged))

    def publish(self) -> bool:
        """Grant all that windows and slots allow, peers and claims taking turns. True if any."""
        before = self.awaited
        while sum(self._publish_one(lane) for lane in list(self._lanes)):
            pass
        return self.awaited > before

    def quarantine(self, claim: Claim, outlet: Outlet) -> None:
        """Stop granting for a failed claim. What it has published stays held until settled."""
        lane = outlet, claim.staged
        if claim in (waiting := self._lanes.get(lane, OrderedDict())):
            del waiting[claim]
            if not waiting:
                del self._lanes[lane]
        for grant in outlet.grants.values():
            if grant.claim is claim:
                grant.machine.move(GrantState.QUARANTINED)

    def reported(self, grant: Grant, *, done: bool) -> None:
        """The writer has finished with `grant`, for good."""
        outlet, claim = grant.outlet, grant.claim
        del outlet.grants[grant.number]
        outlet.granted_bytes -= grant.size
        self.awaited -= 1
        wanted = done and grant.machine.state is GrantState.PUBLISHED
        if wanted and grant.slot is not None:
            grant.machine.move(GrantState.SCATTERING)
            claim.receive.add_accessor(grant)
            self._context.actions.append(
                Scatter(grant.id, outlet.route, grant.piece, grant.pages, grant.slot)
            )
        else:
            self.settle(grant, arrived=wanted)

    def settle(self, grant: Grant, *, arrived: bool) -> None:
        touched_pages = grant.slot is None or grant.machine.state is GrantState.SCATTERING
        grant.machine.move(GrantState.SETTLED)
        del self._grants[grant.id]
        if arrived:
            grant.claim.lacking -= grant.size
            grant.claim.receive.moved += grant.size
        if grant.slot is not None:
            self.slots.give_back(grant.slot)
        if touched_pages:
            grant.claim.receive.drop_accessor(grant)

    def _publish_one(self, lane: _Lane) -> bool:
        outlet, staged = lane
        if len(outlet.grants) >= MAX_OPEN_GRANTS or outlet.granted_bytes >= _GRANTED_BYTES:
            return False
        session = outlet.session.name
        gets_slot = staged and self.slots.available_to(session)
        if staged and not gets_slot and not self.slots.lost_to(session):
            return False
        waiting = self._lanes.pop(lane)
        claim, piece = waiting.popitem(last=False)
        if waiting:
            self._lanes[lane] = waiting
        self._queue_next(claim, lane)

        pages = claim.receive.table[outlet.route.positions(DESTINATION, piece)]
        number, size = outlet.published, outlet.route.size(piece)
        grant = Grant(next(self._context.ids), number, claim, outlet, piece, size, pages)
        self._grants[grant.id] = outlet.grants[number] = grant
        outlet.published += 1
        outlet.granted_bytes += size
        self.awaited += 1
        target: int | bytes
        if gets_slot:  # then only the slot is exposed, and not the pages
            target = grant.slot = self.slots.take(session, grant)
        else:
            target = pages.astype("<u4").tobytes()
            claim.receive.add_accessor(grant)
        outlet.session.post(messages.Grant(number, claim.id, piece, target))
        return True

    def _queue_next(self, claim: Claim, lane: _Lane) -> None:
        if claim.pieces is not None and (piece := next(claim.pieces, None)) is not None:
            self._lanes.setdefault(lane, OrderedDict())[claim] = piece
