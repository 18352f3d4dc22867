import json

import msgspec
import numpy as np
import pytest

import akv

SOURCE = "tcp://127.0.0.1:5600"
ERRORS = [kind for name in akv.__all__ if name.endswith("Error") for kind in [getattr(akv, name)]]


@pytest.mark.parametrize("source", [SOURCE, f"{SOURCE}#ab12", ["tcp://[::1]:1", "tcp://a-0.svc:2"]])
def test_a_ticket_survives_json(source):
    ticket = akv.Ticket("r\n☃", source=source, tokens=np.int64(5), content="c", attempt=2)
    assert akv.Ticket.from_dict(json.loads(json.dumps(ticket.to_dict()))) == ticket
    assert msgspec.json.decode(msgspec.json.encode(ticket), type=akv.Ticket) == ticket
    assert "\n" not in str(ticket)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": ""}, "key"),
        ({"key": "x" * 513}, "512"),
        ({"key": "\ud800"}, "Unicode"),
        ({"content": b"hash"}, "content"),
        ({"tokens": -1}, "tokens"),
        ({"tokens": True}, "tokens"),
        ({"attempt": 2**40}, "attempt"),
        ({"source": []}, "sources"),
        ({"source": [SOURCE, SOURCE]}, "twice"),
    ],
)
def test_a_malformed_ticket_is_refused(fields, cause):
    with pytest.raises(akv.TicketError, match=cause):
        akv.Ticket(**{"key": "r", "source": SOURCE, "tokens": 1} | fields)


@pytest.mark.parametrize(
    "source",
    [
        "127.0.0.1:1",
        "tcp://h",
        "tcp://h:70000",
        "tcp://h:0",
        "ipc://x",
        "tcp://a;b:1",
        f"{SOURCE}\n",
        5,
    ],
)
def test_a_malformed_source_is_refused(source):
    with pytest.raises(akv.AddressError):
        akv.Ticket("r", source=source, tokens=1)


def test_fields_that_a_later_release_adds_to_a_ticket_are_ignored():
    ticket = akv.Ticket("r", source=SOURCE, tokens=1)
    assert akv.Ticket.from_dict(ticket.to_dict() | {"priority": {"class": [1]}}) == ticket


def test_data_that_is_no_ticket_names_the_field():
    with pytest.raises(akv.TicketError, match="tokens"):
        akv.Ticket.from_dict({"key": "r", "source": SOURCE, "tokens": "many"})


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_survives_json_with_its_advice(kind):
    data = json.loads(json.dumps(kind("why").to_dict()))
    error = akv.AkvError.from_dict(data)
    assert (type(error), str(error)) == (kind, "why")
    assert data["retry"] == error.retry in ("same_ticket", "prefill_again", "give_up")


def test_an_error_from_a_later_version_keeps_its_advice():
    data = {"error": "NewError", "message": "why", "retry": "same_ticket"}
    assert akv.AkvError.from_dict(data).retry == "same_ticket"
    assert akv.AkvError.from_dict(data | {"retry": "new advice"}).retry == "give_up"
    with pytest.raises(akv.ConfigError, match="needs 'error'"):
        akv.AkvError.from_dict({"detail": "Not Found"})
