"""Telling each claim what is ready, no faster than its receiver takes that in."""

from collections import OrderedDict

from akv.planning.group_plan import count_runs
from akv.protocol.messages import OfferMessage
from akv.protocol.reliable import weight
from akv.protocol.sender.records import IncomingClaim, RemoteReceiver, SendRequest
from akv.protocol.sender.writes import Writes
from akv.protocol.states import ClaimEvent, ClaimState

_PER_FLUSH = 128  # by weight


class OfferScheduler:
    """Builds an offer only when it can be sent, so that it covers all that has been fed by then.

    A receiver that pauses therefore costs one waiting entry for each claim, however often the
    streams are fed. Only a few `aux` payloads are on their way to it at a time.
    """

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._turns: OrderedDict[RemoteReceiver, None] = OrderedDict()  # those that may be owed one

    @property
    def busy(self) -> bool:
        return bool(self._turns)

    def owe(self, claim: IncomingClaim) -> None:
        """Note that a claim needs a new offer."""
        claim.receiver.unoffered[claim] = None
        self._turns[claim.receiver] = None

    def resume(self, receiver: RemoteReceiver) -> None:
        """Look at a receiver again, since its acknowledgement may have made room."""
        if receiver.unoffered:
            self._turns[receiver] = None

    def flush(self) -> None:
        """Post some of the offers that are owed, with receivers taking turns."""
        allowance = _PER_FLUSH
        while self._turns and allowance > 0:
            receiver, _ = self._turns.popitem(last=False)
            if receiver.unoffered and receiver.session.live and receiver.session.has_room:
                claim, _ = receiver.unoffered.popitem(last=False)
                allowance -= weight(self._post(claim))
                self.resume(receiver)

    def _post(self, claim: IncomingClaim) -> OfferMessage:
        send = claim.send
        assert send is not None
        if claim.machine.state is ClaimState.WAITING:
            claim.machine.fire(ClaimEvent.OFFERED)
        ready, runs = list(send.ready.values()), _runs_for(send, claim)
        offer = OfferMessage(claim.message.claim, ready, runs, send.aux, send.trace)
        claim.receiver.session.post(offer)
        self._writes.unpark(claim, complete=send.aux is not None)
        return offer


def _runs_for(send: SendRequest, claim: IncomingClaim) -> list[int]:
    """Count the runs that help a receiver to choose slots or pages. With no choice, guess high."""
    if (connection := claim.receiver.connection) is not None and not connection.ours.pages:
        return list(map(len, send.tables))
    send.runs = send.runs or list(map(count_runs, send.tables))
    return send.runs
