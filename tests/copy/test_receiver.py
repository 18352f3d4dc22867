"""Signals are checked: a chunk outside its grant, its loan or its slot stores nothing."""

from contextlib import closing

import pytest

from akv.copy.orders import JobEnded, Loan, StartRead, StopJob
from akv.copy.signals import MOST_CHUNKS
from tests.copy.by_hand import SLOT, SLOTS, ByHand

LOAN = Loan(7, (1, 2))
IN_SLOT = {"loan": 7, "slot": 1}
HUGE = 2**62


@pytest.fixture
def tcp():
    with closing(ByHand("tcp")) as hand:
        yield hand


@pytest.fixture(params=["tcp", "shared-slots"])
def hand(request):
    with closing(ByHand(request.param)) as hand:
        yield hand


def test_chunks_in_place_land_where_their_grant_says(tcp):
    tcp.grant(1, 100, 50, start=10)
    tcp.write((1, 10, 15, 0))
    assert (tcp.stored, tcp.ended) == (list(range(110, 125)), {})
    tcp.write((1, 25, 25, 0))
    assert (tcp.stored, tcp.events) == (list(range(110, 150)), [JobEnded(1, 50)])


def test_a_slot_is_scattered_for_several_grants_and_then_freed(hand):
    hand.grant(1, 100, 50, LOAN)
    hand.grant(2, 300, 10, LOAN)
    hand.write((1, 0, 50, 3), (2, 0, 10, SLOT - 10), **IN_SLOT)
    assert hand.pages.nonzero()[0].tolist() == [*range(100, 150), *range(300, 310)]
    assert (hand.events, hand.freed()) == ([JobEnded(1, 50), JobEnded(2, 10)], [(7, 1)])


def assert_refused(hand, reason, position=0):
    assert hand.stored == []
    assert hand.broken.violation
    assert reason in hand.broken.cause
    assert (hand.ended, hand.freed()) == ({1: position}, [])
    hand.grant(2, 0, 1, LOAN)
    hand.write((2, 0, 1, 0), **IN_SLOT)
    assert (hand.stored, hand.ended[2]) == ([], 0)


@pytest.mark.parametrize(
    ("chunks", "fields", "reason"),
    [
        ([(1, 10, 41, 0)], {}, "not its next"),
        ([(1, 9, 2, 0)], {}, "not its next"),
        ([(1, 11, 1, 0)], {}, "not its next"),
        ([(1, 50, 1, 0)], {}, "not its next"),
        ([(1, 10, 0, 0)], {}, "not its next"),
        ([(1, HUGE, HUGE, 0)], {}, "not its next"),
        ([(1, 10, HUGE, 0)], {}, "not its next"),
        ([(1, 10, 1, 0), (1, 10, 1, 1)], {}, "several chunks"),
        ([(1, 10, 1, 0)], {"slot": 0}, "not where it was granted"),
    ],
)
def test_a_chunk_outside_its_grant_of_pages_stores_nothing(tcp, chunks, fields, reason):
    tcp.grant(1, 100, 50, start=10)
    tcp.write(*chunks, **fields)
    assert_refused(tcp, reason, 10)


@pytest.mark.parametrize(
    ("chunk", "fields", "reason"),
    [
        ((1, 0, 51, 0), {}, "not its next"),
        ((1, 1, 1, 0), {}, "not its next"),
        ((1, 0, 50, SLOT - 49), {}, "does not fit its slot"),
        ((1, 0, 50, HUGE), {}, "does not fit its slot"),
        ((1, 0, 50, 0), {"slot": 0}, "not where it was granted"),
        ((1, 0, 50, 0), {"slot": SLOTS}, "not where it was granted"),
        ((1, 0, 50, 0), {"slot": HUGE}, "not where it was granted"),
        ((1, 0, 50, 0), {"slot": None}, "not where it was granted"),
        ((1, 0, 50, 0), {"loan": 6}, "not where it was granted"),
        ((1, 0, 50, -1), {}, "Expected `int` >= 0"),
        ((1, 0, 50, 0), {"slot": -1}, "Expected `int` >= 0"),
        ((1, -1, 50, 0), {}, "Expected `int` >= 0"),
        ((1, 2**64 - 1, 50, 0), {}, "Expected `int` <="),
    ],
)
def test_a_chunk_outside_its_loan_or_its_slot_stores_nothing(hand, chunk, fields, reason):
    hand.grant(1, 100, 50, LOAN)
    hand.write(chunk, **IN_SLOT | fields)
    assert_refused(hand, reason)


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ([(9, 0, 10, 49)], "does not fit its slot"),
        ([(9, 0, SLOT, 50)], "does not fit its slot"),
        ([(9, 0, 1, 50 + number) for number in range(MOST_CHUNKS)], "length <="),
    ],
    ids=["overlapping", "past the end", "too many"],
)
def test_a_good_chunk_brings_no_bad_one_into_its_slot(hand, others, reason):
    hand.grant(1, 100, 50, LOAN)
    hand.write((1, 0, 50, 0), *others, **IN_SLOT)
    assert_refused(hand, reason)


def test_a_chunk_cannot_come_twice(hand):
    hand.grant(1, 100, 50, LOAN)
    hand.write((1, 0, 20, 0), **IN_SLOT)
    assert hand.freed() == [(7, 1)]
    hand.pages[:] = hand.slots[:] = 0
    hand.write((1, 0, 20, 0), **IN_SLOT)
    assert_refused(hand, "not its next", 20)


@pytest.mark.parametrize("state", ["unknown", "complete", "stopped"])
def test_only_a_live_grant_is_written_and_the_connection_goes_on(hand, state):
    if state != "unknown":
        hand.grant(1, 100, 50, LOAN)
    if state == "complete":
        hand.write((1, 0, 50, 0), **IN_SLOT)
        hand.pages[:] = hand.slots[:] = 0
    if state == "stopped":
        hand.order(StopJob(1))
    hand.write((1, 0, 50, 0), **IN_SLOT)
    assert (hand.stored, hand.broken) == ([], None)
    hand.grant(2, 0, 3, LOAN)
    hand.write((2, 0, 3, 0), **IN_SLOT)
    assert hand.pages.nonzero()[0].tolist() == [0, 1, 2]


def test_a_connection_cannot_fill_the_grant_of_another():
    with closing(ByHand("shared-slots")) as hand:
        hand.connect(1)
        hand.grant(1, 100, 50, LOAN)
        hand.write((1, 0, 50, 0), connection=1, **IN_SLOT)
        assert (hand.stored, hand.events) == ([], [])


@pytest.mark.parametrize("sent", [0, 20], ids=["after its signal", "halfway"])
def test_a_grant_that_is_stopped_takes_no_more_of_a_write(tcp, sent):
    tcp.grant(1, 100, 50)
    packet = tcp.packet([(1, 0, 50, 0)])
    tcp.send(packet[: sent - 50])
    tcp.order(StopJob(1))
    assert tcp.ended == {1: 0}
    tcp.grant(2, 0, 1)
    tcp.send(packet[sent - 50 :] + tcp.packet([(2, 0, 1, 0)]))
    assert (tcp.stored, tcp.broken) == ([0, *range(100, 100 + sent)], None)


def test_a_violation_spares_what_was_placed_before_it(tcp):
    for number in 1, 2, 3:
        tcp.grant(number, 10 * number, 10)
    tcp.send(b"".join(tcp.packet([(number, 0, 10 + (number == 2), 0)]) for number in (1, 2, 3)))
    assert (tcp.stored, tcp.ended) == (list(range(10, 20)), {1: 10, 2: 0, 3: 0})


def test_a_grant_that_cannot_be_described_ends_alone_and_says_why(hand):
    hand.order(StartRead(0, 1, 0, 50, lambda: 1 / 0, LOAN))
    hand.grant(2, 0, 1, LOAN)
    hand.write((1, 0, 50, 0), (2, 0, 1, 64), **IN_SLOT)
    assert hand.events == [JobEnded(1, 0, "ZeroDivisionError: division by zero"), JobEnded(2, 1)]
    assert hand.pages.nonzero()[0].tolist() == [0]


def test_a_sender_that_hangs_up_ends_its_jobs_at_what_was_placed(hand):
    hand.grant(1, 100, 50, LOAN)
    hand.write((1, 0, 20, 0), **IN_SLOT)
    hand.hang_up()
    assert (hand.ended, hand.broken.violation) == ({1: 20}, False)
