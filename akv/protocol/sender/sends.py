"""Admitting sends, matching them with claims in either order, and ending them."""

from collections import OrderedDict
from functools import partial

from akv.errors import (
    ClosedError,
    DeclinedError,
    OverloadedError,
    ProtocolError,
    SourceRestartedError,
    TicketExpiredError,
    TicketInUseError,
    TicketMismatchError,
    TransferTimeoutError,
)
from akv.planning.route import SOURCE, count_runs
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Intent, Noted, Offer, Refuse
from akv.protocol.sender.records import Claim, Inbox, Send
from akv.protocol.sender.writes import Writes
from akv.protocol.states import ClaimState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_DECLINED = Failure.of(DeclinedError, "the receiver declined it")
_DRAINING = Failure.of(ClosedError, "the sender is draining, and has no such send")
_NO_SEAT = Failure.of(
    TicketInUseError, "the ticket is already in use by as many receivers as its send allows"
)
_USED_UP = Failure.of(TicketExpiredError, "the ticket has expired: its send is over")


class Sends:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.writes = Writes(context, partial(self.close_claim, refuse=True))
        self._open: dict[TicketId, Send] = {}
        self._early: dict[TicketId, dict[Claim, None]] = {}
        self._unmatched = 0  # claims in `_early`
        # Both are bounded. Forgetting an entry turns a prompt failure into a timeout, no more.
        self._ended: OrderedDict[TicketId, Failure] = OrderedDict()
        self._declined: OrderedDict[TicketId, tuple[int, messages.Claim, str]] = OrderedDict()
        self._draining = False

    def __len__(self) -> int:
        return len(self._open)

    def check(self, ticket: Ticket) -> None:
        """Raise if `ticket` cannot be sent now."""
        profile, limit = self._context.profile, self._context.settings.max_sends
        named = [endpoint.incarnation for endpoint in endpoints_of(ticket)]
        if None not in named and profile.incarnation not in named:
            raise SourceRestartedError(
                f"{ticket} names {ticket.source} as its source, and this runtime is "
                f"{profile.endpoint}: it is for another worker, or from before a restart"
            )
        if id_of(ticket) in self._open:
            raise TicketInUseError(f"{ticket} is already in use by an open send")
        if id_of(ticket) in self._ended:
            raise TicketExpiredError(f"{ticket} has been sent before: use a new attempt")
        if len(self._open) >= limit:
            raise OverloadedError(f"{ticket}: {limit} sends are open already (max_sends)")

    def start(self, send: Send, timeout: float | None) -> None:
        ticket_id = id_of(send.ticket)
        self._open[ticket_id] = send
        if timeout is not None:
            failure = Failure.of(TransferTimeoutError, f"the send timed out after {timeout:g} s")
            send.deadline = self._context.after(timeout, lambda: self.end(send, failure))
        for claim in self._early.pop(ticket_id, {}):
            self._unmatched -= 1
            self._seat(send, claim)
        if declined := self._declined.pop(ticket_id, None):
            self._decline(send, *declined)
        self._review(send)

    def ready(self, send: Send) -> None:
        send.ready = True
        for claim in send.claims:
            self._offer(send, claim)

    def on_claim(self, inbox: Inbox, wish: messages.Claim) -> None:
        if wish.claim in inbox.claims:
            raise ProtocolError(f"claim {wish.claim} is open already")
        claim = Claim(inbox, wish)
        if failure := self._vet(claim):
            inbox.session.post(Refuse(wish.claim, failure))
            return
        send = self._open.get(claim.ticket_id)
        if wish.intent in (Intent.TAKE, Intent.EXPECT):
            claim.machine.move(ClaimState.WAITING)
            inbox.claims[wish.claim] = claim
            if send is None:
                self._early.setdefault(claim.ticket_id, {})[claim] = None
                self._unmatched += 1
            else:
                self._seat(send, claim)
        elif wish.intent is Intent.DECLINE:
            self._on_decline(claim, send)
            failure = None if send is None else _mismatch(send.ticket, wish)
        if not claim.takes and not claim.closed:
            inbox.session.post(Refuse(wish.claim, failure) if failure else Noted(wish.claim))
        if send is not None:
            self._review(send)

    def close_claim(self, claim: Claim, failure: Failure | None, *, refuse: bool = False) -> None:
        """End one claim, and its send too if that was the last that it waited for."""
        self._close(claim, failure, refuse=refuse)
        if claim.send is not None:
            self._review(claim.send)

    def end(self, send: Send, failure: Failure) -> None:
        """Fail the open claims, and the send too unless it has been delivered to someone."""
        if not send.open:
            return
        outcome = None if send.delivered else failure
        ticket_id = id_of(send.ticket)
        del self._open[ticket_id]
        self._context.timers.cancel(send.deadline)
        self._context.timers.cancel(send.expiry)
        self._ended[ticket_id] = (
            _USED_UP
            if outcome is None
            else Failure.of(TicketExpiredError, f"{_USED_UP.cause} ({outcome.cause})")
        )
        if len(self._ended) > self._context.settings.remembered_tickets:
            self._ended.popitem(last=False)
        for claim in list(send.claims):
            self._close(claim, failure if claim.takes else self._ended[ticket_id], refuse=True)
        send.fix_outcome(outcome, send.peer, receivers=send.delivered)

    def drain(self) -> None:
        """No more sends will start, so claims that wait for one have failed."""
        self._draining = True
        for claims in list(self._early.values()):
            for claim in list(claims):
                self._close(claim, _DRAINING, refuse=True)

    def _vet(self, claim: Claim) -> Failure | None:
        profile, settings = self._context.profile, self._context.settings
        if claim.wish.incarnation not in (None, profile.incarnation):
            cause = f"the source has restarted since the ticket was made, as {profile.endpoint}"
            return Failure.of(SourceRestartedError, cause)
        if claim.wish.intent in (Intent.DECLINE, Intent.CONTACT):
            return None
        if claim.ticket_id in self._ended:
            return self._ended[claim.ticket_id]
        unmatched = claim.ticket_id not in self._open
        if unmatched and self._draining:
            return _DRAINING
        if len(claim.inbox.claims) >= settings.peer_claims:
            limit = f"{settings.peer_claims} claims (peer_claims)"
        elif unmatched and self._unmatched >= settings.max_unmatched:
            limit = f"{settings.max_unmatched} claims with no send yet (max_unmatched)"
        else:
            return None
        overloaded = Failure.of(OverloadedError, f"the sender allows {limit}")
        return None if self._was_expected(claim) else overloaded

    def _was_expected(self, claim: Claim) -> bool:
        """Whether `claim` replaces an expectation, which its receiver will end next."""
        send = self._open.get(claim.ticket_id)
        others = send.claims if send else self._early.get(claim.ticket_id, {})
        return [other.takes for other in others if other.inbox is claim.inbox] == [False]

    def _seat(self, send: Send, claim: Claim) -> None:
        if not send.seats:
            self._close(claim, _NO_SEAT, refuse=True)
            return
        claim.send, send.claims[claim] = send, None
        if claim.takes:
            send.seats -= 1
            send.peer = claim.inbox.session.peer
        if mismatch := _mismatch(send.ticket, claim.wish):
            send.failure = mismatch  # an expectation uses no seat, but may be why nobody comes
            self._close(claim, mismatch, refuse=True)
        else:
            self._offer(send, claim)

    def _offer(self, send: Send, claim: Claim) -> None:
        route = claim.inbox.route
        if send.ready and claim.takes and route is not None:
            claim.machine.move(ClaimState.OFFERED)
            pages = send.table[route.positions(SOURCE, route.whole(0, send.ticket.tokens))]
            claim.inbox.session.post(Offer(claim.wish.claim, count_runs(pages), send.aux))

    def _on_decline(self, claim: Claim, send: Send | None) -> None:
        peer = claim.inbox.session.peer
        if send is not None:
            self._decline(send, 1, claim.wish, peer)
        elif claim.ticket_id not in self._ended:
            count, *_ = self._declined.get(claim.ticket_id, (0,))
            self._declined[claim.ticket_id] = count + 1, claim.wish, peer
            if len(self._declined) > self._context.settings.remembered_tickets:
                self._declined.popitem(last=False)

    def _decline(self, send: Send, seats: int, wish: messages.Claim, peer: str) -> None:
        if send.seats:
            send.seats = max(0, send.seats - seats)
            send.failure = wish.failure or _mismatch(send.ticket, wish) or _DECLINED
            send.peer = peer

    def _close(self, claim: Claim, failure: Failure | None, *, refuse: bool) -> None:
        claim.machine.move(ClaimState.CLOSED)
        del claim.inbox.claims[claim.wish.claim]
        if refuse and failure is not None:
            claim.inbox.session.post(Refuse(claim.wish.claim, failure))
        self.writes.withdraw(claim)
        if (send := claim.send) is not None:
            del send.claims[claim]
            if claim.takes:
                send.peer = claim.inbox.session.peer
                send.delivered += failure is None
                send.failure = failure or send.failure
        elif claim in (early := self._early.get(claim.ticket_id, {})):
            del early[claim]
            self._unmatched -= 1
            if not early:
                del self._early[claim.ticket_id]

    def _review(self, send: Send) -> None:
        """End a send that has nobody left to serve. Its claim timeout runs between claims."""
        if not send.open:
            return
        if not send.seats and not any(claim.takes for claim in send.claims):
            self._conclude(send)
        elif send.claims:
            self._context.timers.cancel(send.expiry)
            send.expiry = None
        elif send.expiry is None:
            send.expiry = self._context.after(send.claim_timeout, lambda: self._conclude(send))

    def _conclude(self, send: Send) -> None:
        unclaimed = f"nobody claimed the send within {send.claim_timeout:g} s"
        self.end(send, send.failure or Failure.of(TicketExpiredError, unclaimed))


def _mismatch(ticket: Ticket, wish: messages.Claim) -> Failure | None:
    differing = [
        f"{name} is {ours!r} on the sender and {theirs!r} on the receiver"
        for name, ours, theirs in (
            ("the token count", ticket.tokens, wish.tokens),
            ("the content tag", ticket.content, wish.content),
        )
        if ours != theirs
    ]
    return Failure.of(TicketMismatchError, "; ".join(differing)) if differing else None
