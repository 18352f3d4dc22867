"""Admitting receives, following their claims, and ending them."""

from functools import partial

from akv.copy.orders import Ended
from akv.errors import (
    ChecksumError,
    OverloadedError,
    ProtocolError,
    TransferTimeoutError,
    TransportError,
)
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Fate, Fence, Finish, Intent, Offer
from akv.protocol.receiver import filling
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.publication import Publisher
from akv.protocol.receiver.records import Claim, Feed, Grant, Part, Receive
from akv.protocol.states import ClaimState, GrantState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_NOT_WRITTEN = Failure.of(TransportError, "the sender did not write what it was granted")
_LARGE_AUX = 32 << 10


class Receives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.grants = Grants(context, self._on_settled)
        self._publisher = Publisher(context, self.grants, self._fail_claim)
        self._open: dict[Receive, None] = {}
        self._expecting: dict[TicketId, Receive] = {}
        self._claims: dict[str, dict[int, Claim]] = {}  # the open ones, by their source's address

    def __len__(self) -> int:
        return len(self._open)

    @property
    def busy(self) -> bool:
        return self._publisher.busy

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
            claim = Claim(next(self._context.ids), receive, source, source.address)
            self._claims.setdefault(claim.address, {})[claim.id] = claim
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
        feeds, failure = [each.feed for each in receive.claims if each.feed is not None], None
        # A lone source of a first contact may be one rank of several.
        whole = receive.intent is Intent.CONTACT and isinstance(receive.ticket.source, tuple)
        if known := len(feeds) == len(receive.claims) and (whole or receive.intent is Intent.TAKE):
            failure = filling.share_out(receive, feeds, self._context.profile)
        hurries = known and failure is None and receive.intent is Intent.TAKE and len(feeds) == 1
        early = self._publisher.grant_early(claim, feed) if hurries and receive.ready else None
        feed.session.post(wish_of(claim, receive.intent, early=early))
        if failure is not None:
            self.end(receive, failure, claim)
        elif known:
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
        if last is None and claim.early is not None:
            self._judge_early(claim, claim.early, offer)
        self._advance(receive, claim)

    def ready(self, receive: Receive) -> None:
        receive.ready = True
        self._advance(receive)

    def has_layer(self, receive: Receive, layer: int) -> bool:
        """If it has not, a `Progress` follows when that may have changed."""
        if receive.begun and not any(filling.lacks(claim, layer) for claim in receive.claims):
            return True
        receive.watched = True
        for claim in receive.claims:
            for part in claim.parts:
                if part.grant is not None:
                    self.grants.follow(part.grant)
        return False

    def on_report(self, feed: Feed, number: int, fate: Fate, checksum: bytes = b"") -> None:
        feed.unreported.remove(number)
        feed.early.discard(number)
        feed.large.discard(number)
        if feed.connection is not None and feed.connection.mapped:  # even if it has been settled
            self.grants.look(feed.connection)
        if (grant := feed.grants.get(number)) is None:
            return  # we revoked it first
        if fate is not Fate.DONE and not grant.connection.dropped and not grant.revoked:
            self._fail(grant, _NOT_WRITTEN)  # granting it again would change nothing
        if number in feed.grants:
            self.grants.on_report(grant, fate, checksum)

    def on_ended(self, event: Ended) -> None:
        grant = self.grants[event.job]
        if event.error is not None:
            cause = f"the receiver could not scatter a slot: {event.error}"
            self._fail(grant, Failure.of(TransportError, cause))
        self.grants.on_ended(grant, event.position)

    def on_hashed(self, job: int, checksum: bytes, error: str | None) -> None:
        grant = self.grants[job]
        if error is not None:
            cause = f"the receiver could not take a checksum: {error}"
            self._fail(grant, Failure.of(TransportError, cause))
        elif checksum != grant.checksum:
            part, how = grant.part, "staged" if grant.staged else "in place"
            first, last = part.layers
            cause = f"{part.size} bytes of layers {first} to {last}, written {how}, differ"
            self._fail(grant, Failure.of(ChecksumError, f"{cause} from the sender's"))
        self.grants.settle(grant)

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
        idle = [each for each in self._open if each.intent in (Intent.EXPECT, Intent.CONTACT)]
        self._context.defer(lambda receive: self.end(receive, failure), idle)

    def fail_all(self, claims: list[Claim], failure: Failure) -> None:
        self._context.defer(partial(self._fail_claim, failure=failure), claims)

    def _fail(self, grant: Grant, failure: Failure) -> None:
        self._fail_claim(grant.claim, failure)

    def _fail_claim(self, claim: Claim, failure: Failure) -> None:
        self.end(claim.receive, failure, claim)

    def _judge_early(self, claim: Claim, part: Part, offer: Offer) -> None:
        """Count the grant that went with a claim, if the sender is serving it."""
        grant = part.grant
        assert grant is not None
        if offer.aux is None or grant.machine.state is not GrantState.PUBLISHED:
            self.grants.abandon(grant)
            return
        claim.early, claim.asked, claim.parts[part] = None, offer.ready, None
        claim.receive.granted()
        if claim.receive.watched:
            self.grants.follow(grant)

    def _on_settled(self, grant: Grant) -> None:
        """Count what a grant has placed, and grant the rest again."""
        claim, part, receive = grant.claim, grant.part, grant.claim.receive
        if claim.closed:
            return
        if claim.early is part:  # nothing says that its bytes are of the send that we will get
            claim.early = None
            self._advance(receive, claim)
        elif grant.fate is Fate.DONE and grant.placed == part.size:
            del claim.parts[part]
            claim.moved += part.size
            receive.moved += part.size
            self.grants.progress(receive)
            self._complete_if_whole(claim)
        else:
            part.start = grant.placed or 0
            self._publisher.queue(claim, grant.feed, part, again=True)

    def _advance(self, receive: Receive, offered: Claim | None = None) -> None:
        """Queue what has been offered, once every source is known and the pages may be written."""
        claims = [offered] if offered and receive.begun else list(receive.claims)
        if not receive.begun:
            if not (receive.ready and all(c.feed for c in claims) and any(c.offer for c in claims)):
                return
            receive.begun = True
            self.grants.progress(receive)  # `have` may cover a layer
        for claim in claims:
            feed, offer = claim.feed, claim.offer
            if feed is None or offer is None or claim.early is not None:
                continue
            if claim.asked is not offer.ready:
                before, claim.asked = claim.asked or [0] * len(offer.ready), offer.ready
                pieces = filling.pieces_of(claim, feed.route.source.layers, before, offer.ready)
                if failure := self._publisher.schedule(claim, feed, pieces, offer.runs):
                    self.end(receive, failure, claim)
                    return
            self._complete_if_whole(claim)

    def _complete_if_whole(self, claim: Claim) -> None:
        """A source with no share is waited for too: it may have the payload."""
        if not claim.closed and not claim.parts and claim.offer and claim.offer.aux is not None:
            claim.complete = True
            if not all(claim.complete for claim in claim.receive.claims):
                return
            if len(_aux_of(claim.receive) or b"") < _LARGE_AUX:
                self.end(claim.receive, None, claim)
            else:  # the outcome decodes it, and one packet can complete many receives
                self._context.defer(lambda last: self.end(last.receive, None, last), [claim])

    def _close(self, claim: Claim, failure: Failure | None) -> None:
        claim.machine.move(ClaimState.CLOSED)
        del self._claims[claim.address][claim.id]
        if not self._claims[claim.address]:
            del self._claims[claim.address]
        for part in *claim.parts, claim.early:
            if part is not None and part.grant is not None:
                self.grants.abandon(part.grant)
        if (feed := claim.feed) is None:
            return
        if failure is not None:
            self._publisher.withdraw(claim, feed)
        if feed.session.live and claim.receive.intent in (Intent.TAKE, Intent.EXPECT):
            last = Finish(claim.id, claim.moved) if failure is None else Fence(claim.id, failure)
            feed.session.post(last)

    def _expire(self, receive: Receive, timeout: float) -> None:
        # The claim that has come least far is the one that the others wait for.
        claim = min(receive.claims, key=lambda claim: (claim.complete, claim.machine.state.value))
        lacking = sum(part.size - part.start for part in claim.parts)
        awaited = {
            ClaimState.QUEUED: "first contact: is the source running there, and do the keys match?",
            ClaimState.WAITING: "the source to send it",
            ClaimState.OFFERED: f"up to {lacking} bytes" if lacking else "the send to finish",
        }[claim.machine.state]
        cause = f"the receiver timed out after {timeout:g} s, waiting for {awaited}"
        self.end(receive, Failure.of(TransferTimeoutError, cause), claim)


def wish_of(
    claim: Claim,
    intent: Intent,
    failure: Failure | None = None,
    early: messages.Grant | None = None,
) -> messages.Claim:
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
        early,
    )


def _aux_of(receive: Receive) -> bytes | None:
    """The payload of the first source that gave one."""
    return next(
        (claim.offer.aux for claim in receive.claims if claim.offer and claim.offer.aux), None
    )
