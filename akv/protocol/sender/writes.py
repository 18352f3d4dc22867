"""Serving grants: from admission to the report on each."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from akv.errors import ProtocolError, TransportError
from akv.planning.leg import DESTINATION, SOURCE, Leg, Piece
from akv.planning.route import Route
from akv.protocol.actions import CloseConnection, InPlace, Staged, StartWrite
from akv.protocol.context import Context
from akv.protocol.gateways import Gateways
from akv.protocol.messages import (
    MAX_GRANT_RANGES,
    MAX_OPEN_GRANTS,
    SMALL_PIECE,
    Failure,
    Fate,
    Grant,
    Report,
)
from akv.protocol.sender.records import Claim, Connection, Inbox, Send, Write
from akv.protocol.slots import Slots
from akv.protocol.states import ClaimState, WriteState

# Per session. Whatever has been handed to a transport is in doubt if the peer dies, and can no
# longer be fenced, so it gets only enough to keep it busy.
_MAX_STARTED, _MAX_LARGE = 8, 6
_FATES = {
    WriteState.DONE: Fate.DONE,
    WriteState.NOT_SUBMITTED: Fate.NOT_SUBMITTED,
    WriteState.REVOKED: Fate.REVOKED,
}


class Writes:
    """`on_failure` must close an open claim whose write has failed."""

    def __init__(self, context: Context, on_failure: Callable[[Claim, Failure], None]) -> None:
        self._context = context
        self._on_failure = on_failure
        self._writes: dict[int, Write] = {}
        self._queues: dict[Inbox, OrderedDict[Write, None]] = {}
        self.slots = Slots(context)
        self.outlets = Gateways(context, "outlet", shared=context.shared, on_gone=self._revoke)

    def __getitem__(self, write: int) -> Write:
        return self._writes[write]

    def admit(self, inbox: Inbox, connection: Connection, grant: Grant) -> None:
        if grant.grant < inbox.admitted or inbox.writes >= MAX_OPEN_GRANTS:
            raise ProtocolError(f"grant {grant.grant} is out of turn")
        claim = inbox.claims.get(grant.claim)
        if claim is None or connection.retired:  # it crossed our refusal, or our `Reconnect`
            inbox.admitted = grant.grant + 1
            inbox.session.post(Report(grant.grant, Fate.NOT_SUBMITTED))
            return
        send, route = claim.send, inbox.route
        if send is None or route is None or claim.machine.state is not ClaimState.OFFERED:
            raise ProtocolError(f"grant {grant.grant} answers no offer")
        if not _offered(send, route, grant.piece):
            raise ProtocolError(
                f"grant {grant.grant} asks for {grant.piece}, which was not offered"
            )
        leg = route.legs[grant.piece.leg]
        target, number = _target(inbox, leg, grant), next(self._context.ids)
        ours = self._context.profile.staging
        if ours.required and (
            isinstance(target, InPlace) or leg.size(grant.piece) > ours.slot_bytes
        ):
            raise ProtocolError(f"grant {grant.grant} cannot go through one of the sender's slots")
        write = Write(
            number, grant.grant, claim, connection, send, leg, grant.piece, target, grant.checked
        )
        send.granted()
        send.add_accessor(write)
        self._writes[write.id], claim.writes[write] = write, None
        inbox.admitted = grant.grant + 1
        inbox.writes += 1
        self._queues.setdefault(inbox, OrderedDict())[write] = None

    def flush(self) -> None:
        """Start the writes that there is room for."""
        self.outlets.close_retired()
        for inbox, queue in list(self._queues.items()):
            waiting = len(queue)
            for write in list(queue):
                if inbox.started >= _MAX_STARTED:
                    break
                if inbox.started_large >= _MAX_LARGE and write.size > SMALL_PIECE:
                    continue
                if (target := self._claim_target(write)) is not None:
                    del queue[write]
                    self._start(write, target)
            if len(queue) < waiting or not queue:
                del self._queues[inbox]
                if queue:  # to the back, so that peers take turns at the slots
                    self._queues[inbox] = queue

    def withdraw(self, claim: Claim) -> None:
        """Drop the queued writes of a closed claim, and give its submitted ones a while to finish.

        Those being prepared stop at `may_submit`.
        """
        for write in list(claim.writes):
            if not write.started:
                del self._queues[claim.inbox][write]
                self._settle(write, WriteState.NOT_SUBMITTED)
            elif write.machine.state is not WriteState.ADMITTED:
                self._await_handle(write)

    def retire(self, inbox: Inbox, connection: Connection) -> None:
        """Submit nothing more over `connection`. The receiver grants the rest again."""
        if not connection.retired:
            connection.retired = True
            for write in self._queues.pop(inbox, ()):
                self._settle(write, WriteState.NOT_SUBMITTED)
            self._close_if_unused(connection)

    def may_submit(self, write: Write) -> bool:
        if write.claim.closed or write.connection.retired:
            self._settle(write, WriteState.NOT_SUBMITTED)
            return False
        write.machine.move(WriteState.SUBMITTING)
        write.connection.outlet.accesses[write] = None
        write.connection.writes += 1
        if write.slot is not None:  # from here on the transport reads only the slot
            write.reads_pages = False
            write.send.drop_accessor(write)
        return True

    def submitted(self, write: Write) -> None:
        write.machine.move(WriteState.SUBMITTED)

    def doubt(self, write: Write, cause: str) -> None:
        """An error ends the request and starts a rotation. It frees nothing."""
        write.machine.move(WriteState.IN_DOUBT)
        if not write.claim.closed:
            self._context.log("warning", "write_failed", peer=write.peer, cause=cause)
            self._on_failure(write.claim, Failure.of(TransportError, f"a write failed: {cause}"))
        self._pursue(write)

    def done(self, write: Write) -> None:
        write.send.moved += write.size
        self._settle(write, WriteState.DONE)

    def _await_handle(self, write: Write) -> None:
        patience = self._context.settings.fence_timeout
        write.timer = self._context.after(patience, lambda: self._pursue(write))

    def _pursue(self, write: Write) -> None:
        write.overdue = True
        self._context.timers.cancel(write.timer)
        self.outlets.retire(write.connection.outlet)

    def _revoke(self, write: Write) -> None:
        """The write's outlet has gone."""
        if write.machine.state is not WriteState.IN_DOUBT:
            self.doubt(write, "it made no progress, and its connection had to be closed")
        self._settle(write, WriteState.REVOKED)

    def _claim_target(self, write: Write) -> InPlace | Staged | None:
        peer = write.claim.inbox.session.counterpart
        if isinstance(write.target, InPlace):
            return write.target
        if write.size > self._context.settings.slot_bytes:
            return Staged(None, write.target)
        if self.slots.available_to(peer):
            write.slot = self.slots.take(peer, write)
        elif self._context.profile.staging.required or not self.slots.lost_to(peer):
            return None
        return Staged(write.slot, write.target)

    def _start(self, write: Write, target: InPlace | Staged) -> None:
        leg, piece, connection = write.leg, write.piece, write.connection
        write.started = True
        write.claim.inbox.started += 1
        write.claim.inbox.started_large += write.size > SMALL_PIECE
        pages = leg.pages(SOURCE, piece, write.send.tables)
        self._context.actions.append(
            StartWrite(
                write.id, connection.id, write.grant, leg, piece, pages, target, write.checked
            )
        )

    def _settle(self, write: Write, state: WriteState) -> None:
        write.machine.move(state)
        inbox, connection = write.claim.inbox, write.connection
        del self._writes[write.id], write.claim.writes[write]
        self._context.timers.cancel(write.timer)
        inbox.writes -= 1
        inbox.started -= write.started
        inbox.started_large -= write.started and write.size > SMALL_PIECE
        inbox.session.post(Report(write.grant, _FATES[state], write.checksum))
        if state is not WriteState.NOT_SUBMITTED:
            self.outlets.finished(connection.outlet, write)
            connection.writes -= 1
            self._close_if_unused(connection)
        if write.slot is not None:
            self.slots.give_back(write.slot)
        if write.reads_pages:
            write.send.drop_accessor(write)

    def _close_if_unused(self, connection: Connection) -> None:
        if connection.retired and not connection.writes and connection.outlet.usable:
            self._context.actions.append(CloseConnection(connection.id))


def _offered(send: Send, route: Route, piece: Piece) -> bool:
    """Whether all of `piece` is ready and none of it stale, so that every entry has a page."""
    if not 0 <= piece.leg < len(route.legs):
        return False
    leg = route.legs[piece.leg]
    if not 0 <= piece.first_pair < piece.stop_pair <= len(leg.pairs):
        return False
    ready = min(map(send.ready.__getitem__, leg.layers(piece)))
    return any(
        whole.first_cell <= piece.first_cell < piece.stop_cell <= whole.stop_cell
        for whole in leg.wanted((piece.first_pair, piece.stop_pair), 0, ready, send.ticket.tokens)
    )


def _target(inbox: Inbox, leg: Leg, grant: Grant) -> InPlace | int:
    size = leg.size(grant.piece)
    if size > leg.narrowest * MAX_GRANT_RANGES:
        raise ProtocolError(f"grant {grant.grant} has over {MAX_GRANT_RANGES} ranges")
    if isinstance(grant.target, int):
        theirs = inbox.session.profile.staging
        if grant.target >= theirs.slots or size > theirs.slot_bytes:
            raise ProtocolError(f"grant {grant.grant} does not fit a slot")
        return theirs.address + grant.target * theirs.slot_bytes
    entries = leg.entries(DESTINATION, grant.piece)
    if len(grant.target) != 4 * (entries.stop - entries.start):
        raise ProtocolError(f"grant {grant.grant} lists the wrong number of pages")
    pages = np.frombuffer(grant.target, "<u4").astype(np.int64)
    if pages.max() >= leg.groups[DESTINATION].pages:
        raise ProtocolError(f"grant {grant.grant} lists a page that its cache does not have")
    return InPlace(pages)
