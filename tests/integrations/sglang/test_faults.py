"""Requests that are aborted or late, and servers that freeze or die.

The writes go over NIXL straight into decode's pages, where a late one would do harm.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.sglang.by_hand import Request, stalled
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import CHUNK, OVER_NIXL, ROLES, Server, running, serving
from tests.support.inference import new_prompt, same, until

# By itself, SGLang would free the pages of a failed request after these many seconds.
HASTY = {
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "0.001",
    "SGLANG_DISAGGREGATION_PREFILL_RELEASE_DRAIN_TIMEOUT": "0.001",
}
ENVIRONMENT = OVER_NIXL | HASTY | {"AKV_PEER_TIMEOUT": "15"}

either_side = pytest.mark.parametrize("role", ROLES)


@pytest.fixture(scope="module")
def shared(logs, model):
    with serving(logs, model, environment=ENVIRONMENT, gated=True) as pair:
        yield pair


@pytest.fixture
def pair(shared, single):
    """After each test, every page has come back, and the very next request gets its answer."""
    yield shared
    try:
        shared.prefill.ask(Rank.open_gate)
        until(shared.is_empty)
        prompt = new_prompt(100)
        assert shared.complete(prompt) == same(single.complete(prompt))
    except BaseException:
        for server in shared.prefill, shared.decode:  # or the later tests would fail too
            server.restart()
        raise


def sides(pair, role):
    """Return the server that has this role, and then the other."""
    return (pair.prefill, pair.decode) if role == "prefill" else (pair.decode, pair.prefill)


def pause():
    """For a test that something does not happen. A slow machine cannot make that one fail."""
    time.sleep(2)


@either_side
def test_a_request_waits_for_a_late_server_while_others_pass(pair, single, role):
    late, early = sides(pair, role)
    sent = Request(pair.prefill, new_prompt(150)).send(early)
    until(lambda: not early.is_empty())
    for _ in range(3):
        prompt = new_prompt(150)
        assert pair.router.complete(prompt) == same(single.complete(prompt))
    with pair.carrying():
        assert sent.send(late).answer(pair.decode) == same(single.complete(sent.prompt))


@either_side
def test_a_request_is_aborted_before_the_other_server_has_it(pair, role):
    server, _ = sides(pair, role)
    sent = Request(pair.prefill, new_prompt(150)).send(server)
    until(lambda: not server.is_empty())
    sent.abort(server)
    assert sent.failure(server)


@either_side
def test_a_request_that_reaches_only_one_server_ends_at_sglangs_timeout(tmp_path, model, role):
    timeouts = {f"SGLANG_DISAGGREGATION_{name}_TIMEOUT": "2" for name in ("BOOTSTRAP", "WAITING")}
    with serving(tmp_path, model, environment=timeouts) as pair:
        server, _ = sides(pair, role)
        assert Request(pair.prefill, new_prompt(150)).send(server).failure(server, seconds=50)
        until(pair.is_empty)


@either_side
def test_an_abort_between_two_chunks_fails_the_request_on_both_servers(pair, role):
    prefill, decode, _ = pair
    server, _ = sides(pair, role)
    decode.wipe()
    with prefill.stopping_after(2):
        sent = Request(prefill, new_prompt(30 * CHUNK)).send(prefill, decode)
        until(lambda: decode.ask(Rank.written_tokens) >= [CHUNK])
        sent.abort(server)
        if server is decode:  # it does not need prefill's scheduler for this
            until(decode.is_empty)
    assert sent.failure(prefill)
    assert sent.failure(decode)


@either_side
def test_an_abort_during_a_write_that_never_ends_frees_the_pages_of_both(pair, role):
    pair.decode.wipe()
    sent = stalled(pair.prefill, pair.decode)
    sent.abort(sides(pair, role)[0])
    assert sent.failure(pair.prefill)
    assert sent.failure(pair.decode)
    until(pair.is_empty)
    pair.prefill.ask(Rank.open_gate)
    pause()
    assert pair.decode.ask(Rank.is_blank) == [True]


def test_a_request_is_aborted_while_decode_generates(pair):
    prefill, decode, _ = pair
    with pair.carrying():
        with decode.stopping_after(3):
            sent = Request(prefill, new_prompt(40), tokens=2000).send(prefill, decode)
            until(decode.is_held)
            until(prefill.is_empty)
            sent.abort(decode)
        assert sent.failure(decode)


def test_a_client_hangs_up_on_the_router_during_a_write(pair):
    pair.prefill.ask(Rank.shut_gate)
    with pair.router.abandoned(new_prompt(50)):
        until(lambda: all(pair.prefill.ask(Rank.has_stalled_write)))
    until(pair.is_empty, seconds=120)  # with the gate still shut


def test_aborts_under_load_harm_no_other_request(pair, single):
    def run(number):
        sent = requests[number].send(pair.prefill, pair.decode)
        if number % 2:
            time.sleep(number / 100)  # so that the aborts meet every stage
            while not (sent.has_ended(pair.prefill) and sent.has_ended(pair.decode)):
                for server in sides(pair, ROLES[number // 2 % 2]):
                    sent.abort(server)
                time.sleep(0.2)
        return sent.failure(pair.decode)

    requests = [Request(pair.prefill, new_prompt(20 + 7 * number)) for number in range(48)]
    with pair.carrying(), ThreadPoolExecutor(12) as clients:
        failures = list(clients.map(run, range(len(requests))))
    assert not any(failures[::2])
    assert any(failures)
    whole = [sent for sent, failure in zip(requests, failures, strict=True) if not failure]
    answers = [answer for sent in whole for answer in sent.answer(pair.decode)]
    assert answers == same(single.complete([sent.prompt for sent in whole]))


@either_side
@pytest.mark.parametrize(("tp", "chunks"), [(1, 1), (1, 30), (2, 1)])
def test_pages_return_on_their_release_and_not_at_sglangs_deadline(
    tmp_path, model, role, tp, chunks
):
    """akv is told to wait for the write, where by default it would revoke it after a second."""
    patient = OVER_NIXL | HASTY | {"AKV_FENCE_TIMEOUT": "600"}
    with serving(tmp_path, model, tp=tp, environment=patient, gated=True) as pair:
        prefill, decode, _ = pair
        with prefill.stopping_after(2):  # a long prompt is then aborted in mid-prefill
            sent = stalled(prefill, decode, chunks * CHUNK)
            sent.abort(sides(pair, role)[0])
        until(lambda: decode.outcomes("receive").total() and prefill.outcomes("send").total())
        for rank in range(tp):  # the last rank's write alone keeps the pages of all
            pause()
            for server in prefill, decode:
                assert server.ask(Rank.leased_pages)[-1]
                assert server.ask(Rank.used_tokens)[-1] >= CHUNK
            assert min(decode.ask(Rank.used_tokens)) >= len(sent.prompt)
            prefill.ask_rank(rank, Rank.open_gate)
        until(pair.is_empty)
        assert sent.failure(decode)


@either_side
def test_a_request_outlasts_a_short_freeze(pair, single, role):
    with pair.carrying():
        sent = stalled(pair.prefill, pair.decode)
        with sides(pair, role)[0].frozen():
            pause()
        pair.prefill.ask(Rank.open_gate)
        assert sent.answer(pair.decode) == same(single.complete(sent.prompt))


@pytest.mark.parametrize("aborted", [True, False])
def test_decode_gets_its_pages_back_from_a_frozen_prefill(pair, aborted):
    prefill, decode, _ = pair
    decode.wipe()
    prefill.ask(Rank.freeze_at_next_write)
    sent = Request(prefill, new_prompt(50)).send(prefill, decode)
    try:
        until(prefill.has_frozen)
        prefill.signal(signal.SIGSTOP)
        assert decode.ask(Rank.leased_pages) > [0]
        if aborted:
            sent.abort(decode)
        assert sent.failure(decode)
        until(decode.is_empty)
    finally:
        prefill.signal(signal.SIGCONT)
    assert sent.failure(prefill)
    until(prefill.is_empty)
    pause()
    assert decode.ask(Rank.is_blank) == [True], "the late write has landed"


@pytest.mark.parametrize("aborted", [True, False])
def test_prefill_serves_others_and_gets_its_pages_back_from_a_frozen_decode(
    pair, tmp_path, model, single, aborted
):
    prefill, decode, _ = pair
    with running(Server(tmp_path / "other.log", model, "decode", environment=OVER_NIXL)) as [other]:
        sent = stalled(prefill, decode)
        with decode.frozen():
            prefill.ask(Rank.open_gate)
            if aborted:
                sent.abort(prefill)
            second = Request(prefill, new_prompt(150)).send(prefill, other)
            assert second.answer(other) == same(single.complete(second.prompt))
            assert other.outcomes("receive") == {"ok": 1}
            assert sent.failure(prefill)
            until(prefill.is_empty)
        until(other.is_empty)
    # The whole write may have been waiting in a socket.
    assert sent.failure(decode) or sent.answer(decode) == same(single.complete(sent.prompt))


@either_side
def test_a_server_is_killed_during_a_write_and_restarted(pair, role):
    victim, survivor = sides(pair, role)
    sent = stalled(pair.prefill, pair.decode)
    victim.kill()
    assert sent.failure(survivor)
    until(survivor.is_empty)
    victim.restart()


@either_side
def test_a_server_is_killed_between_two_chunks_and_restarted(pair, role):
    prefill, decode, _ = pair
    victim, survivor = sides(pair, role)
    decode.wipe()
    with prefill.stopping_after(2):
        sent = Request(prefill, new_prompt(6 * CHUNK)).send(prefill, decode)
        until(lambda: decode.ask(Rank.written_tokens) >= [CHUNK])
        victim.restart()
    assert sent.failure(survivor)


@either_side
def test_the_first_request_after_an_idle_server_has_restarted_succeeds(pair, single, role):
    pair.complete(prompt := new_prompt(100))
    server, _ = sides(pair, role)
    server.kill()
    time.sleep(3)  # decode relies on a restart not being as quick as a fork
    server.restart()
    assert pair.complete(prompt) == same(single.complete(prompt))
