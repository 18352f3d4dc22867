"""The runtimes stop before vLLM unmaps its cache, start again after, and may fail by themselves."""

import socket

import pytest

from tests.integrations.vllm.servers import BLOCK, Server, connector, in_background, route, running
from tests.support.inference import new_prompt, same, until

TOKENS = 2 * BLOCK + 5


@pytest.fixture(scope="module")
def sleeper(logs):
    flags = "--enable-sleep-mode", "-tp", 2
    with running(Server(logs / "sleeper", connector("recompute"), *flags)) as (server,):
        yield server


def post(server, path):
    response = server.http.post(path)
    assert response.is_success, response.text


def listens(source):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(source.split("#")[0].split(":")[-1]))) == 0


def sends_and_receives(single, prefill, decode, server):
    """Return the sources of the ticket that `server` has made."""
    with server.loading(TOKENS - 1):
        assert route(prefill, server, prompt := new_prompt(TOKENS)) == same(single.complete(prompt))
    params = server.prefill(prompt := new_prompt(TOKENS))
    with decode.loading(TOKENS - 1):
        assert decode.complete(prompt, params) == same(single.complete(prompt))
    return params["akv_ticket"]["source"]


@pytest.mark.every_release
@pytest.mark.parametrize("query", ["", "?reset_connector=false"])
def test_sleep_stops_every_rank_and_waking_starts_new_runtimes(
    single, prefill, decode, sleeper, query
):
    before = sends_and_receives(single, prefill, decode, sleeper)
    assert all(map(listens, before))
    post(sleeper, f"/sleep{query}")
    assert not any(map(listens, before))
    post(sleeper, "/wake_up")
    assert not set(sends_and_receives(single, prefill, decode, sleeper)) & set(before)


def test_sleep_waits_for_an_offer_and_its_ticket_then_reaches_nothing(single, sleeper, tp2):
    params, failures = sleeper.prefill(prompt := new_prompt(TOKENS)), len(tp2.failures)
    post(sleeper, "/sleep")
    post(sleeper, "/wake_up")
    assert tp2.complete(prompt, params) == same(single.complete(prompt))
    assert len(tp2.failures) > failures


def test_a_wake_that_maps_nothing_registers_nothing(single, prefill, decode, sleeper):
    post(sleeper, "/sleep")
    post(sleeper, "/wake_up?tags=weights")
    post(sleeper, "/wake_up?tags=weights&tags=kv_cache")  # vLLM ignores this, as one is awake
    assert sleeper.call("has_runtime") == ["False", "False"]
    post(sleeper, "/wake_up?tags=kv_cache")
    sends_and_receives(single, prefill, decode, sleeper)


@pytest.mark.parametrize(("rank", "path"), [("1", "/resume"), ("1", "/wake_up"), ("0", "/wake_up")])
def test_all_ranks_restart_when_one_has_lent_its_cache(
    single, prefill, decode, sleeper, rank, path
):
    before = sends_and_receives(single, prefill, decode, sleeper)
    post(sleeper, "/pause")
    sleeper.call("lend_cache", rank)
    post(sleeper, path)
    assert not set(sends_and_receives(single, prefill, decode, sleeper)) & set(before)


def test_an_engine_that_starts_as_a_checkpoint_joins_when_it_is_restored(
    single, prefill, decode, tmp_path
):
    flags = "--enable-sleep-mode", "--checkpoint-prepare-on-startup"
    server = Server(tmp_path / "log", connector(stores=[str(tmp_path / "store")]), *flags)
    server.start()
    try:

        def prepared():
            assert server.alive, server.log.read_text()[-12000:]
            return listens(server.url) and server.http.get("/checkpoint/status").is_success

        until(prepared, 600)
        assert not (tmp_path / "store").exists()
        post(server, "/checkpoint/restore")
        server.wait()
        sends_and_receives(single, prefill, decode, server)
    finally:
        server.kill()


def test_requests_fail_when_the_runtime_does(prefill, start):
    decode = start("decode", connector(load_timeout=600))
    params = prefill.prefill(prompt := new_prompt(TOKENS))
    with prefill.frozen():
        response = in_background(decode.post, prompt, params)
        until(lambda: decode.loaded)
        decode.http.post("/collective_rpc", json={"method": "break_runtime"})
        assert response.result().status_code == 500
    until(lambda: not decode.alive)
    assert "akv's runtime has failed: RuntimeError('a planted fault')" in decode.log.read_text()
