"""Admitting receives, following their claims, and ending them."""

from akv.errors import (
    ChecksumError,
    OverloadedError,
    ProtocolError,
    TransferTimeoutError,
    TransportError,
)
from akv.protocol import messages
from akv.protocol.actions import Progress
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Fate, Fence, Finish, Intent, Offer
from akv.protocol.receiver import filling
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.publication import Publisher
from akv.protocol.receiver.records import Claim, Feed, Grant, Receive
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
            if len(self._claims.get(source.address, ())) >= room * settings.max_peer_claims:
                raise OverloadedError(
                    f"{ticket}: {settings.max_peer_claims} receives from {source.address} "
                    "are open already (max_peer_claims)"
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
        receive = claim.receive
        if self._context.profile.team.size == 1:  # with nobody to keep in step, each is a new one
            receive.turn = next(self._context.ids)
        feeds = [each.feed for each in receive.claims if each.feed is not None]
        feed.session.post(wish_of(claim, receive.intent))
        # A lone source of a first contact may be one rank of several.
        whole = receive.intent is Intent.CONTACT and isinstance(receive.ticket.source, tuple)
        if len(feeds) == len(receive.claims) and (whole or receive.intent is Intent.TAKE):
            if failure := filling.share_out(receive, feeds, self._context.profile):
                self.end(receive, failure, claim)
            else:
                self._advance(receive)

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

    def on_offer(self, claim: Claim, feed: Feed, offer: Offer) -> None:
        last, receive, source = claim.offer, claim.receive, feed.route.source
        if receive.intent is not Intent.TAKE or (last and last.aux is not None):
            raise ProtocolError(f"claim {claim.id} did not ask for an offer")
        tokens, least = receive.ticket.tokens, last.ready if last else [0] * len(source.layers)
        if (
            (len(offer.ready), len(offer.runs)) != (len(source.layers), len(source.groups))
            or max(offer.ready) > tokens
            or any(map(int.__lt__, offer.ready, least))
            or (offer.aux is not None and min(offer.ready) < tokens)
        ):
            raise ProtocolError(f"the offer for claim {claim.id} does not fit its ticket")
        if last is None:
            claim.machine.move(ClaimState.OFFERED)
        claim.offer, receive.trace = offer, receive.trace or offer.trace
        self._advance(receive, claim)

    def ready(self, receive: Receive) -> None:
        receive.ready = True
        self._advance(receive)

    def has_layer(self, receive: Receive, layer: int) -> bool:
        """If it has not, a `Progress` follows when that may have changed."""
        buffers = self._context.profile.layout.buffers
        numbers = [number for number, buffer in enumerate(buffers) if buffer.layer == layer]
        arrived = receive.begun and not receive.lacking[numbers].any()
        receive.watched |= not arrived
        return arrived

    def on_report(self, feed: Feed, number: int, fate: Fate, checksum: bytes = b"") -> None:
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
            self._publisher.grant_again(
                grant.claim, feed, grant.piece, staged=grant.slot is not None
            )
        self.grants.writer_finished(grant, done=fate is Fate.DONE, checksum=checksum)
        self._complete_if_whole(grant.claim)

    def on_scattered(self, grant: Grant, error: str | None, *, intact: bool) -> None:
        if error is not None:
            cause = f"the receiver could not scatter a slot: {error}"
            self._fail(grant, Failure.of(TransportError, cause))
        elif not intact:
            layers = grant.leg.layers(grant.piece)
            how = "in place" if grant.slot is None else "staged"
            cause = (
                f"{grant.size} bytes of layers {layers[0]} to {layers[-1]}, written {how}, differ"
            )
            self._fail(grant, Failure.of(ChecksumError, f"{cause} from the sender's"))
        self.grants.settle(grant, arrived=error is None and intact)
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

    def _advance(self, receive: Receive, offered: Claim | None = None) -> None:
        """Queue what has been offered, once every source is known and the pages may be written."""
        claims = [offered] if offered and receive.begun else list(receive.claims)
        if not receive.begun:
            if not (receive.ready and all(c.feed for c in claims) and any(c.offer for c in claims)):
                return
            filling.begin(receive)
            if receive.watched:  # `have` may cover a layer
                self._context.actions.append(Progress(receive.id))
        for claim in claims:
            if claim.feed is not None and claim.offer is not None:
                layers = claim.feed.route.source.layers
                for piece in filling.newly_ready(claim, layers, claim.offer.ready):
                    failure = self._publisher.schedule(claim, claim.feed, piece, claim.offer.runs)
                    if failure is not None:
                        self.end(receive, failure, claim)
                        return
                self._complete_if_whole(claim)

    def _complete_if_whole(self, claim: Claim) -> None:
        """A source with no share is waited for too: it may have the payload."""
        if not claim.closed and not claim.lacking and claim.offer and claim.offer.aux is not None:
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
            ClaimState.OFFERED: f"{claim.lacking} bytes" if claim.lacking else "the send to finish",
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
        claim.receive.turn,
        failure,
    )


def _aux_of(receive: Receive) -> bytes | None:
    """The payload of the first source that gave one."""
    return next(
        (claim.offer.aux for claim in receive.claims if claim.offer and claim.offer.aux), None
    )
