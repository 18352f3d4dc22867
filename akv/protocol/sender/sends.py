"""Admitting sends, matching them with claims in either order, and ending them."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from akv.cache.layout import Tables
from akv.errors import (
    ClosedError,
    DeclinedError,
    OverloadedError,
    ProtocolError,
    SourceRestartedError,
    TicketExpiredError,
    TicketInUseError,
    TicketMismatchError,
    TransferCancelledError,
    TransferTimeoutError,
)
from akv.protocol import messages
from akv.protocol.context import Context
from akv.protocol.messages import Failure, Intent, Noted, Refuse, Team
from akv.protocol.sender.offers import Offers
from akv.protocol.sender.parties import Party
from akv.protocol.sender.records import Claim, Inbox, Send
from akv.protocol.sender.writes import Writes
from akv.protocol.states import ClaimState
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_KEPT_DECLINES = 64  # for one send that has not started
_IDLE_STREAM = 600.0  # seconds
_DECLINED = Failure.of(DeclinedError, "the receiver declined it")
_DRAINING = Failure.of(ClosedError, "the sender is draining, and has no such send")
_NO_SEAT = Failure.of(
    TicketInUseError, "the ticket is already in use by as many receivers as its send allows"
)
_SKIPPED = Failure.of(TransferCancelledError, "a rank of the receiver gave it up before the send")
_USED_UP = Failure.of(TicketExpiredError, "the ticket has expired: its send is over")


class _Refusal(NamedTuple):
    """A decline. It may come before its send, and outlive its session."""

    wish: messages.Claim
    team: Team
    peer: str


class Sends:
    def __init__(self, context: Context, slots: int) -> None:
        self._context = context
        self.writes = Writes(context, slots, partial(self.close_claim, refuse=True))
        self.offers = Offers(self.writes)
        self._open: dict[TicketId, Send] = {}
        self._early: dict[TicketId, dict[Claim, None]] = {}
        self._unmatched = 0  # claims in `_early`
        # Both are bounded. Forgetting an entry turns a prompt failure into a timeout, no more.
        self._ended: OrderedDict[TicketId, Failure] = OrderedDict()
        self._declined: OrderedDict[TicketId, list[_Refusal]] = OrderedDict()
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
            if claim.inbox.session.live:  # or its end has only been deferred
                self._seat(send, claim)
        for refusal in self._declined.pop(ticket_id, ()):
            self._decline(send, refusal)
        self._review(send)

    def offer(
        self, send: Send, tables: Tables, layers: Iterable[int], tokens: int, aux: bytes | None
    ) -> None:
        send.ready = send.ready or dict.fromkeys(self._context.profile.layout.layers, 0)
        send.ready.update((layer, max(send.ready[layer], tokens)) for layer in layers)
        if tables is not send.tables:
            send.tables, send.runs = tables, None
        send.aux, send.fed_at = aux, self._context.now
        if aux is None and send.idle_timer is None:
            self._check_idle(send)
        for claim in send.claims:
            if claim.takes:
                self.offers.owe(claim)
        self._review(send)

    def on_claim(self, inbox: Inbox, wish: messages.Claim) -> None:
        if wish.claim in inbox.claims:
            raise ProtocolError(f"claim {wish.claim} is open already")
        claim = Claim(inbox, wish)
        if wish.early is not None:
            self.writes.park(claim, wish.early)
        if failure := self._vet(claim):
            inbox.session.post(Refuse(wish.claim, failure))
            self.writes.withdraw(claim)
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
        delivered = send.seats.delivered
        outcome = None if delivered else failure
        ticket_id = id_of(send.ticket)
        del self._open[ticket_id]
        self._context.timers.cancel(send.deadline)
        self._context.timers.cancel(send.expiry)
        self._context.timers.cancel(send.idle_timer)
        self._ended[ticket_id] = (
            _USED_UP
            if outcome is None
            else Failure.of(TicketExpiredError, f"{_USED_UP.cause} ({outcome.cause})")
        )
        if len(self._ended) > self._context.settings.remembered_tickets:
            self._ended.popitem(last=False)
        while claim := next(iter(send.claims), None):
            self._close(claim, failure if claim.takes else self._ended[ticket_id], refuse=True)
        send.fix_outcome(outcome, send.peer, receivers=delivered)

    def drain(self) -> None:
        """No more sends will start, so claims that wait for one have failed."""

        def refuse(ticket_id: TicketId) -> None:
            for claim in list(self._early.get(ticket_id, ())):
                self._close(claim, _DRAINING, refuse=True)

        self._draining = True
        self._context.defer(refuse, list(self._early))

    def _check_idle(self, send: Send) -> None:
        """End a stream that its caller has forgotten, which would keep its pages for good."""
        patience = max(_IDLE_STREAM, send.claim_timeout)
        if send.aux is not None:
            return
        if self._context.now < (due := send.fed_at + patience):
            send.idle_timer = self._context.timers.start(due, partial(self._check_idle, send))
        else:
            cause = f"its stream was neither fed nor finished for {patience:g} s"
            self.end(send, Failure.of(TransferTimeoutError, cause))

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
        if len(claim.inbox.claims) >= settings.max_peer_claims:
            limit = f"{settings.max_peer_claims} claims (max_peer_claims)"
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
        seats = send.seats
        if claim.takes:
            for party in seats.skipped(claim.team, claim.wish.turn):
                self._fail(send, party, _SKIPPED)
            claim.party = seats.take(claim.team, claim.wish.turn)
        if not (claim.party if claim.takes else seats.free or seats.awaiting(claim.team)):
            self._close(claim, _NO_SEAT, refuse=True)
            return
        claim.send, send.claims[claim] = send, None
        if claim.takes:
            send.peer = claim.inbox.session.peer
        if mismatch := _mismatch(send.ticket, claim.wish):
            send.failure = mismatch  # an expectation uses no seat, but may be why nobody comes
            self._close(claim, mismatch, refuse=True)
        elif claim.party is not None and claim.party.failure is not None:
            self._close(claim, claim.party.failure, refuse=True)
        elif claim.takes:
            send.claimed = True
            if send.ready:
                self.offers.owe(claim)

    def _on_decline(self, claim: Claim, send: Send | None) -> None:
        refusal = _Refusal(claim.wish, claim.team, claim.inbox.session.peer)
        if send is not None:
            self._decline(send, refusal)
        elif claim.ticket_id not in self._ended:
            earlier = self._declined.setdefault(claim.ticket_id, [])
            parties = {(each.team.name, each.wish.turn) for each in earlier}
            if (claim.team.name, claim.wish.turn) not in parties and len(earlier) < _KEPT_DECLINES:
                earlier.append(refusal)
            if len(self._declined) > self._context.settings.remembered_tickets:
                self._declined.popitem(last=False)

    def _decline(self, send: Send, refusal: _Refusal) -> None:
        wish, team, peer = refusal
        party = send.seats.take(team, wish.turn) or send.seats.awaiting(team)
        if party is not None and not party.over:
            send.peer = peer
            self._fail(send, party, wish.failure or _mismatch(send.ticket, wish) or _DECLINED)

    def _fail(self, send: Send, party: Party, failure: Failure) -> None:
        """A receiver needs all of its ranks, so the failure of one ends the others' claims."""
        if not party.over:
            party.failure = send.failure = failure
            if failure.retry == "same_ticket":  # it could not take the send, and another may
                send.seats.free += 1
            for claim in [claim for claim in send.claims if claim.party is party]:
                self._close(claim, failure, refuse=True)

    def _close(self, claim: Claim, failure: Failure | None, *, refuse: bool) -> None:
        claim.machine.move(ClaimState.CLOSED)
        del claim.inbox.claims[claim.wish.claim]
        claim.inbox.unoffered.pop(claim, None)
        claim.inbox.session.touch()  # one that is closing waits for its last claim
        if refuse and failure is not None:
            claim.inbox.session.post(Refuse(claim.wish.claim, failure))
        self.writes.withdraw(claim)
        if (send := claim.send) is not None:
            del send.claims[claim]
            if claim.party is not None and not claim.party.over:
                send.peer = claim.inbox.session.peer
                if failure is None:
                    claim.party.finished += 1
                else:
                    self._fail(send, claim.party, failure)
        elif claim in (early := self._early.get(claim.ticket_id, {})):
            del early[claim]
            self._unmatched -= 1
            if not early:
                del self._early[claim.ticket_id]

    def _review(self, send: Send) -> None:
        """End a send that has nobody left to serve. Its claim timeout runs between claims."""
        if not send.open:
            return
        if not send.seats.free and not send.seats.busy:
            self._conclude(send)
        elif send.claims or send.aux is None:
            self._context.timers.cancel(send.expiry)
            send.expiry = None
        elif send.expiry is None:
            send.expiry = self._context.after(send.claim_timeout, lambda: self._conclude(send))

    def _conclude(self, send: Send) -> None:
        if send.seats.delivered and not send.claims:
            self.end(send, _USED_UP)  # it succeeds, and there is nobody left to tell why it ended
            return
        absent = send.seats.absentees()
        who = f"{absent} did not claim" if absent else "nobody claimed"
        within, failure = f"the send within {send.claim_timeout:g} s", send.failure
        if absent or failure is None:
            failure = Failure.of(TicketExpiredError, f"{who} {within}")
        elif failure.retry == "same_ticket":  # but the ticket is over now
            failure = failure.again(f"no receiver that fits claimed {within}")
        self.end(send, failure)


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
