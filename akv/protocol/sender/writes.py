"""Serving grants: from admission to the report that settles each."""

from collections import OrderedDict

import numpy as np

from akv.errors import ProtocolError, TransportError
from akv.planning.route import DESTINATION, SOURCE, Route
from akv.protocol.actions import InPlace, Staged, StartWrite
from akv.protocol.context import Context
from akv.protocol.messages import MAX_OPEN_GRANTS, Failure, Grant, Report
from akv.protocol.sender.records import Claim, Inbox, Send, Write
from akv.protocol.slots import Slots
from akv.protocol.states import ClaimState, WriteState

# Per session. Whatever has been handed to a transport is in doubt if the peer dies, and can no
# longer be fenced, so it gets only enough to keep it busy.
_MAX_STARTED = 8


class Writes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.slots = Slots(context.profile.staging)
        self._writes: dict[int, Write] = {}
        self._queues: dict[Inbox, OrderedDict[Write, None]] = {}

    def __getitem__(self, write: int) -> Write:
        return self._writes[write]

    def admit(self, inbox: Inbox, grant: Grant) -> None:
        if grant.grant != inbox.admitted or inbox.writes >= MAX_OPEN_GRANTS:
            raise ProtocolError(f"grant {grant.grant} is out of turn")
        claim = inbox.claims.get(grant.claim)
        if claim is None:  # it crossed our refusal
            inbox.admitted += 1
            inbox.session.post(Report(grant.grant, done=False))
            return
        send, route = claim.send, inbox.route
        if send is None or route is None or claim.machine.state is not ClaimState.OFFERED:
            raise ProtocolError(f"grant {grant.grant} answers no offer")
        target = self._target(inbox, route, send, grant)
        write = Write(next(self._context.ids), grant.grant, claim, send, route, grant.piece, target)
        send.add_accessor(write)
        self._writes[write.id], claim.writes[write] = write, None
        inbox.admitted += 1
        inbox.writes += 1
        self._queues.setdefault(inbox, OrderedDict())[write] = None

    def start_queued(self) -> None:
        """Start the writes that there is room for."""
        for inbox, queue in list(self._queues.items()):
            waiting = len(queue)
            for write in list(queue):
                if inbox.started >= _MAX_STARTED:
                    break
                if (target := self._claim_target(write)) is not None:
                    del queue[write]
                    self._start(write, target)
            if len(queue) < waiting or not queue:
                del self._queues[inbox]
                if queue:  # to the back, so that peers take turns at the slots
                    self._queues[inbox] = queue

    def withdraw(self, claim: Claim) -> None:
        """Drop the queued writes of a closed claim. Those being prepared stop at `may_submit`."""
        for write in [write for write in claim.writes if not write.started]:
            del self._queues[claim.inbox][write]
            self._settle(write, WriteState.NOT_SUBMITTED)

    def may_submit(self, write: Write) -> bool:
        if write.claim.closed:
            self._settle(write, WriteState.NOT_SUBMITTED)
            return False
        write.machine.move(WriteState.SUBMITTING)
        if write.slot is not None:  # from here on the transport reads only the slot
            write.reads_pages = False
            write.send.drop_accessor(write)
        return True

    def submitted(self, write: Write) -> None:
        write.machine.move(WriteState.SUBMITTED)

    def doubt(self, write: Write, cause: str) -> None:
        """An error ends the requests that share the connection. It frees nothing."""
        write.machine.move(WriteState.IN_DOUBT)
        write.claim.inbox.session.fail(Failure.of(TransportError, f"a write failed: {cause}"))

    def done(self, write: Write) -> None:
        write.send.moved += write.route.size(write.piece)
        self._settle(write, WriteState.DONE)

    def _claim_target(self, write: Write) -> InPlace | Staged | None:
        session = write.claim.inbox.session.name
        if isinstance(write.target, InPlace):
            return write.target
        if self.slots.available_to(session):
            write.slot = self.slots.take(session, write)
        elif not self.slots.lost_to(session):
            return None
        return Staged(write.slot, write.target)

    def _start(self, write: Write, target: InPlace | Staged) -> None:
        inbox, route, piece = write.claim.inbox, write.route, write.piece
        write.started = True
        inbox.started += 1
        pages = write.send.table[route.positions(SOURCE, piece)]
        action = StartWrite(write.id, inbox.session.name, route, piece, pages, target)
        self._context.actions.append(action)

    def _settle(self, write: Write, state: WriteState) -> None:
        write.machine.move(state)
        del self._writes[write.id], write.claim.writes[write]
        write.claim.inbox.writes -= 1
        write.claim.inbox.started -= write.started
        write.claim.inbox.session.post(Report(write.grant, done=state is WriteState.DONE))
        if write.slot is not None:
            self.slots.give_back(write.slot)
        if write.reads_pages:
            write.send.drop_accessor(write)

    def _target(self, inbox: Inbox, route: Route, send: Send, grant: Grant) -> InPlace | int:
        piece = grant.piece
        if not (
            0 <= piece.first_buffer < piece.stop_buffer <= len(route.targets)
            and 0 <= piece.first_token < piece.stop_token <= send.ticket.tokens
        ):
            raise ProtocolError(f"grant {grant.grant} asks for {piece}, which was not offered")
        if isinstance(grant.target, int):
            ours, theirs = self._context.profile.staging, inbox.session.profile.staging
            room = min(ours.slot_bytes, theirs.slot_bytes) if ours.slots else 0
            if grant.target >= theirs.slots or route.size(piece) > room:
                raise ProtocolError(f"grant {grant.grant} does not fit a slot")
            return theirs.address + grant.target * theirs.slot_bytes
        positions = route.positions(DESTINATION, piece)
        if len(grant.target) != 4 * (positions.stop - positions.start):
            raise ProtocolError(f"grant {grant.grant} lists the wrong number of pages")
        pages = np.frombuffer(grant.target, "<u4").astype(np.int64)
        if pages.max() >= route.layouts[DESTINATION].pages:
            raise ProtocolError(f"grant {grant.grant} lists a page that its cache does not have")
        return InPlace(pages)
