import itertools
import re
from pathlib import Path

import pytest

from akv.protocol import states

# Written out a second time on purpose: a move that is added to a table must be added here.
MOVES = {
    "TRANSFER": "OPEN>ENDED ENDED>RELEASED",
    "SESSION": "PROBING>OPEN PROBING>CLOSING OPEN>CLOSING CLOSING>CLOSED",
    "CLAIM": "QUEUED>WAITING QUEUED>CLOSED WAITING>QUEUED WAITING>OFFERED WAITING>CLOSED "
    "OFFERED>CLOSED",
    "GATEWAY": "OPENING>OPEN OPENING>GONE OPEN>RETIRING RETIRING>CLOSING CLOSING>GONE",
    "GRANT": "PUBLISHED>QUARANTINED PUBLISHED>CHECKING PUBLISHED>SETTLED QUARANTINED>CHECKING "
    "QUARANTINED>SETTLED CHECKING>SETTLED",
    "WRITE": "QUEUED>HASHING QUEUED>STARTED QUEUED>STOPPED HASHING>QUEUED STARTED>DONE "
    "STARTED>STOPPING STOPPING>DONE STOPPING>STOPPED STOPPING>REVOKED",
}
TABLES = {name: table for name, table in vars(states).items() if name.isupper()}


def machine_in(table, state):
    """Reach `state` by legal moves."""
    paths = {next(iter(table)): []}
    for _, here in itertools.product(table, table):
        for there in table[here] if here in paths else ():
            paths.setdefault(there, [*paths[here], there])
    machine = states.Machine(table)
    for step in paths[state]:
        machine.move(step)
    return machine


@pytest.mark.parametrize("name", TABLES)
def test_each_listed_move_happens_and_every_other_raises_and_changes_nothing(name):
    table = TABLES[name]
    for here, there in itertools.product(type(next(iter(table))), repeat=2):
        machine = machine_in(table, here)
        if f"{here.name}>{there.name}" in MOVES[name].split():
            machine.move(there)
            assert machine.state is there
        else:
            with pytest.raises(states.IllegalMoveError):
                machine.move(there)
            assert machine.state is here


def test_the_docs_show_the_same_tables():
    text = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    rows = re.findall(r"^\| ([a-z]+) \| ([a-z ]+) \| ([a-z ,]+) \|$", text, re.MULTILINE)
    shown = {(n, f"{here}>{there}") for n, here, theres in rows for there in theres.split(", ")}
    assert shown == {
        (name.lower(), move.lower().replace("_", " "))
        for name, moves in MOVES.items()
        for move in moves.split()
    }
