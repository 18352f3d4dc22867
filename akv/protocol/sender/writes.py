"""A write's life on the sender, from admitting its grant to the evidence that ends it."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from akv.copy import orders
from akv.copy.orders import MOST_SLOTS, SMALL_JOB, Broken, JobEnded, Loan, StopJob
from akv.errors import ProtocolError, TransportError
from akv.planning.description import Copy
from akv.planning.group_plan import DESTINATION, SOURCE
from akv.protocol.actions import TakeChecksum
from akv.protocol.context import CoreContext
from akv.protocol.gateways import Gateways
from akv.protocol.messages import MAX_OPEN_GRANTS, Failure, GrantMessage, ReportMessage, WriteResult
from akv.protocol.sender.records import IncomingClaim, OutletConnection, RemoteReceiver, Write
from akv.protocol.sender.validation import size_of, target_of
from akv.protocol.slots import SlotLender
from akv.protocol.states import ClaimState, WriteEvent, WriteState

_MOST_BREAKS = 5  # a claim fails after so many broken connections in a row with no progress
_RESULTS = {
    WriteState.DONE: WriteResult.DONE,
    WriteState.STOPPED: WriteResult.STOPPED,
    WriteState.REVOKED: WriteResult.REVOKED,
}


class Writes:
    """Serves grants, and reports on each. `states.WRITE` is its table.

    `on_failure` must close an open claim whose write has failed.
    """

    def __init__(
        self, context: CoreContext, slots: int, on_failure: Callable[[IncomingClaim, Failure], None]
    ) -> None:
        self._context = context
        self._on_failure = on_failure
        self._writes: dict[int, Write] = {}
        self._waiting: dict[OutletConnection, OrderedDict[Write, None]] = {}  # for send slots
        self._connections: dict[int, OutletConnection] = {}  # those that have writes
        self.slots = SlotLender(context, slots)
        self.outlets = Gateways(context, "outlet", on_gone=self._outlet_closed)

    def __contains__(self, write: int) -> bool:
        return write in self._writes

    def admit(self, receiver: RemoteReceiver, grant: GrantMessage) -> None:
        if grant.grant < receiver.admitted or receiver.writes - receiver.early >= MAX_OPEN_GRANTS:
            raise ProtocolError(f"grant {grant.grant} is out of turn")
        self._serve(receiver, receiver.claims.get(grant.claim), grant, early=False)
        receiver.admitted = grant.grant + 1

    def park(self, claim: IncomingClaim, grant: GrantMessage) -> None:
        """Keep a grant that came with its claim until the first offer."""
        receiver = claim.receiver
        if grant.grant < receiver.admitted or grant.claim != claim.message.claim or not claim.takes:
            raise ProtocolError(f"grant {grant.grant} is out of turn")
        receiver.admitted, claim.early = grant.grant + 1, grant

    def unpark(self, claim: IncomingClaim, *, complete: bool) -> None:
        """Serve a claim's early grant if its first offer is `complete`, and otherwise stop it."""
        grant, claim.early = claim.early, None
        if grant is not None:
            try:
                self._serve(claim.receiver, claim if complete else None, grant, early=True)
            except ProtocolError as error:
                self._on_failure(claim, Failure.of(ProtocolError, str(error)))  # before the report
                claim.receiver.session.post(ReportMessage(grant.grant, WriteResult.STOPPED))

    def flush(self) -> None:
        """Start the writes that there are now slots for."""
        self.outlets.close_retired()
        self.slots.new_round()
        for connection, queue in list(self._waiting.items()):
            waiting = len(queue)
            while queue and self._start_staged(next(iter(queue))):
                queue.popitem(last=False)
            if len(queue) < waiting or not queue:
                del self._waiting[connection]
                if queue:  # to the back, so that peers take turns at the slots
                    self._waiting[connection] = queue

    def withdraw(self, claim: IncomingClaim) -> None:
        """Stop the writes of a closed claim. Chunks under way get `fence_timeout` to finish."""
        self.unpark(claim, complete=False)
        for write in list(claim.writes):
            self._stop(write, self._context.settings.fence_timeout)

    def retire(self, connection: OutletConnection) -> None:
        """Start no more chunks on `connection`. The receiver grants the rest again."""
        connection.retired = True
        if not connection.writes:
            self.outlets.disconnect(connection.outlet, connection.id)
        for write in list(connection.writes):
            self._stop(write, self.outlets.grace_period)

    def on_checksum(self, job: int, checksum: bytes, error: str | None) -> None:
        write = self._writes[job]
        write.machine.fire(WriteEvent.CHECKSUM_ENDED)
        write.checksum = checksum
        if write.claim.closed or write.connection.retired:
            self._settle(write, WriteEvent.UNWANTED)
        elif error is not None:
            self._fail(write.claim, f"the sender could not take a checksum: {error}")
        else:
            self._queue(write)

    def on_gathered(self, job: int) -> None:
        """A stopped write reads only its slots from now on, so the send's pages can go."""
        write = self._writes[job]
        write.machine.fire(WriteEvent.GATHERS_ENDED)
        write.send.drop_accessor(write)

    def on_job_ended(self, event: JobEnded) -> None:
        write = self._writes[event.job]
        if event.position > write.start:
            write.claim.breaks = 0
        if event.error is not None:
            self._fail(write.claim, f"the sender could not prepare a write: {event.error}")
        whole = event.position == write.size
        self._settle(write, WriteEvent.ALL_WRITTEN if whole else WriteEvent.COPY_STOPPED)

    def on_broken(self, event: Broken) -> None:
        """A connection has broken. That frees nothing, and writes in doubt start a rotation."""
        if (connection := self._connections.get(event.connection)) is None:
            return
        writes = [write for write in connection.writes if write in connection.outlet.accessors]
        if writes and not connection.retired:
            self._context.log("warning", "write_failed", peer=writes[0].peer, cause=event.cause)
            for claim in dict.fromkeys(write.claim for write in writes):
                claim.breaks += 1
                if claim.breaks >= _MOST_BREAKS:
                    self._fail(claim, f"a write failed {claim.breaks} times: {event.cause}")
        for write in writes if event.in_doubt else ():
            self._revoke(write)

    def _serve(
        self,
        receiver: RemoteReceiver,
        claim: IncomingClaim | None,
        grant: GrantMessage,
        *,
        early: bool,
    ) -> None:
        connection = receiver.connection
        if claim is None or connection is None or connection.number != grant.via:
            # The receiver had not yet heard that this claim or this connection has ended.
            receiver.session.post(ReportMessage(grant.grant, WriteResult.STOPPED))
            return
        send, plan = claim.send, receiver.plan
        if send is None or plan is None or claim.machine.state is not ClaimState.OFFERED:
            raise ProtocolError(f"grant {grant.grant} answers no offer")
        if not connection.landed:
            raise ProtocolError(f"grant {grant.grant} names a connection that is not open yet")
        try:
            size, target = size_of(grant, send, plan), target_of(grant, connection, plan)
        except MemoryError:
            self._fail(claim, "the sender had no memory for the receiver's page numbers")
            receiver.session.post(ReportMessage(grant.grant, WriteResult.STOPPED))
            return
        write = Write(
            *(next(self._context.ids), grant.grant, claim, connection, send, plan),
            *(grant.tiles, grant.start, size, target, early),
        )
        if grant.start > claim.placed.get(grant.tiles[0], 0):  # the receiver has seen progress
            claim.placed[grant.tiles[0]], claim.breaks = grant.start, 0
        send.granted()
        send.add_accessor(write)
        self._writes[write.id], self._connections[connection.id] = write, connection
        claim.writes[write] = connection.writes[write] = None
        receiver.writes += 1
        receiver.early += early
        if grant.checked:
            write.machine.fire(WriteEvent.CHECKSUM_STARTED)
            self._context.actions.append(TakeChecksum(write.id, _source_of(write)))
        else:
            self._queue(write)

    def _queue(self, write: Write) -> None:
        connection = write.connection
        gathers = connection.ours.slots and connection.ours.address is not None
        if gathers and isinstance(write.target, Loan):
            self._waiting.setdefault(connection, OrderedDict())[write] = None
        else:
            self._start(write, None)

    def _start_staged(self, write: Write) -> bool:
        connection, peer = write.connection, write.claim.receiver.session.peer_state
        wanted = 1 if write.size - write.start <= SMALL_JOB else MOST_SLOTS
        if loan := self.slots.lend(connection, peer, wanted):
            self.slots.hold(connection, write)
            write.borrows = True
        elif not (connection.ours.pages and self.slots.lost_to(peer)):
            return False
        self._start(write, loan)
        return True

    def _start(self, write: Write, own: Loan | None) -> None:
        write.machine.fire(WriteEvent.STARTED)
        connection, plan, target, first = (
            write.connection,
            write.plan,
            write.target,
            write.tiles[0],
        )
        connection.outlet.accessors[write] = None
        order = orders.StartWrite(
            connection=connection.id,
            job=write.id,
            grant=write.grant,
            claim=write.claim.message.claim,
            start=write.start,
            size=write.size,
            source=_source_of(write),
            destination=(
                target
                if isinstance(target, Loan)
                else partial(plan.describe, DESTINATION, write.tiles, target)
            ),
            own=own,
            address=plan.groups[first.group].address(DESTINATION, first),
        )
        self.outlets.order(connection.outlet, order)

    def _stop(self, write: Write, patience: float) -> None:
        """Stop a write. One whose checksum is being taken stops when that is over."""
        if write.machine.state is WriteState.QUEUED:
            self._waiting.get(write.connection, OrderedDict()).pop(write, None)
            self._settle(write, WriteEvent.UNWANTED)
        elif write.machine.state is WriteState.STARTED:
            write.machine.fire(WriteEvent.UNWANTED)
            self.outlets.order(write.connection.outlet, StopJob(write.id))
        stopping = write.machine.state in (WriteState.STOPPING, WriteState.SLOTS_ONLY)
        if stopping and self._context.now + patience < write.due:
            self._context.timers.cancel(write.timer)
            write.due = self._context.now + patience
            write.timer = self._context.after(patience, lambda: self._revoke(write))

    def _revoke(self, write: Write) -> None:
        """Stop waiting for a write's chunks, and rotate its outlet out instead."""
        write.overdue = True
        self.outlets.rotate(write.connection.outlet)

    def _outlet_closed(self, write: Write) -> None:
        self._settle(write, WriteEvent.OUTLET_CLOSED)

    def _fail(self, claim: IncomingClaim, cause: str) -> None:
        if not claim.closed:
            self._on_failure(claim, Failure.of(TransportError, cause))

    def _settle(self, write: Write, evidence: WriteEvent) -> None:
        """Report a write that is over, and give back the slots and pages that it holds."""
        holds_pages = write.machine.state is not WriteState.SLOTS_ONLY
        write.machine.fire(evidence)
        receiver, connection = write.claim.receiver, write.connection
        del self._writes[write.id], write.claim.writes[write], connection.writes[write]
        self._context.timers.cancel(write.timer)
        receiver.writes -= 1
        receiver.early -= write.early
        receiver.session.post(
            ReportMessage(write.grant, _RESULTS[write.machine.state], write.checksum)
        )
        if write in connection.outlet.accessors:
            self.outlets.finished(connection.outlet, write)
        if not connection.writes:
            del self._connections[connection.id]
            if connection.retired:
                self.outlets.disconnect(connection.outlet, connection.id)
        if write.borrows:
            self.slots.release(connection, write)
        if holds_pages:
            write.send.drop_accessor(write)


def _source_of(write: Write) -> Callable[[], Copy]:
    pages = write.plan.pages(SOURCE, write.tiles, write.send.tables)
    return partial(write.plan.describe, SOURCE, write.tiles, pages)
