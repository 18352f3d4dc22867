"""Admitting receives, following their claims, and ending them."""

from functools import partial

from akv.errors import (
    OverloadedError,
    ProtocolError,
    TicketMismatchError,
    TransferTimeoutError,
)
from akv.planning.assignment import assign
from akv.protocol import messages
from akv.protocol.context import CoreContext
from akv.protocol.messages import (
    Failure,
    FenceMessage,
    FinishMessage,
    Intent,
    OfferMessage,
    Profile,
)
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.records import (
    Grant,
    OutgoingClaim,
    Portion,
    ReceiveRequest,
    RemoteSender,
)
from akv.protocol.receiver.scheduler import GrantScheduler
from akv.protocol.session import incompatible
from akv.protocol.states import ClaimEvent, ClaimState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_KEPT_ASSIGNMENTS = 16
_MIXED = Failure.of(
    TicketMismatchError, "its sources are ranks of different engines, or of different replicas"
)
_LARGE_AUX = 32 << 10


class Receives:
    """The open receives. Each has one claim on each of its ticket's sources."""

    def __init__(self, context: CoreContext) -> None:
        self._context = context
        self.grants = Grants(context, self._on_settled, self._fail_claim)
        self.scheduler = GrantScheduler(context, self.grants, self._fail_claim)
        self._open: dict[ReceiveRequest, None] = {}
        self._expecting: dict[TicketId, ReceiveRequest] = {}
        self._claims: dict[
            str, dict[int, OutgoingClaim]
        ] = {}  # the open ones, by their source's address

    def __len__(self) -> int:
        return len(self._open)

    def claim(self, address: str, claim: int) -> OutgoingClaim | None:
        return self._claims.get(address, {}).get(claim)

    def claims_on(self, address: str) -> list[OutgoingClaim]:
        return list(self._claims.get(address, {}).values())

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

    def start(self, receive: ReceiveRequest, timeout: float | None) -> None:
        """Queue a claim on each source. `ReceiverSessions.dial` then announces each."""
        self._open[receive] = None
        for source in endpoints_of(receive.ticket):
            claim = OutgoingClaim(next(self._context.ids), receive, source, source.address)
            self._claims.setdefault(claim.address, {})[claim.id] = claim
            receive.claims.append(claim)
        if timeout is not None:
            receive.deadline = self._context.after(timeout, lambda: self._expire(receive, timeout))

    def supersede(self, receive: ReceiveRequest) -> None:
        """End the `expect` that `receive` replaces, once its own claims have been announced."""
        if receive.intent is Intent.CONTACT:
            return
        if earlier := self._expecting.get(id_of(receive.ticket)):
            self.end(earlier, None)
        if receive.intent is Intent.EXPECT and receive in self._open:
            self._expecting[id_of(receive.ticket)] = receive

    def announce(self, claim: OutgoingClaim, sender: RemoteSender) -> None:
        """Send a claim to its source, now that there is a session with it."""
        claim.machine.fire(ClaimEvent.ANNOUNCED)
        claim.sender = sender
        receive = claim.receive
        if self._context.profile.replica.size == 1:  # alone, every claim is a new receiver
            receive.call_number = next(self._context.ids)
        senders, failure = [each.sender for each in receive.claims if each.sender is not None], None
        # A first contact with one source may be with one rank of several, so it need not fill us.
        whole = receive.intent is Intent.CONTACT and isinstance(receive.ticket.source, tuple)
        if known := len(senders) == len(receive.claims) and (
            whole or receive.intent is Intent.TAKE
        ):
            failure = _assign_sources(receive, senders, self._context.profile)
        single_source = (
            known and failure is None and receive.intent is Intent.TAKE and len(senders) == 1
        )
        early = (
            self.scheduler.grant_early(claim, sender) if single_source and receive.ready else None
        )
        sender.session.post(claim_message(claim, receive.intent, early=early))
        if failure is not None:
            self.end(receive, failure, claim)
        elif known:
            self._advance(receive)

    def on_noted(self, claim: OutgoingClaim) -> None:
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

    def on_offer(self, claim: OutgoingClaim, sender: RemoteSender, offer: OfferMessage) -> None:
        last, receive, source = claim.offer, claim.receive, sender.plan.source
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
            claim.machine.fire(ClaimEvent.OFFERED)
        claim.offer, receive.trace = offer, receive.trace or offer.trace
        if last is None and claim.early is not None:
            self._resolve_early(claim, claim.early, offer)
        self._advance(receive, claim)

    def ready(self, receive: ReceiveRequest) -> None:
        receive.ready = True
        self._advance(receive)

    def has_layer(self, receive: ReceiveRequest, layer: int) -> bool:
        """Whether `layer` has arrived. If not, `LayersArrived` follows when that may change."""
        if receive.begun and not any(claim.lacks(layer) for claim in receive.claims):
            return True
        receive.layer_awaited = True
        for claim in receive.claims:
            for portion in claim.portions:
                if portion.grant is not None:
                    self.grants.follow(portion.grant)
        return False

    def end(
        self, receive: ReceiveRequest, failure: Failure | None, cause: OutgoingClaim | None = None
    ) -> None:
        """Fix the outcome and tell each source. After a failure, that message is the fence."""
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

    def fail_all(self, claims: list[OutgoingClaim], failure: Failure) -> None:
        self._context.defer(partial(self._fail_claim, failure=failure), claims)

    def _fail_claim(self, claim: OutgoingClaim, failure: Failure) -> None:
        self.end(claim.receive, failure, claim)

    def _resolve_early(self, claim: OutgoingClaim, portion: Portion, offer: OfferMessage) -> None:
        """Keep a claim's early grant if the first offer is complete, and otherwise abandon it."""
        grant = portion.grant
        assert grant is not None
        if offer.aux is None or grant.abandoned:
            self.grants.abandon(grant)
            return
        claim.early, claim.asked, claim.portions[portion] = None, offer.ready, None
        claim.receive.granted()
        if claim.receive.layer_awaited:
            self.grants.follow(grant)

    def _on_settled(self, grant: Grant) -> None:
        """Count what a grant has placed, and grant the rest again."""
        claim, portion, receive = grant.claim, grant.portion, grant.claim.receive
        if claim.closed:
            return
        if claim.early is portion:  # it ended before any offer, so discard its bytes
            claim.early = None
            self._advance(receive, claim)
        elif grant.complete:
            del claim.portions[portion]
            claim.moved += portion.size
            receive.moved += portion.size
            self.grants.progress(receive)
            self._complete_if_whole(claim)
        else:
            portion.start = grant.placed or 0
            self.scheduler.queue(claim, grant.sender, portion, again=True)

    def _advance(self, receive: ReceiveRequest, offered: OutgoingClaim | None = None) -> None:
        """Queue what has been offered, once every source is known and the pages may be written."""
        claims = [offered] if offered and receive.begun else list(receive.claims)
        if not receive.begun:
            if not (
                receive.ready and all(c.sender for c in claims) and any(c.offer for c in claims)
            ):
                return
            receive.begun = True
            self.grants.progress(receive)  # `have` may cover a layer
        for claim in claims:
            sender, offer = claim.sender, claim.offer
            if sender is None or offer is None or claim.early is not None:
                continue
            if claim.asked is not offer.ready:
                before, claim.asked = claim.asked or [0] * len(offer.ready), offer.ready
                tiles = claim.tiles(sender.plan.source.layers, before, offer.ready)
                if failure := self.scheduler.schedule(claim, sender, tiles, offer.runs):
                    self.end(receive, failure, claim)
                    return
            self._complete_if_whole(claim)

    def _complete_if_whole(self, claim: OutgoingClaim) -> None:
        """Succeed once every claim is complete. Even a source with no share may have the `aux`."""
        if not claim.closed and not claim.portions and claim.offer and claim.offer.aux is not None:
            claim.complete = True
            if not all(claim.complete for claim in claim.receive.claims):
                return
            if len(_aux_of(claim.receive) or b"") < _LARGE_AUX:
                self.end(claim.receive, None, claim)
            else:  # decoding a large `aux` is slow, and one packet can complete many receives
                self._context.defer(lambda last: self.end(last.receive, None, last), [claim])

    def _close(self, claim: OutgoingClaim, failure: Failure | None) -> None:
        claim.machine.fire(ClaimEvent.ENDED)
        del self._claims[claim.address][claim.id]
        if not self._claims[claim.address]:
            del self._claims[claim.address]
        for portion in *claim.portions, claim.early:
            if portion is not None and portion.grant is not None:
                self.grants.abandon(portion.grant)
        if (sender := claim.sender) is None:
            return
        if failure is not None:
            self.scheduler.withdraw(claim, sender)
        if sender.session.live and claim.receive.intent in (Intent.TAKE, Intent.EXPECT):
            last = (
                FinishMessage(claim.id, claim.moved)
                if failure is None
                else FenceMessage(claim.id, failure)
            )
            sender.session.post(last)

    def _expire(self, receive: ReceiveRequest, timeout: float) -> None:
        # The claim that has come least far is the one that the others wait for.
        progress = list(ClaimState).index
        claim = min(receive.claims, key=lambda each: (each.complete, progress(each.machine.state)))
        lacking = sum(portion.size - portion.start for portion in claim.portions)
        awaited = {
            ClaimState.QUEUED: "first contact: is the source running there, and do the keys match?",
            ClaimState.WAITING: "the source to send it",
            ClaimState.OFFERED: f"up to {lacking} bytes" if lacking else "the send to finish",
        }[claim.machine.state]
        cause = f"the receiver timed out after {timeout:g} s, waiting for {awaited}"
        self.end(receive, Failure.of(TransferTimeoutError, cause), claim)


def claim_message(
    claim: OutgoingClaim,
    intent: Intent,
    failure: Failure | None = None,
    early: messages.GrantMessage | None = None,
) -> messages.ClaimMessage:
    ticket = claim.receive.ticket
    return messages.ClaimMessage(
        claim.id,
        intent,
        ticket.key,
        ticket.attempt,
        ticket.tokens,
        ticket.content,
        claim.source.incarnation,
        claim.receive.call_number,
        failure,
        early,
    )


def _aux_of(receive: ReceiveRequest) -> bytes | None:
    """The payload of the first source that gave one."""
    return next(
        (claim.offer.aux for claim in receive.claims if claim.offer and claim.offer.aux), None
    )


def _assign_sources(
    receive: ReceiveRequest, senders: list[RemoteSender], profile: Profile
) -> Failure | None:
    """Give each claim its share of the buffers, or say why these sources cannot fill this rank."""
    replicas = [sender.session.profile.replica for sender in senders]
    if len({replica.name for replica in replicas}) > 1 and any(
        replica.size > 1 for replica in replicas
    ):
        return _MIXED
    plans, assignments = tuple(sender.plan for sender in senders), senders[0].assignments
    if plans not in assignments:
        if len(assignments) >= _KEPT_ASSIGNMENTS:
            assignments.clear()
        theirs = set().union(*{replica.name: replica.buffers for replica in replicas}.values())
        absent = {n for n, buffer in enumerate(profile.layout.buffers) if buffer.key not in theirs}
        assignments[plans] = assign(
            plans,
            profile.layout,
            profile.replica.rank,
            together=replicas[0].size > 1,
            absent=absent,
        )
    assignment = assignments[plans]
    for claim, shares in zip(receive.claims, assignment.shares, strict=False):
        claim.shares = shares
    wanting = assignment.unserved if receive.intent is Intent.TAKE else ()
    lacking = [
        f"the sender lacks the buffers of group {profile.layout.groups[group].name!r}: "
        "to do without them, give have= all the tokens for that group"
        for group in wanting
        if receive.have[group] < receive.tokens
    ]
    return incompatible(assignment.obstacles + lacking)
