"""A grant's life: from publication, through quarantine, to the proofs that settle it."""

from collections.abc import Callable, Iterator
from functools import partial

from akv.backends.transport import Revocation
from akv.copy.orders import (
    MOST_SLOTS,
    LayersPlaced,
    Loan,
    ReadSignals,
    ReportLayers,
    StartRead,
    StopJob,
)
from akv.planning.group_plan import DESTINATION
from akv.protocol import messages
from akv.protocol.actions import LayersArrived, TakeChecksum
from akv.protocol.context import CoreContext
from akv.protocol.gateways import Gateways
from akv.protocol.messages import WriteResult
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
from akv.protocol.request import Held
from akv.protocol.slots import SlotLender
from akv.protocol.states import GrantState


class Grants:
    """`on_settled` hears of each grant, whether or not all of it has arrived."""

    def __init__(self, context: CoreContext, on_settled: Callable[[Grant], None]) -> None:
        self._context = context
        self._on_settled = on_settled
        self._grants: dict[int, Grant] = {}
        self._looks: dict[InletConnection, None] = {}
        self.slots = {
            path.name: SlotLender(context, path.slots)
            for path in context.profile.paths
            if path.address is not None
        }
        self.budget = QuarantineBudget(context)
        self.inlets = Gateways(context, "inlet", on_gone=self._revoke)

    def __getitem__(self, grant: int) -> Grant:
        return self._grants[grant]

    def held_slots(self) -> Iterator[Held]:
        for slots in self.slots.values():
            yield from slots.held()

    def borrow(self, connection: InletConnection, peer: Peer, *, small: bool) -> Loan | None:
        """Return slots for one more grant, which must then be published."""
        if connection.mapped:
            return Loan(0, tuple(range(connection.ours.slots)))
        slots = self.slots[connection.ours.name]
        before = slots.count(connection)
        wanted = min(1 if small else MOST_SLOTS, before + self.budget.room_for_slots(peer))
        if loan := slots.lend(connection, peer, wanted):
            self.budget.count_slots(peer, len(loan.slots) - before)
        return loan

    def publish(
        self,
        claim: OutgoingClaim,
        sender: RemoteSender,
        connection: InletConnection,
        portion: Portion,
        into: Loan | bytes,
    ) -> messages.GrantMessage:
        """Record a grant of slots or of listed pages, and only then return its message."""
        loan = into if isinstance(into, Loan) else None
        receive, plan, number = claim.receive, sender.plan, next(self._context.ids)
        pages = plan.pages(DESTINATION, portion.tiles, receive.tables)
        describe = partial(plan.describe, DESTINATION, portion.tiles, pages)
        portion.grant = grant = Grant(
            number, claim, sender, connection, portion, describe, bool(loan)
        )
        self._grants[number] = sender.grants[number] = connection.grants[number] = grant
        sender.unreported.add(number)
        connection.inlet.accesses[grant] = None
        receive.add_accessor(grant)
        target: messages.Loan | bytes
        if isinstance(into, bytes):
            self.budget.charge_pages(claim, sender.session.counterpart)
            target = into
        else:
            if not connection.mapped:
                self.slots[connection.ours.name].hold(connection, grant)
            target = messages.Loan(*into)
        if portion.start < portion.size:
            order = StartRead(
                connection.number, number, portion.start, portion.size, describe, loan
            )
            self.inlets.tell(connection.inlet, order)
        else:  # only the writer's report was missing
            self.on_ended(grant, portion.size)
        if receive.watched:
            self.follow(grant)
        return messages.GrantMessage(
            number,
            claim.id,
            connection.number,
            portion.tiles,
            portion.start,
            target,
            receive.checked,
        )

    def look(self, connection: InletConnection) -> None:
        """Have its copy engine read its signals, once for all the reports of a turn."""
        self._looks[connection] = None

    def flush(self) -> None:
        while self._looks:
            connection, _ = self._looks.popitem()
            self.inlets.tell(connection.inlet, ReadSignals(connection.number))
        self.inlets.close_retired()

    def follow(self, grant: Grant) -> None:
        """Learn of its layers as they arrive, unless they have yet to be checked or offered."""
        if (
            not (grant.followed or grant.claim.receive.checked)
            and grant.portion in grant.claim.portions
        ):
            grant.followed = True
            self.inlets.tell(grant.inlet, ReportLayers(grant.id))

    def on_placed(self, event: LayersPlaced) -> None:
        grant = self._grants[event.job]
        grant.portion.layers = event.layer, grant.portion.layers[1]
        self.progress(grant.claim.receive)

    def progress(self, receive: ReceiveRequest) -> None:
        if receive.watched and receive.open:
            receive.watched = False
            self._context.actions.append(LayersArrived(receive.id))

    def abandon(self, grant: Grant) -> None:
        """Nothing more of a grant is wanted. What it has exposed stays held until it is settled."""
        if grant.machine.state is not GrantState.PUBLISHED:
            return
        grant.machine.move(GrantState.QUARANTINED)
        self._stop(grant)
        if grant.inlet.path.revocation is Revocation.AT_ONCE:
            grant.revoked = True
        elif not grant.sealed and not grant.overdue:  # its writer gets a while to report it
            patience = self._context.settings.fence_timeout
            grant.timer = self._context.after(patience, lambda: self._pursue(grant))
        self._review(grant)

    def drop(self, connection: InletConnection) -> None:
        """No more grants will name `connection`. Its writer hears so, and stops those that do."""
        connection.dropped = True
        if not connection.grants:
            self.inlets.disconnect(connection.inlet, connection.number)
        elif connection.inlet.path.revocation is Revocation.AT_ONCE:
            for grant in list(connection.grants.values()):
                self.abandon(grant)

    def on_report(self, grant: Grant, result: WriteResult, checksum: bytes) -> None:
        grant.result, grant.checksum = result, checksum
        if result is not WriteResult.DONE:  # otherwise its last signals are on their way
            self._stop(grant)
        if grant.sealed:
            self._context.timers.cancel(grant.timer)
            self._review(grant)
        else:
            self._pursue(grant)

    def on_ended(self, grant: Grant, placed: int) -> None:
        """The copy engine touches neither the grant's slots nor its pages any more."""
        grant.placed = placed
        self._review(grant)

    def settle(self, grant: Grant) -> None:
        grant.machine.move(GrantState.SETTLED)
        del self._grants[grant.id]
        grant.portion.grant = None
        self._on_settled(grant)
        if grant.holds_pages:
            grant.claim.receive.drop_accessor(grant)

    def _stop(self, grant: Grant) -> None:
        if grant.placed is None:
            self.inlets.tell(grant.inlet, StopJob(grant.id))

    def _pursue(self, grant: Grant) -> None:
        """Stop waiting for a report, and revoke the grant if that would prove anything."""
        grant.overdue = True
        self._context.timers.cancel(grant.timer)
        if grant.inlet.gone:
            self._revoke(grant)
        elif grant.revocable:
            self.inlets.rotate(grant.inlet)

    def _revoke(self, grant: Grant) -> None:
        """The grant's inlet has gone."""
        grant.revoked |= grant.revocable
        self._review(grant)

    def _review(self, grant: Grant) -> None:
        """Give back what a grant has exposed, if both proofs are in."""
        if grant.placed is None:
            return
        sender, claim, connection = grant.sender, grant.claim, grant.connection
        if not grant.sealed:
            if grant.staged and grant.holds_pages and claim.closed:
                grant.holds_pages = False
                claim.receive.drop_accessor(grant)
            return
        del sender.grants[grant.id], connection.grants[grant.id]
        sender.session.touch()
        self._context.timers.cancel(grant.timer)
        self.inlets.finished(grant.inlet, grant)
        if connection.dropped and not connection.grants:
            self.inlets.disconnect(grant.inlet, connection.number)
        if not grant.staged:
            self.budget.refund_pages(claim, sender.session.counterpart)
        elif not connection.mapped:
            slots = self.slots[connection.ours.name]
            before = slots.count(connection)
            slots.release(connection, grant)
            self.budget.count_slots(sender.session.counterpart, slots.count(connection) - before)
        whole = grant.result is WriteResult.DONE and grant.placed == grant.portion.size
        if whole and claim.receive.checked and not claim.closed and grant.portion in claim.portions:
            grant.machine.move(GrantState.CHECKING)
            self._context.actions.append(TakeChecksum(grant.id, grant.describe))
        else:
            self.settle(grant)
