"""A grant's life: from publication, through quarantine, to the proof that settles it."""

from collections.abc import Callable

from akv.planning.leg import DESTINATION, Piece
from akv.protocol import messages
from akv.protocol.actions import Allow, Expect, Progress, Scatter, Withdraw
from akv.protocol.context import Context
from akv.protocol.gateways import Gateways
from akv.protocol.receiver.budget import Budget
from akv.protocol.receiver.records import Claim, Connection, Feed, Grant, Inlet
from akv.protocol.slots import Slots
from akv.protocol.states import GrantState
from akv.settings import spare_slots


class Grants:
    """`on_cut` must end the receive of a grant that a rotation has revoked."""

    def __init__(self, context: Context, on_cut: Callable[[Grant], None]) -> None:
        self._context = context
        self._on_cut = on_cut
        self._grants: dict[int, Grant] = {}
        self._changed: dict[Inlet, None] = {}
        self.slots = Slots(context, spare_slots(context.settings))
        self.budget = Budget(context.settings)
        self.inlets = Gateways(context, "inlet", shared=context.shared, on_gone=self._revoke)

    def __getitem__(self, grant: int) -> Grant:
        return self._grants[grant]

    def publish(
        self, claim: Claim, feed: Feed, connection: Connection, piece: Piece, *, gets_slot: bool
    ) -> None:
        """Record a grant, and only then send it."""
        leg, peer, inlet = feed.route.legs[piece.leg], feed.session.counterpart, connection.inlet
        pages = leg.pages(DESTINATION, piece, claim.receive.tables)
        number = next(self._context.ids)
        grant = Grant(number, claim, feed, connection, leg, piece, pages, leg.size(piece))
        self._grants[number] = feed.grants[number] = grant
        feed.unreported.add(number)
        feed.granted += grant.size
        inlet.accesses[grant] = self._changed[inlet] = None
        target: int | bytes
        if gets_slot:  # then only the slot is exposed, and not the pages
            target = grant.slot = self.slots.take(peer, grant)
        else:
            target = pages.astype("<u4").tobytes()
            claim.receive.add_accessor(grant)
        self.budget.charge(grant)
        self._context.actions.append(Allow(inlet.id, number, leg, piece, pages, grant.slot))
        feed.session.post(
            messages.Grant(
                number, claim.id, connection.number, piece, target, claim.receive.checked
            )
        )
        claim.receive.granted()

    def count_probes(self, inlet: Inlet, change: int) -> None:
        inlet.probes += change
        self._changed[inlet] = None

    def flush(self) -> None:
        self.inlets.close_retired()
        for inlet in self._changed:
            if inlet.usable:
                self._context.actions.append(Expect(inlet.id, len(inlet.accesses) + inlet.probes))
        self._changed.clear()

    def quarantine(self, claim: Claim, feed: Feed) -> None:
        """What a failed claim has published stays held. Its writer gets a while to report it."""
        for grant in feed.grants.values():
            if grant.claim is claim:
                grant.machine.move(GrantState.QUARANTINED)
                self._await_report(grant)

    def pursue(self, grant: Grant) -> None:
        """Stop waiting for a report, and revoke the grant if that would prove anything."""
        grant.overdue = True
        self._context.timers.cancel(grant.timer)
        if grant.inlet.gone:
            self._revoke(grant)
        elif grant.revocable:
            self.inlets.retire(grant.inlet)

    def writer_finished(self, grant: Grant, *, done: bool, checksum: bytes = b"") -> None:
        """There is proof that no more of this grant's bytes can arrive."""
        feed, claim, inlet = grant.feed, grant.claim, grant.inlet
        del feed.grants[grant.id]
        feed.granted -= grant.size
        feed.session.touch()
        self._context.timers.cancel(grant.timer)
        self.inlets.finished(inlet, grant)
        self._changed[inlet] = None
        if inlet.usable:
            self._context.actions.append(Withdraw(inlet.id, grant.id))
        self.budget.refund(grant)
        wanted = done and grant.machine.state is GrantState.PUBLISHED
        if wanted and (grant.slot is not None or claim.receive.checked):
            grant.machine.move(GrantState.SCATTERING)
            claim.receive.add_accessor(grant)
            self._context.actions.append(
                Scatter(
                    grant.id,
                    grant.leg,
                    grant.piece,
                    grant.pages,
                    grant.slot,
                    checksum if claim.receive.checked else None,
                )
            )
        else:
            self.settle(grant, arrived=wanted)

    def settle(self, grant: Grant, *, arrived: bool) -> None:
        touched_pages = grant.slot is None or grant.machine.state is GrantState.SCATTERING
        grant.machine.move(GrantState.SETTLED)
        del self._grants[grant.id]
        if arrived:
            receive = grant.claim.receive
            grant.claim.lacking -= grant.size
            grant.leg.count(grant.piece, receive.lacking, -1)
            receive.moved += grant.size
            if receive.watched and receive.open:
                receive.watched = False
                self._context.actions.append(Progress(receive.id))
        if grant.slot is not None:
            self.slots.give_back(grant.slot)
        if touched_pages:
            grant.claim.receive.drop_accessor(grant)

    def _await_report(self, grant: Grant) -> None:
        patience = self._context.settings.fence_timeout
        grant.timer = self._context.after(patience, lambda: self.pursue(grant))

    def _revoke(self, grant: Grant) -> None:
        """The grant's inlet has gone."""
        if grant.revocable:
            self._on_cut(grant)
            self.writer_finished(grant, done=False)
