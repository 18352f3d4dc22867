"""Admitting receives, following their claims, and ending them."""

from collections import Counter

from akv.errors import OverloadedError, ProtocolError, TransferTimeoutError, TransportError
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Fence, Finish, Intent, Offer
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import Claim, Grant, Outlet, Receive
from akv.protocol.session import incompatible
from akv.protocol.states import ClaimState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_NOT_WRITTEN = Failure.of(TransportError, "the sender did not write a piece that it was granted")


class Receives:
    def __init__(self, context: Context, grants: Grants) -> None:
        self._context = context
        self._grants = grants
        self._open: dict[Receive, None] = {}
        self._expecting: dict[TicketId, Receive] = {}
        self.claims: dict[str, dict[int, Claim]] = {}  # the open ones, by their source's address

    def __len__(self) -> int:
        return len(self._open)

    def check(self, ticket: Ticket, intent: Intent) -> None:
        """Raise if there is no room for `ticket`."""
        if id_of(ticket) in self._expecting:
            return  # it takes the place of its expectation
        settings = self._context.settings
        room = 2 if intent is Intent.DECLINE else 1  # a full worker must be able to say no
        if len(self._open) >= room * settings.max_receives:
            raise OverloadedError(
                f"{ticket}: {settings.max_receives} receives are open already (max_receives)"
            )
        for source in endpoints_of(ticket):
            if len(self.claims.get(source.address, ())) >= room * settings.peer_claims:
                raise OverloadedError(
                    f"{ticket}: {settings.peer_claims} receives from {source.address} "
                    "are open already (peer_claims)"
                )

    def start(self, receive: Receive, timeout: float | None) -> None:
        """Queue a claim on each source. The dialler announces them."""
        self._open[receive] = None
        for source in endpoints_of(receive.ticket):
            claim = Claim(next(self._context.ids), receive, source)
            self.claims.setdefault(source.address, {})[claim.id] = claim
            receive.claims.append(claim)
        if timeout is not None:
            receive.deadline = self._context.after(timeout, lambda: self._expire(receive, timeout))

    def supersede(self, receive: Receive) -> None:
        """End the expectation that `receive` replaces, once its own claims have been announced."""
        if receive.intent is Intent.CONTACT:
            return
        if earlier := self._expecting.get(id_of(receive.ticket)):
            self.end(earlier, None)
        if receive.intent is Intent.EXPECT:
            self._expecting[id_of(receive.ticket)] = receive

    def announce(self, claim: Claim, outlet: Outlet) -> None:
        claim.machine.move(ClaimState.WAITING)
        claim.outlet = outlet
        outlet.session.post(wish_of(claim, claim.receive.intent))

    def on_noted(self, claim: Claim) -> None:
        receive = claim.receive
        if receive.intent is Intent.TAKE:
            raise ProtocolError(f"claim {claim.id} wanted pages, and was only noted")
        claim.complete = True
        if not all(claim.complete for claim in receive.claims):
            return
        if receive.intent is not Intent.EXPECT:
            self.end(receive, None, claim)
        elif receive.open:  # its claims stay, and keep the offer from expiring
            receive.fix_outcome(None, claim.peer)

    def on_offer(self, claim: Claim, offer: Offer) -> None:
        if claim.receive.intent is not Intent.TAKE or claim.offer is not None:
            raise ProtocolError(f"claim {claim.id} did not ask for an offer")
        claim.machine.move(ClaimState.OFFERED)
        claim.offer = offer
        self._begin(claim.receive)

    def ready(self, receive: Receive) -> None:
        receive.ready = True
        if receive.open:
            self._begin(receive)

    def on_report(self, grant: Grant, *, done: bool) -> None:
        if not done:
            self.end(grant.claim.receive, _NOT_WRITTEN, grant.claim)
        self._grants.reported(grant, done=done)
        self._complete_if_whole(grant.claim)

    def on_scattered(self, grant: Grant, error: str | None) -> None:
        if error is not None:
            failure = Failure.of(TransportError, f"the receiver could not scatter a slot: {error}")
            self.end(grant.claim.receive, failure, grant.claim)
        self._grants.settle(grant, arrived=error is None)
        self._complete_if_whole(grant.claim)

    def end(self, receive: Receive, failure: Failure | None, cause: Claim | None = None) -> None:
        """Fix the outcome and tell each source. After a failure, that is the fence."""
        if receive not in self._open:
            return
        del self._open[receive]
        self._context.timers.cancel(receive.deadline)
        if self._expecting.get(id_of(receive.ticket)) is receive:
            del self._expecting[id_of(receive.ticket)]
        for claim in receive.claims:
            self._close(claim, failure)
        if receive.open:
            aux = None if failure else _aux_of(receive)
            receive.fix_outcome(failure, (cause or receive.claims[0]).peer, aux)
        receive.claims.clear()  # the cycle would keep the page table until a garbage collection

    def drain(self, failure: Failure) -> None:
        """No more receives will start, so there is nothing to keep offers or make contact for."""
        for receive in list(self._open):
            if receive.intent in (Intent.EXPECT, Intent.CONTACT):
                self.end(receive, failure)

    def _begin(self, receive: Receive) -> None:
        offered = [(c, c.outlet, c.offer) for c in receive.claims if c.outlet and c.offer]
        if not receive.ready or len(offered) < len(receive.claims):
            return
        writers = Counter(target for _, outlet, _ in offered for target in outlet.route.targets)
        buffers = self._context.profile.layout.buffers
        if not len(writers) == writers.total() == len(buffers):
            reasons = [
                f"{writers[index] or 'none'} of the ticket's sources have {buffer.name}"
                for index, buffer in enumerate(buffers)
                if writers[index] != 1
            ]
            self.end(receive, incompatible(reasons))
            return
        for claim, outlet, offer in offered:
            self._grants.schedule(claim, outlet, offer.runs)
        for claim, _, _ in offered:
            self._complete_if_whole(claim)

    def _complete_if_whole(self, claim: Claim) -> None:
        if not claim.closed and not claim.lacking:
            claim.complete = True
            if all(claim.complete for claim in claim.receive.claims):
                self.end(claim.receive, None, claim)

    def _close(self, claim: Claim, failure: Failure | None) -> None:
        claim.machine.move(ClaimState.CLOSED)
        del self.claims[claim.source.address][claim.id]
        if not self.claims[claim.source.address]:
            del self.claims[claim.source.address]
        if (outlet := claim.outlet) is None:
            return
        if failure is not None:
            self._grants.quarantine(claim, outlet)
        if outlet.session.live and claim.receive.intent in (Intent.TAKE, Intent.EXPECT):
            outlet.session.post(Finish(claim.id) if failure is None else Fence(claim.id, failure))

    def _expire(self, receive: Receive, timeout: float) -> None:
        # The claim that has come least far is the one that the others wait for.
        claim = min(receive.claims, key=lambda claim: (claim.complete, claim.machine.state.value))
        awaited = {
            ClaimState.QUEUED: "first contact: is the source running, and at that address?",
            ClaimState.WAITING: "the source to send it",
            ClaimState.OFFERED: f"{claim.lacking} bytes",
        }[claim.machine.state]
        cause = f"the receiver timed out after {timeout:g} s, waiting for {awaited}"
        self.end(receive, Failure.of(TransferTimeoutError, cause), claim)


def wish_of(claim: Claim, intent: Intent, failure: Failure | None = None) -> messages.Claim:
    ticket = claim.receive.ticket
    return messages.Claim(
        claim.id,
        intent,
        ticket.key,
        ticket.attempt,
        ticket.tokens,
        ticket.content,
        claim.source.incarnation,
        failure,
    )


def _aux_of(receive: Receive) -> bytes | None:
    """The payload of the first source that gave one."""
    return next(
        (claim.offer.aux for claim in receive.claims if claim.offer and claim.offer.aux), None
    )
