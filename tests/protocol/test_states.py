"""What the state tables promise, checked on the tables alone."""

import itertools

import pytest

from akv.protocol import states
from akv.protocol.states import (
    GATEWAY,
    GRANT,
    PAGES,
    WRITE,
    GatewayEvent,
    GatewayState,
    GrantEvent,
    GrantState,
    PagesEvent,
    PagesState,
    WriteEvent,
    WriteState,
)
from tests.docs import diagrams

WRITER_PROOFS = GrantEvent.WRITER_REPORTED, GrantEvent.INLET_CLOSED, GrantEvent.CUT_OFF


def reachable(table, start, without=()):
    found, fresh = set(), {start}
    while fresh:
        found |= fresh
        rows = (table[state].items() for state in fresh)
        fresh = {after for row in rows for event, after in row if event not in without} - found
    return found


def test_pages_that_have_an_accessor_are_released_only_after_the_last_one_has_ended():
    assert PagesState.RELEASED in reachable(PAGES, PagesState.IN_USE)
    without = [PagesEvent.LAST_ACCESSOR_ENDED]
    assert PagesState.RELEASED not in reachable(PAGES, PagesState.IN_USE, without)


def test_pages_get_no_new_accessor_once_their_transfer_is_over():
    after = {row[PagesEvent.CLOSED] for row in PAGES.values() if PagesEvent.CLOSED in row}
    later = set().union(*(reachable(PAGES, state) for state in after))
    assert later == {PagesState.QUARANTINED, PagesState.RELEASED}
    assert not any(PagesEvent.ACCESSOR_ADDED in PAGES[state] for state in later)


def test_a_grant_gives_its_slots_back_only_after_both_proofs():
    assert reachable(GRANT, GrantState.OPEN, WRITER_PROOFS) == {
        GrantState.OPEN,
        GrantState.AWAITING_WRITER,
        GrantState.SLOTS_ONLY,
    }
    assert reachable(GRANT, GrantState.OPEN, [GrantEvent.COPY_ENDED]) == {
        GrantState.OPEN,
        GrantState.AWAITING_COPY,
    }


def test_a_started_write_ends_only_on_the_word_of_the_copy_engine_or_the_transport():
    evidence = WriteEvent.ALL_WRITTEN, WriteEvent.COPY_STOPPED, WriteEvent.OUTLET_CLOSED
    assert reachable(WRITE, WriteState.STARTED, [*evidence, WriteEvent.GATHERS_ENDED]) == {
        WriteState.STARTED,
        WriteState.STOPPING,
    }
    assert reachable(WRITE, WriteState.SLOTS_ONLY, evidence) == {WriteState.SLOTS_ONLY}


def test_a_checksum_holds_its_pages_until_it_ends():
    assert list(GRANT[GrantState.CHECKING]) == [GrantEvent.CHECKSUM_ENDED]
    assert list(WRITE[WriteState.CHECKING]) == [WriteEvent.CHECKSUM_ENDED]


def test_a_gateway_that_has_opened_is_gone_only_when_the_transport_has_closed_it():
    assert GatewayState.GONE not in reachable(GATEWAY, GatewayState.OPEN, [GatewayEvent.CLOSED])


@pytest.mark.parametrize("name", diagrams.TABLES)
def test_each_listed_event_moves_a_machine_and_every_other_raises_and_changes_nothing(name):
    table = diagrams.TABLES[name]
    first = states.Machine(table).state
    assert reachable(table, first) == set(type(first))
    for state, event in itertools.product(table, type(next(iter(table[first])))):
        machine = states.Machine(table)
        machine.state = state
        if event in table[state]:
            machine.fire(event)
        else:
            with pytest.raises(states.IllegalEventError):
                machine.fire(event)
        assert machine.state is table[state].get(event, state)


def test_the_docs_show_every_table_as_it_is_now():
    texts = [page.read_text() for page in diagrams.PAGES]
    assert texts == list(map(diagrams.updated, texts)), "run `make docs`"
    shown = [name for text in texts for _, name, _ in diagrams.MARKED.findall(text)]
    assert sorted(shown) == sorted(diagrams.TABLES)
