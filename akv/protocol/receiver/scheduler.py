"""Choosing whether each offer moves in place or through slots, and when it is granted."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from akv.backends.transport import Revocation
from akv.copy.orders import SMALL_JOB, Loan
from akv.errors import ConfigError, TransportError
from akv.planning.group_plan import DESTINATION, MAX_OFFSETS, Tile
from akv.planning.peer_plan import PeerPlan
from akv.protocol import messages
from akv.protocol.context import CoreContext
from akv.protocol.messages import MAX_GRANT_TILES, MAX_OPEN_GRANTS, Failure
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import InletConnection, OutgoingClaim, Portion, RemoteSender

_LARGE_GRANTS = MAX_OPEN_GRANTS * 3 // 4  # the rest of a session's window is kept for small ones
_KEPT_WHOLE_PORTIONS = 256
_PER_FLUSH = 64
_FEW_RANGES = 64  # so few ranges are written faster than they could be staged
_NO_MEMORY = Failure.of(TransportError, "the receiver had no memory to list its pages")


class _QueueKey(NamedTuple):
    """Each kind of portion waits for a different resource, so each kind has its own queue."""

    sender: RemoteSender
    small: bool
    staged: bool


class GrantScheduler:
    """Queues what has been offered, and grants it as slots, windows and budgets allow.

    `on_failure` must end the receive of a claim that cannot be granted.
    """

    def __init__(
        self,
        context: CoreContext,
        grants: Grants,
        on_failure: Callable[[OutgoingClaim, Failure], None],
    ) -> None:
        self._context = context
        self._on_failure = on_failure
        self._grants = grants
        self._queues: dict[_QueueKey, OrderedDict[OutgoingClaim, deque[Portion]]] = {}
        self.busy = False  # the last flush may have left some that could be granted

    def schedule(
        self, claim: OutgoingClaim, sender: RemoteSender, tiles: list[Tile], runs: list[int]
    ) -> Failure | None:
        """Queue the tiles of one offer, or say why they cannot travel."""
        receive, plan = claim.receive, sender.plan
        slots = any(path.slots for path in self._context.profile.paths)
        if tiles and not slots and not self._grants.budget.could_fit(receive.size):
            cause = f"its {receive.size} bytes exceed the receiver's quarantine budget"
            return Failure.of(
                ConfigError, f"{cause}, and cannot be staged: raise either", "same_ticket"
            )
        can_gather = slots and any(path.slots for path in sender.session.profile.paths)
        for portion in _portions_of(plan, tiles):
            if can_gather and sender.stage_below:
                group_plans = ((plan.groups[tile.group], tile) for tile in portion.tiles)
                ranges = sum(
                    group_plan.estimate_ranges(each, runs, receive.tables)
                    for group_plan, each in group_plans
                )
                portion.staged = ranges > _FEW_RANGES and portion.size < ranges * sender.stage_below
            claim.portions[portion] = None
            self.queue(claim, sender, portion)
        return None

    def grant_early(
        self, claim: OutgoingClaim, sender: RemoteSender
    ) -> messages.GrantMessage | None:
        """Grant a whole claim before its offer, which saves a round trip.

        This is done only on shared slots, where a grant that waits ties up nothing that others
        need.
        """
        if (
            not (connection := sender.connection)
            or not connection.mapped
            or claim.early is not None
        ):
            return None
        if len(sender.early) >= MAX_OPEN_GRANTS:  # a connection's end settles all at once
            return None
        if (whole := _whole_of(claim, sender)) is None:
            return None
        claim.early = Portion(whole.tiles, whole.size, whole.layers, staged=False)
        loan = self._grants.borrow(connection, sender.session.peer_state, small=False)
        assert loan is not None  # a connection with slots of its own always has them
        message = self._grants.issue(claim, sender, connection, claim.early, loan)
        sender.early.add(message.grant)
        return message

    def queue(
        self, claim: OutgoingClaim, sender: RemoteSender, portion: Portion, *, again: bool = False
    ) -> None:
        queue = _QueueKey(sender, portion.size - portion.start <= SMALL_JOB, portion.staged)
        portions = self._queues.setdefault(queue, OrderedDict()).setdefault(claim, deque())
        (portions.appendleft if again else portions.append)(portion)

    def issue(self) -> None:
        """Issue the next grants, up to a limit for each flush. Peers and claims take turns."""
        allowance = _PER_FLUSH
        if self._queues:
            for slots in self._grants.slots.values():
                slots.new_round()
        while self._queues and allowance:
            granted = filter(self._issue_one, list(self._queues))
            if not (count := len(list(islice(granted, allowance)))):
                break
            allowance -= count
        self.busy = not allowance

    def withdraw(self, claim: OutgoingClaim, sender: RemoteSender) -> None:
        """Stop granting for `claim`."""
        for queue in [
            _QueueKey(sender, small, staged) for small in (False, True) for staged in (False, True)
        ]:
            if (waiting := self._queues.get(queue)) and waiting.pop(claim, None) and not waiting:
                del self._queues[queue]

    def _issue_one(self, queue: _QueueKey) -> bool:
        sender, connection = queue.sender, queue.sender.connection
        if connection is None or len(sender.unreported) - len(sender.early) >= MAX_OPEN_GRANTS:
            return False
        if not queue.small and len(sender.large) >= _LARGE_GRANTS:
            return False
        if (waiting := self._queues.get(queue)) is None:  # a failure has emptied it
            return False
        claim = next(iter(waiting))
        if not (target := self._target(queue, claim, connection)):
            return False
        try:
            into = target if isinstance(target, Loan) else _listed(claim, sender, waiting[claim][0])
        except MemoryError:
            self._on_failure(claim, _NO_MEMORY)
            return True
        del self._queues[queue]  # the queue and the claim both go to the back
        portions = waiting.pop(claim)
        portion = portions.popleft()
        if portions:
            waiting[claim] = portions
        if waiting:
            self._queues[queue] = waiting
        message = self._grants.issue(claim, sender, connection, portion, into)
        if not queue.small:
            sender.large.add(message.grant)
        sender.session.post(message)
        claim.receive.granted()
        return True

    def _target(
        self, queue: _QueueKey, claim: OutgoingClaim, connection: InletConnection
    ) -> Loan | bool:
        """Return slots for the claim's next portion, or whether its pages may be exposed now."""
        sender, budget = queue.sender, self._grants.budget
        peer = sender.session.peer_state
        exposable = (
            connection.ours.pages
            and connection.theirs.pages
            and self._context.settings.isolation != "always"
            and budget.could_fit(claim.receive.size)
        )
        fits = exposable and budget.fits_pages(claim, peer)
        if not connection.ours.slots or (fits and not queue.staged):
            return fits
        if exposable and not (queue.staged or queue.small) and _will_refund(sender):
            return False
        if loan := self._grants.borrow(connection, peer, small=queue.small):
            return loan
        if not self._grants.slots[connection.ours.name].lost_to(peer):
            return False
        if connection.inlet.path.revocation is Revocation.WITH_WRITER:
            sender.reconnect()  # over a path whose slots do come back
        elif not exposable:
            cause = "stalled peers hold every slot, so isolated receives wait: see spare_bytes"
            self._context.warn_rarely("slots_exhausted", cause=cause)
        return fits


def _whole_of(claim: OutgoingClaim, sender: RemoteSender) -> Portion | None:
    """Return all that a claim wants of its only source, if one grant can cover that."""
    layers, tokens = sender.plan.source.layers, claim.receive.ticket.tokens
    if (key := (tokens, claim.receive.tokens, claim.receive.have)) not in sender.whole_portions:
        if len(sender.whole_portions) >= _KEPT_WHOLE_PORTIONS:
            sender.whole_portions.clear()
        tiles = claim.tiles([layers[0], layers[-1]], [0, 0], [tokens, tokens])
        portions = list(_portions_of(sender.plan, tiles))
        sender.whole_portions[key] = portions[0] if len(portions) == 1 else None
    return sender.whole_portions[key]


def _listed(claim: OutgoingClaim, sender: RemoteSender, portion: Portion) -> bytes:
    """Return the pages of a portion as a grant lists them."""
    pages = sender.plan.pages(DESTINATION, portion.tiles, claim.receive.tables)
    return np.concatenate(pages, dtype="<u4", casting="unsafe").tobytes()


def _will_refund(sender: RemoteSender) -> bool:
    """Whether a healthy grant is about to make room in the budget for pages."""
    return any(not grant.staged and not grant.orphaned for grant in sender.grants.values())


def _portions_of(plan: PeerPlan, tiles: list[Tile]) -> Iterator[Portion]:
    """Put the tiles into as few portions as the limits on a grant allow, which is usually one."""
    groups: list[list[Tile]] = []
    room = 0
    for whole in tiles:
        group_plan = plan.groups[whole.group]
        for tile in group_plan.cut(whole):
            if (room := room - group_plan.offsets(tile)) < 0 or len(groups[-1]) == MAX_GRANT_TILES:
                groups.append([])
                room = MAX_OFFSETS - group_plan.offsets(tile)
            groups[-1].append(tile)
    for group in groups:
        spans = [plan.groups[tile.group].layer_span(tile) for tile in group]
        layers = min(first for first, _ in spans), max(last for _, last in spans)
        yield Portion(group, plan.size(group), layers, staged=False)
