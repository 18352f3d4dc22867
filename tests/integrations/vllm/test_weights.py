"""KV never crosses a change of weights, and moves again once both sides have had the same one."""

import time

import pytest

from tests.integrations.vllm.servers import (
    BLOCK,
    CLAIM_TIMEOUT,
    Server,
    connector,
    in_background,
    route,
    running,
    tiny_model,
)
from tests.support.inference import new_prompt, same, until

TOKENS = 3 * BLOCK + 5


@pytest.fixture(scope="module")
def tuned(logs):
    """It has no connector, and gives the right answers after an update."""
    with running(Server(logs / "tuned", model=tiny_model(seed=1))) as (server,):
        yield server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def engines(logs, store):
    with running(
        Server(logs / "updated-prefill", connector(stores=[str(store)])),
        Server(logs / "updated-decode", connector("recompute")),
        Server(logs / "updated-tp2", connector("recompute"), "-tp", 2),
    ) as servers:
        yield servers


@pytest.fixture
def servers(engines):
    """Each test starts with the checkpoint's weights, which must then count as unchanged."""
    yield engines
    for server in engines:
        update_paused(server, tiny_model())


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def update_paused(server, model, method="reload_from"):
    post(server, "/pause")
    server.call(method, str(model))
    post(server, "/resume")


def forget_local_cache(server):
    until(lambda: post(server, "/reset_prefix_cache")["success"])


def stored(server, store, prompt):
    """Publish a prompt, and show that the store then serves it."""
    before = sum(1 for _ in store.rglob("*"))
    server.complete(prompt)
    until(lambda: sum(1 for _ in store.rglob("*")) > before)

    def hits():
        forget_local_cache(server)
        loaded = server.loaded
        server.complete(prompt)
        return server.loaded - loaded == 3 * BLOCK

    until(hits)
    forget_local_cache(server)


UPDATES = {
    "paused": update_paused,
    "paused, behind vLLM's back": lambda server, model: update_paused(server, model, "write_from"),
    "reloaded while serving": lambda server, model: server.call("reload_from", str(model)),
    "loaded by an extension": lambda server, model: server.call("load_from", str(model)),
}


@pytest.mark.every_release
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_store_serves_each_set_of_weights_its_own_entries(servers, store, single, tuned, update):
    server, prompt = servers[0], new_prompt(TOKENS)
    stored(server, store, prompt)
    update(server, tuned.model)
    assert server.complete(prompt) == same(tuned.complete(prompt)) != single.complete(prompt)

    stored(server, store, other := new_prompt(TOKENS))
    assert server.complete(other) == same(tuned.complete(other))

    update_paused(server, single.model)
    with server.loading(3 * BLOCK):
        assert server.complete(prompt) == same(single.complete(prompt))
    with server.loading(0):
        assert server.complete(other) == same(single.complete(other))


def test_decode_computes_until_it_has_had_prefills_update(servers, single, tuned):
    prefill, decode, _ = servers
    update_paused(prefill, tuned.model)
    with decode.loading(0):
        assert route(prefill, decode, prompt := new_prompt(TOKENS)) == same(single.complete(prompt))
    assert "its ticket is for other weights" in decode.log.read_text()

    update_paused(decode, tuned.model)
    with decode.loading(TOKENS - 1):
        assert route(prefill, decode, prompt) == same(tuned.complete(prompt))


def test_an_offer_from_before_an_update_is_not_served(servers, tuned):
    prefill, decode, _ = servers
    expiries, params = prefill.expiries, prefill.prefill(prompt := new_prompt(TOKENS))
    for server in prefill, decode:
        server.call("reload_from", str(tuned.model))
    until(prefill.is_empty)
    assert prefill.expiries == expiries
    assert decode.complete(prompt, params) == same(tuned.complete(prompt))


@pytest.mark.parametrize("query", ["reset_external", "reset_running_requests"])
def test_a_reset_withdraws_offers_and_succeeds_at_once(servers, single, query):
    prefill, decode, _ = servers
    expiries, failures = prefill.expiries, len(decode.failures)
    params = prefill.prefill(prompt := new_prompt(TOKENS))
    assert post(prefill, f"/reset_prefix_cache?{query}=true")["success"]
    assert decode.complete(prompt, params) == same(single.complete(prompt))
    assert (prefill.expiries, len(decode.failures)) == (expiries, failures + 1)


@pytest.mark.parametrize(
    "around",
    [(), ("/sleep?level=0", "/wake_up"), ("/pause?clear_cache=false", "/resume")],
    ids=["serving", "level 0", "paused"],
)
def test_blocks_that_old_weights_left_in_the_local_cache_are_never_sent(servers, tuned, around):
    prefill, decode, _ = servers
    prefill.complete(prompt := new_prompt(TOKENS))
    for path in around[:1]:
        post(prefill, path)
    prefill.call("reload_from", str(tuned.model))  # with no reset, so vLLM keeps its prefix cache
    for path in around[1:]:
        post(prefill, path)
    update_paused(decode, tuned.model)
    with decode.loading(TOKENS - 1):
        assert route(prefill, decode, prompt) == same(tuned.complete(prompt))


def test_unequal_splits_agree_by_the_weight_version(servers, tuned):
    prefill, _, decode = servers

    def check(tokens, right):
        with decode.loading(tokens):
            answer = route(prefill, decode, prompt := new_prompt(TOKENS))
        assert answer == same(right.complete(prompt))

    for server in prefill, decode:
        update_paused(server, tuned.model)
    check(0, tuned)
    for server in prefill, decode:
        post(server, "/update_weight_version", new_version="step 1")
    check(TOKENS - 1, tuned)
    update_paused(prefill, tiny_model(seed=2))  # the version that it keeps no longer names these
    check(0, tuned)


def test_a_version_names_the_weights_of_its_time_and_not_the_next(servers, tuned):
    prefill, _, decode = servers
    for server in prefill, decode:
        update_paused(server, tuned.model)
        post(server, "/update_weight_version", new_version="step 2")
    update_paused(prefill, tiny_model(seed=2))  # it has served no request since its version
    with decode.loading(0):
        assert route(prefill, decode, prompt := new_prompt(TOKENS)) == same(tuned.complete(prompt))


def test_prefill_pauses_although_a_paused_decode_keeps_its_offer_open(servers, tuned):
    prefill, decode, _ = servers
    post(decode, "/pause?mode=keep")
    params = prefill.prefill(prompt := new_prompt(TOKENS))
    answer = in_background(decode.complete, prompt, params)
    until(lambda: decode.metric("num_requests_waiting"))
    time.sleep(CLAIM_TIMEOUT + 2)
    assert not prefill.is_empty()
    for server in prefill, decode:
        post(server, "/pause?mode=keep")
        server.call("reload_from", str(tuned.model))
    for server in prefill, decode:
        post(server, "/resume")
    assert answer.result() == same(tuned.complete(prompt))
