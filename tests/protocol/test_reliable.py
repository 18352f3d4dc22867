"""The numbered stream of one session, with the clock in the test's hand."""

import pytest

from akv.protocol.messages import ReportMessage, WriteResult
from akv.protocol.reliable import RESEND_AFTER, ReliableChannel

REPORTS = [ReportMessage(grant, WriteResult.DONE) for grant in range(3)]


def sent(stream, now):
    return [m for batch in stream.batches("s", now, insist=False) for m in batch.messages]


@pytest.fixture
def unanswered():
    stream = ReliableChannel()
    for report in REPORTS:
        stream.post(report)
    assert sent(stream, 0) == REPORTS
    return stream


def test_only_the_first_message_is_repeated_to_a_silent_peer(unanswered):
    assert sent(unanswered, RESEND_AFTER / 2) == []
    assert sent(unanswered, RESEND_AFTER) == REPORTS[:1]


@pytest.mark.parametrize("now", [RESEND_AFTER / 2, RESEND_AFTER], ids=["early", "a repeat is due"])
def test_a_rewind_repeats_everything(unanswered, now):
    unanswered.rewind()
    assert sent(unanswered, now) == REPORTS
    assert unanswered.deadline == now + RESEND_AFTER
