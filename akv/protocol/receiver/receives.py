"""Admitting receives, following their claims, and ending them."""

from collections import Counter

from akv.errors import OverloadedError, ProtocolError, TransferTimeoutError, TransportError
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Fate, Fence, Finish, Intent, Offer
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.publication import Publisher
from akv.protocol.receiver.records import Claim, Feed, Grant, Receive
from akv.protocol.session import incompatible
from akv.protocol.states import ClaimState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_NOT_WRITTEN = Failure.of(TransportError, "the sender did not write a piece that it was granted")
_CUT = Failure.of(TransportError, "a write made no progress, and its connection had to be closed")


class Receives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.grants = Grants(context, lambda grant: self._fail(grant, _CUT))
        self._publisher = Publisher(context, self.grants)
        self._open: dict[Receive, None] = {}
        self._expecting: dict[TicketId, Receive] = {}
        self._claims: dict[str, dict[int, Claim]] = {}  # the open ones, by their source's address

    def __len__(self) -> int:
        return len(self._open)

    def claim(self, address: str, claim: int) -> Claim | None:
        return self._claims.get(address, {}).get(claim)

    def claims_on(self, address: str) -> list[Claim]:
        return list(self._claims.get(address, {}).values())

    def flush(self) -> None:
        self._publisher.publish()
        self.grants.flush()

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
            if len(self._claims.get(source.address, ())) >= room * settings.peer_claims:
                raise OverloadedError(
                    f"{ticket}: {settings.peer_claims} receives from {source.address} "
                    "are open already (peer_claims)"
                )

    def start(self, receive: Receive, timeout: float | None) -> None:
        """Queue a claim on each source. The dialler announces them."""
        self._open[receive] = None
        for source in endpoints_of(receive.ticket):
            claim = Claim(next(self._context.ids), receive, source)
            self._claims.setdefault(source.address, {})[claim.id] = claim
            receive.claims.append(claim)
        if timeout is not None:
            receive.deadline = self._context.after(timeout, lambda: self._expire(receive, timeout))

    def supersede(self, receive: Receive) -> None:
        """End the expectation that `receive` replaces, once its own claims have been announced."""
        if receive.intent is Intent.CONTACT:
            return
        if earlier := self._expecting.get(id_of(receive.ticket)):
            self.end(earlier, None)
        if receive.intent is Intent.EXPECT and receive in self._open:
            self._expecting[id_of(receive.ticket)] = receive

    def announce(self, claim: Claim, feed: Feed) -> None:
        claim.machine.move(ClaimState.WAITING)
        claim.feed = feed
        feed.session.post(wish_of(claim, claim.receive.intent))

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

    def on_report(self, feed: Feed, number: int, fate: Fate) -> None:
        feed.unreported.remove(number)
        if (grant := feed.grants.get(number)) is None:
            return  # we revoked it first
        if fate is Fate.REVOKED:
            self._fail(grant, _NOT_WRITTEN)
            grant.writer_stopped = True
            self.grants.pursue(grant)
            return
        if fate is Fate.NOT_SUBMITTED and grant.connection is feed.connection:
            self._fail(grant, _NOT_WRITTEN)
        elif fate is Fate.NOT_SUBMITTED and not grant.orphaned:  # a rotation overtook it
            self._publisher.grant_again(grant.claim, feed, grant.piece)
        self.grants.writer_finished(grant, done=fate is Fate.DONE)
        self._complete_if_whole(grant.claim)

    def on_scattered(self, grant: Grant, error: str | None) -> None:
        if error is not None:
            cause = f"the receiver could not scatter a slot: {error}"
            self._fail(grant, Failure.of(TransportError, cause))
        self.grants.settle(grant, arrived=error is None)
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

    def _fail(self, grant: Grant, failure: Failure) -> None:
        self.end(grant.claim.receive, failure, grant.claim)

    def _begin(self, receive: Receive) -> None:
        offered = [(c, c.feed, c.offer) for c in receive.claims if c.feed and c.offer]
        if not receive.ready or len(offered) < len(receive.claims):
            return
        writers = Counter(target for _, feed, _ in offered for target in feed.route.targets)
        buffers = self._context.profile.layout.buffers
        if not len(writers) == writers.total() == len(buffers):
            reasons = [
                f"{writers[index] or 'none'} of the ticket's sources have {buffer.name}"
                for index, buffer in enumerate(buffers)
                if writers[index] != 1
            ]
            self.end(receive, incompatible(reasons))
            return
        for claim, feed, offer in offered:
            if failure := self._publisher.schedule(claim, feed, offer.runs):
                self.end(receive, failure, claim)
                return
        for claim, _, _ in offered:
            self._complete_if_whole(claim)

    def _complete_if_whole(self, claim: Claim) -> None:
        if not claim.closed and not claim.lacking:
            claim.complete = True
            if all(claim.complete for claim in claim.receive.claims):
                self.end(claim.receive, None, claim)

    def _close(self, claim: Claim, failure: Failure | None) -> None:
        claim.machine.move(ClaimState.CLOSED)
        del self._claims[claim.source.address][claim.id]
        if not self._claims[claim.source.address]:
            del self._claims[claim.source.address]
        if (feed := claim.feed) is None:
            return
        if failure is not None:
            self._publisher.withdraw(claim, feed)
            self.grants.quarantine(claim, feed)
        if feed.session.live and claim.receive.intent in (Intent.TAKE, Intent.EXPECT):
            feed.session.post(Finish(claim.id) if failure is None else Fence(claim.id, failure))

    def _expire(self, receive: Receive, timeout: float) -> None:
        # The claim that has come least far is the one that the others wait for.
        claim = min(receive.claims, key=lambda claim: (claim.complete, claim.machine.state.value))
        awaited = {
            ClaimState.QUEUED: "first contact: is the source running there, and do the keys match?",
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
