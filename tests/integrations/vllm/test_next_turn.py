"""A later turn's prefill reads what decode has computed, as far as the two prompts agree."""

import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.servers import (
    Server,
    answer_of,
    connector,
    in_background,
    running,
    tiny_model,
)
from tests.support.inference import new_prompt, same, until

PROMPT, REPLY = 70, 140  # prefill's own cache keeps 64 tokens of the first turn


@pytest.fixture(scope="module")
def keeper(logs):
    """Its cache has room for 1,248 tokens."""
    with running(Server(logs / "keeper", connector(next_turn_timeout=600), blocks=40)) as (server,):
        yield server


def first_turn(prefill, decode, reply=REPLY):
    """Return the conversation so far, and the parameters for the next turn's prefill."""
    prompt = new_prompt(PROMPT)
    response = decode.post(prompt, prefill.prefill(prompt), max_tokens=reply)
    return prompt + answer_of(response)[0][0], response.json()["kv_transfer_params"]


def second_turn(prefill, decode, prompt, params):
    response = prefill.post(prompt, params, max_tokens=1)
    assert response.is_success, response.text
    return decode.complete(prompt, response.json()["kv_transfer_params"])


@pytest.mark.every_release
def test_prefill_loads_the_reply(single, prefill, decode, keeper):
    history, params = first_turn(prefill, keeper)
    prompt = history + new_prompt(20)
    with prefill.loading(PROMPT + REPLY - 1 - 64), decode.loading(len(prompt) - 1):
        assert second_turn(prefill, decode, prompt, params) == same(single.complete(prompt))


@pytest.mark.parametrize(("changed", "loaded"), [(200, 192 - 64), (100, 0), (3, 0)])
def test_only_what_the_prompts_share_is_loaded(single, prefill, decode, keeper, changed, loaded):
    history, params = first_turn(prefill, keeper)
    prompt = history + new_prompt(20)
    prompt[changed] = 9 if prompt[changed] == 8 else 8
    with prefill.loading(loaded):
        assert second_turn(prefill, decode, prompt, params) == same(single.complete(prompt))


def test_a_client_cannot_pass_one_reply_off_as_another(single, prefill, decode, keeper):
    (history, params), (_, other) = first_turn(prefill, keeper), first_turn(prefill, keeper)
    prompt = history + new_prompt(20)
    forged = other | {"akv_prefixes": params["akv_prefixes"]}
    with prefill.loading(0):
        assert second_turn(prefill, decode, prompt, forged) == same(single.complete(prompt))
    second_turn(prefill, decode, prompt, params)


def test_replies_give_way_to_requests_and_their_next_turn_computes(single, prefill, decode, keeper):
    history, params = first_turn(prefill, keeper)
    keeper.complete([new_prompt(600), new_prompt(600)])
    until(keeper.is_empty)
    prompt, loaded = history + new_prompt(20), prefill.loaded
    assert second_turn(prefill, decode, prompt, params) == same(single.complete(prompt))
    assert prefill.loaded > loaded  # it tried, and its policy for a failed load is "fail"


def test_a_pause_does_not_wait_for_the_next_turn_of_a_request_that_it_drains(prefill, keeper):
    params = prefill.prefill(prompt := new_prompt(PROMPT))
    answer = in_background(keeper.complete, prompt, params, max_tokens=400)
    until(lambda: keeper.metric("num_requests_running"))
    assert keeper.http.post("/pause?mode=wait", timeout=120).is_success
    assert keeper.http.post("/resume").is_success
    assert len(answer.result()[0][0]) == 400


def test_decode_keeps_a_state_that_prefill_has_stopped_at_a_block_for(start):
    model, flag = models.mamba(), "--enable-prefix-caching"
    single = start("single", model=model)
    prefill = start("prefill", connector(mamba_checkpoint_backoff=True), flag, model=model)
    decode = start("decode", connector(next_turn_timeout=20), flag, model=model)

    params = prefill.prefill(prompt := new_prompt(300))
    tokens = params["akv_ticket"]["tokens"]
    assert 150 < tokens < 299
    with decode.loading(tokens):
        response = decode.post(prompt, params, max_tokens=REPLY)
    assert answer_of(response) == same(single.complete(prompt, max_tokens=REPLY))

    hits = decode.metric("prefix_cache_hits_total")
    assert decode.complete(prompt) == same(single.complete(prompt))
    until(lambda: decode.metric("prefix_cache_hits_total") == hits + tokens)

    longer, loaded = prompt + answer_of(response)[0][0] + new_prompt(200), prefill.loaded
    params = response.json()["kv_transfer_params"]
    assert second_turn(prefill, decode, longer, params) == same(single.complete(longer))
    assert prefill.loaded - loaded >= REPLY - 1


def test_a_window_is_loaded_only_whole(start):
    model = tiny_model("mistral", sliding_window=48)
    single, prefill = start("single", model=model), start("prefill", connector(), model=model)
    decode = start("decode", connector(next_turn_timeout=20), model=model)
    history, params = first_turn(prefill, decode)
    prompt, loaded = history + new_prompt(20), prefill.loaded
    assert second_turn(prefill, decode, prompt, params) == same(single.complete(prompt))
    assert prefill.loaded - loaded >= REPLY - 1
