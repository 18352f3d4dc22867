"""A grant's life on the receiver, from issuing it to the two proofs that release its memory."""

from collections.abc import Callable, Iterator
from functools import partial

from akv.backends.transport import Revocation
from akv.copy.orders import (
    MOST_SLOTS,
    JobEnded,
    LayersPlaced,
    Loan,
    ReadSignals,
    ReportLayers,
    StartRead,
    StopJob,
)
from akv.errors import ChecksumError, TransportError
from akv.outcomes import Held
from akv.planning.group_plan import DESTINATION
from akv.protocol import messages
from akv.protocol.actions import LayersArrived, TakeChecksum
from akv.protocol.context import CoreContext
from akv.protocol.gateways import Gateways
from akv.protocol.messages import Failure, WriteResult
from akv.protocol.peers import Peer
from akv.protocol.receiver.budget import QuarantineBudget
from akv.protocol.receiver.records import (
    Grant,
    InletConnection,
    OutgoingClaim,
    Portion,
    ReceiveRequest,
    RemoteSender,
)
from akv.protocol.slots import SlotLender
from akv.protocol.states import GrantEvent, GrantState

_NOT_WRITTEN = Failure.of(TransportError, "the sender did not write what it was granted")


class Grants:
    """Issues grants, and collects the evidence that settles each. `states.GRANT` is its table.

    Args:
        on_settled: Is called with each grant that is settled, whether or not all of it arrived.
        on_failure: Must end the receive of a claim whose grant has failed.
    """

    def __init__(
        self,
        context: CoreContext,
        on_settled: Callable[[Grant], None],
        on_failure: Callable[[OutgoingClaim, Failure], None],
    ) -> None:
        self._context = context
        self._on_settled, self._on_failure = on_settled, on_failure
        self._grants: dict[int, Grant] = {}
        self._unread: dict[InletConnection, None] = {}  # their signals are read at the next flush
        self.slots = {
            path.name: SlotLender(context, path.slots)
            for path in context.profile.paths
            if path.address is not None
        }
        self.budget = QuarantineBudget(context)
        self.inlets = Gateways(context, "inlet", on_gone=self._inlet_closed)

    def held_slots(self) -> Iterator[Held]:
        for slots in self.slots.values():
            yield from slots.held()

    def borrow(self, connection: InletConnection, peer: Peer, *, small: bool) -> Loan | None:
        """Borrow slots for one more grant, which the caller must then `issue`."""
        if connection.mapped:
            return Loan(0, tuple(range(connection.ours.slots)))
        slots = self.slots[connection.ours.name]
        before = slots.count(connection)
        wanted = min(1 if small else MOST_SLOTS, before + self.budget.room_for_slots(peer))
        if loan := slots.lend(connection, peer, wanted):
            self.budget.count_slots(peer, len(loan.slots) - before)
        return loan

    def issue(
        self,
        claim: OutgoingClaim,
        sender: RemoteSender,
        connection: InletConnection,
        portion: Portion,
        into: Loan | bytes,
    ) -> messages.GrantMessage:
        """Record a grant of slots or of listed pages, and only then return the message to send."""
        loan = into if isinstance(into, Loan) else None
        receive, plan, number = claim.receive, sender.plan, next(self._context.ids)
        pages = plan.pages(DESTINATION, portion.tiles, receive.tables)
        describe = partial(plan.describe, DESTINATION, portion.tiles, pages)
        portion.grant = grant = Grant(
            number, claim, sender, connection, portion, describe, bool(loan)
        )
        self._grants[number] = sender.grants[number] = connection.grants[number] = grant
        sender.unreported.add(number)
        connection.inlet.accessors[grant] = None
        receive.add_accessor(grant)
        if loan is None:
            self.budget.charge_pages(claim, sender.session.peer_state)
        elif not connection.mapped:
            self.slots[connection.ours.name].hold(connection, grant)
        if portion.start < portion.size:
            order = StartRead(
                connection.number, number, portion.start, portion.size, describe, loan
            )
            self.inlets.order(connection.inlet, order)
        else:  # an earlier grant placed every byte, but was revoked before its report came
            self._copy_ended(grant, portion.size)
        if receive.layer_awaited:
            self.follow(grant)
        return messages.GrantMessage(
            number,
            claim.id,
            connection.number,
            portion.tiles,
            portion.start,
            into,
            receive.checked,
        )

    def flush(self) -> None:
        while self._unread:
            connection, _ = self._unread.popitem()
            self.inlets.order(connection.inlet, ReadSignals(connection.number))
        self.inlets.close_retired()

    def follow(self, grant: Grant) -> None:
        """Have the copy engine report each layer of this grant as it arrives.

        A grant that has yet to be offered or to have its checksum compared must not announce
        layers.
        """
        if (
            not (grant.followed or grant.claim.receive.checked)
            and grant.portion in grant.claim.portions
        ):
            grant.followed = True
            self.inlets.order(grant.inlet, ReportLayers(grant.id))

    def on_placed(self, event: LayersPlaced) -> None:
        grant = self._grants[event.job]
        grant.portion.layers = event.layer, grant.portion.layers[1]
        self.progress(grant.claim.receive)

    def progress(self, receive: ReceiveRequest) -> None:
        if receive.layer_awaited and receive.open:
            receive.layer_awaited = False
            self._context.actions.append(LayersArrived(receive.id))

    def abandon(self, grant: Grant) -> None:
        """Stop a grant that is no longer wanted. Its memory stays held until the proofs are in."""
        if grant.abandoned:
            return
        grant.abandoned = True
        self._stop_copy(grant)
        if grant.inlet.path.revocation is Revocation.AT_ONCE:
            grant.revoked = True  # only our own copy touches the pages, so no report is needed
            self._writer_stopped(grant, GrantEvent.CUT_OFF)
            return
        if grant.writable and not grant.overdue:
            patience = self._context.settings.fence_timeout
            grant.timer = self._context.after(patience, lambda: self._revoke(grant))
        self._release_what_is_safe(grant)

    def drop(self, connection: InletConnection) -> None:
        """Issue no more grants on `connection`. Its writer is told, and stops the open ones."""
        connection.dropped = True
        if not connection.grants:
            self.inlets.disconnect(connection.inlet, connection.number)
        elif connection.inlet.path.revocation is Revocation.AT_ONCE:
            for grant in list(connection.grants.values()):
                self.abandon(grant)

    def on_report(
        self, sender: RemoteSender, number: int, result: WriteResult, checksum: bytes = b""
    ) -> None:
        """Take the sender's last word on a grant. `REVOKED` is no proof, as bytes may follow it."""
        sender.unreported.remove(number)
        sender.early.discard(number)
        sender.large.discard(number)
        if sender.connection is not None and sender.connection.mapped:
            self._unread[sender.connection] = None  # even if this grant has been settled
        if (grant := sender.grants.get(number)) is None:
            return  # we revoked it first
        if result is not WriteResult.DONE and not grant.connection.dropped and not grant.revoked:
            self._on_failure(grant.claim, _NOT_WRITTEN)  # granting it again would change nothing
        if number not in sender.grants:
            return  # failing the receive has settled it
        grant.result, grant.checksum = result, checksum
        if result is not WriteResult.DONE:  # after `DONE`, its last signals are still on their way
            self._stop_copy(grant)
        if result is WriteResult.REVOKED and grant.writable:
            self._revoke(grant)
        else:
            self._context.timers.cancel(grant.timer)
            self._writer_stopped(grant, GrantEvent.WRITER_REPORTED)

    def on_job_ended(self, event: JobEnded) -> None:
        """The copy engine touches neither the grant's slots nor its pages any more."""
        if (grant := self._grants.get(event.job)) is None or grant.placed is not None:
            return  # an engine that ran out of memory may say this twice
        if event.error is not None:
            cause = f"the receiver could not scatter a slot: {event.error}"
            self._on_failure(grant.claim, Failure.of(TransportError, cause))
        self._copy_ended(grant, event.position)

    def on_checksum(self, job: int, checksum: bytes, error: str | None) -> None:
        grant = self._grants[job]
        if error is not None:
            cause = f"the receiver could not take a checksum: {error}"
            self._on_failure(grant.claim, Failure.of(TransportError, cause))
        elif checksum != grant.checksum:
            (first, last), how = grant.portion.layers, "staged" if grant.staged else "in place"
            cause = f"{grant.portion.size} bytes of layers {first} to {last}, written {how}, differ"
            self._on_failure(grant.claim, Failure.of(ChecksumError, f"{cause} from the sender's"))
        self._settle(grant, GrantEvent.CHECKSUM_ENDED)

    def _stop_copy(self, grant: Grant) -> None:
        if grant.placed is None:
            self.inlets.order(grant.inlet, StopJob(grant.id))

    def _revoke(self, grant: Grant) -> None:
        """Stop waiting for a report, and close the inlet if that would stop the writer."""
        grant.overdue = True
        self._context.timers.cancel(grant.timer)
        if grant.inlet.gone:
            self._inlet_closed(grant)
        elif grant.revocable:
            self.inlets.rotate(grant.inlet)

    def _inlet_closed(self, grant: Grant) -> None:
        if grant.revocable:
            grant.revoked = True
            self._writer_stopped(grant, GrantEvent.INLET_CLOSED)

    def _writer_stopped(self, grant: Grant, proof: GrantEvent) -> None:
        if grant.writable:  # a second proof adds nothing
            grant.machine.fire(proof)
            self._release_what_is_safe(grant)

    def _copy_ended(self, grant: Grant, placed: int) -> None:
        grant.placed = placed
        grant.machine.fire(GrantEvent.COPY_ENDED)
        self._release_what_is_safe(grant)

    def _release_what_is_safe(self, grant: Grant) -> None:
        claim, state = grant.claim, grant.machine.state
        if state is GrantState.AWAITING_WRITER and grant.staged and claim.closed:
            grant.machine.fire(GrantEvent.STAGED_RECEIVE_ENDED)
            self._release_pages(grant)
        elif state is GrantState.QUIET:
            self._release_slots_and_budget(grant)
            wanted = not claim.closed and grant.portion in claim.portions
            if claim.receive.checked and grant.complete and wanted:
                grant.machine.fire(GrantEvent.CHECKSUM_STARTED)
                self._context.actions.append(TakeChecksum(grant.id, grant.describe))
            else:
                self._settle(grant, GrantEvent.NO_CHECKSUM)

    def _release_slots_and_budget(self, grant: Grant) -> None:
        sender, connection, peer = grant.sender, grant.connection, grant.sender.session.peer_state
        del sender.grants[grant.id], connection.grants[grant.id]
        sender.session.flush_soon()
        self._context.timers.cancel(grant.timer)
        self.inlets.finished(grant.inlet, grant)
        if connection.dropped and not connection.grants:
            self.inlets.disconnect(grant.inlet, connection.number)
        if not grant.staged:
            self.budget.refund_pages(grant.claim, peer)
        elif not connection.mapped:
            freed = self.slots[connection.ours.name].release(connection, grant)
            self.budget.count_slots(peer, -freed)

    def _settle(self, grant: Grant, event: GrantEvent) -> None:
        grant.machine.fire(event)
        del self._grants[grant.id]
        grant.portion.grant = None
        self._on_settled(grant)
        self._release_pages(grant)

    def _release_pages(self, grant: Grant) -> None:
        if grant.holds_pages:
            grant.holds_pages = False
            grant.claim.receive.drop_accessor(grant)
