"""Delivering messages once and in order, over packets that may be lost or repeated.

A ZeroMQ socket drops packets silently at its high-water mark, and when it reconnects. Because this
layer repeats messages and drops duplicates, a fence cannot overtake its grant, and a repeated grant
cannot cause a second write.
"""

import itertools
import math
from collections import deque

from akv.errors import ProtocolError
from akv.protocol.messages import MAX_BATCH_MESSAGES, Batch, GrantMessage, Message, OfferMessage

RESEND_AFTER = 0.5
MAX_RESEND_AFTER = 2.0
_ACK_DELAY = 0.3  # an answer usually follows sooner, and carries the acknowledgement
_WINDOW = 1024
_UNIT_BYTES = 2048  # see `weight`
_MOST_OWED = _WINDOW // 4  # so that a burst in one direction never waits for the delay
_BATCH_BYTES = 1 << 20


class ReliableChannel:
    """Numbers, repeats and acknowledges the messages of one session, in both directions."""

    def __init__(self) -> None:
        self._outbox: deque[Message] = deque()
        self._load = 0  # the weight of the outbox
        self._acked = 0  # the number of the first message in the outbox
        self._sent = 0
        self._window = _WINDOW
        self._patience = RESEND_AFTER
        self._resend_at = math.inf
        self._expected = 0
        self._owed = 0  # the weight of the messages that we have not acknowledged
        self._ack_at = math.inf

    @property
    def delivered(self) -> bool:
        return not self._outbox

    @property
    def backlog(self) -> int:
        return len(self._outbox)

    @property
    def has_room(self) -> bool:
        """Whether the peer has kept up. Offers wait for this, and other messages do not."""
        return self._load < _WINDOW

    @property
    def deadline(self) -> float:
        return min(self._resend_at, self._ack_at)

    @property
    def owes_ack(self) -> bool:
        return self._ack_at < math.inf

    def post(self, message: Message) -> None:
        self._outbox.append(message)
        self._load += weight(message)

    def rewind(self) -> None:
        """Have the next `batches` repeat everything, whatever the window."""
        self._sent, self._window = self._acked, max(_WINDOW, len(self._outbox))
        self._resend_at = math.inf  # a repeat that is due would narrow the window again

    def accept(self, batch: Batch, now: float) -> list[Message]:
        """Return the messages of `batch` that are next in order. Later ones will come again."""
        if batch.ack > self._acked + len(self._outbox):
            raise ProtocolError(f"message {batch.ack - 1} was acknowledged but never sent")
        if batch.ack > self._acked:
            for _ in range(batch.ack - self._acked):
                self._load -= weight(self._outbox.popleft())
            self._acked, self._sent = batch.ack, max(self._sent, batch.ack)
            self._window, self._patience = _WINDOW, RESEND_AFTER
            self._resend_at = now + self._patience if self._sent > self._acked else math.inf
        if batch.messages:
            self._ack_at = min(self._ack_at, now + _ACK_DELAY)
        seen = self._expected - batch.first
        fresh = batch.messages[seen:] if seen >= 0 else []
        self._expected += len(fresh)
        self._owed += sum(map(weight, fresh))
        return fresh

    def batches(self, session: str, now: float, *, insist: bool) -> list[Batch]:
        """Return what is due to be sent. With `insist`, that is at least an empty batch."""
        if now >= self._resend_at:
            # Repeat only the first message, since a frozen peer has the others in its socket.
            self._sent, self._window, self._resend_at = self._acked, 1, math.inf
            self._patience = min(2 * self._patience, MAX_RESEND_AFTER)
        batches: list[Batch] = []
        room = 0
        for message in itertools.islice(self._outbox, self._sent - self._acked, self._window):
            if room <= 0:
                batches.append(Batch(session, self._sent, self._expected, []))
                room = _BATCH_BYTES
            batches[-1].messages.append(message)
            room -= max(_bulk(message), _BATCH_BYTES // MAX_BATCH_MESSAGES)
            self._sent += 1
        if batches:
            self._resend_at = min(self._resend_at, now + self._patience)
        elif insist or now >= self._ack_at or self._owed >= _MOST_OWED:
            batches.append(Batch(session, self._sent, self._expected, []))
        if batches:
            self._ack_at, self._owed = math.inf, 0
        return batches


def weight(message: Message) -> int:
    """Count a large message as several, so that one limit bounds both number and bytes."""
    return 1 + _bulk(message) // _UNIT_BYTES


def _bulk(message: Message) -> int:
    if type(message) is OfferMessage:
        return len(message.aux or b"")
    return (
        len(message.target)
        if type(message) is GrantMessage and type(message.target) is bytes
        else 0
    )
