"""Requests that go well. Each answer is compared with that of a server with no connector."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.vllm.servers import (
    BLOCK,
    CLAIM_TIMEOUT,
    REAL_MODEL,
    body,
    connector,
    in_background,
)
from tests.support.inference import new_prompt, same, until
from tests.support.tiny_models import text_of

CHAT = {"max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}


def choices_of(endpoint, path, request):
    """Return the one choice of a response, or that of each of its events."""
    response = endpoint.http.post(path, json=request)
    assert response.is_success, response.text
    if not request["stream"]:
        return response.json()["choices"]
    *events, end = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert end == "[DONE]"
    return [choice for event in events for choice in json.loads(event)["choices"]]


def chat(endpoint, messages, stream=False):
    request = CHAT | {"messages": messages, "stream": stream}
    choices = choices_of(endpoint, "/v1/chat/completions", request)
    tokens = [
        token for each in choices if each["logprobs"] for token in each["logprobs"]["content"]
    ]
    assert len(tokens) == CHAT["max_tokens"]
    return [([each["token"] for each in tokens], [each["logprob"] for each in tokens])]


@pytest.mark.every_release
@pytest.mark.parametrize("name", ["decode", "tp2"])
def test_concurrent_requests(single, prefill, router_for, name, request):
    router = router_for(prefill, request.getfixturevalue(name))
    prompts = [new_prompt(n) for n in (1, 2, 31, 32, 33, 64, 65, 100, 199, 201, 333, 450, 1000)]
    with (
        router.decode.loading(sum(len(each) - 1 for each in prompts)),
        ThreadPoolExecutor(13) as pool,
    ):
        answers = list(pool.map(router.complete, prompts))
    assert answers == [same(single.complete(prompt)) for prompt in prompts]


def test_many_more_requests_than_either_cache_holds(single, prefill, decode, router):
    prompts, expiries = [new_prompt(300) for _ in range(40)], prefill.expiries
    with decode.loading(40 * 299), ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda prompt: router.complete(prompt, max_tokens=3)[0], prompts))
    assert answers == same(single.complete(prompts, max_tokens=3))
    assert prefill.expiries == expiries


@pytest.mark.every_release
def test_a_streamed_completion_of_text(single, decode, router):
    text = text_of(new_prompt(120))
    with decode.loading(119):
        choices = choices_of(router, "/v1/completions", body(text, stream=True))
    tokens = [token for each in choices for token in each["token_ids"]]
    logprobs = [value for each in choices for value in each["logprobs"]["token_logprobs"]]
    assert [(tokens, logprobs)] == same(single.complete(text))


@pytest.mark.every_release
@pytest.mark.parametrize("stream", [False, True])
def test_two_turns_of_a_chat(single, decode, router, stream):
    def turn(role, tokens):
        return {"role": role, "content": text_of(new_prompt(tokens))}

    messages = [turn("user", 100)]  # the template adds a token for each role
    with decode.loading(101):
        assert chat(router, messages, stream) == same(chat(single, messages))
    messages += turn("assistant", 10), turn("user", 50)
    with decode.loading(163 - 3 * BLOCK):
        assert chat(router, messages, stream) == same(chat(single, messages))


def test_a_real_model(start, router_for):
    single, prefill, decode = (
        start(name, transfer, model=REAL_MODEL, blocks=40)
        for name, transfer in [("single", None), ("prefill", connector()), ("decode", connector())]
    )
    text = "The quick brown fox jumps over the lazy dog." * 25
    with decode.loading(249):
        assert router_for(prefill, decode).complete(text) == same(single.complete(text))


@pytest.mark.every_release
def test_decode_loads_only_what_its_prefix_cache_lacks(single, prefill, decode, router):
    head, expiries = new_prompt(3 * BLOCK), prefill.expiries
    router.complete([*head, 5])
    for tail in [6], new_prompt(50):
        with decode.loading(len(tail) - 1):
            assert router.complete(head + tail) == same(single.complete(head + tail))
    until(prefill.is_empty)
    assert prefill.expiries == expiries


def test_prefill_sends_what_was_in_its_prefix_cache(single, prefill, decode, router):
    prompt, hits = new_prompt(200), prefill.metric("prefix_cache_hits_total")
    prefill.complete(prompt, max_tokens=1)
    with decode.loading(199):
        assert router.complete(prompt) == same(single.complete(prompt))
    assert prefill.metric("prefix_cache_hits_total") - hits == 6 * BLOCK


@pytest.mark.parametrize("n_at_prefill", [1, 3])
def test_samples_share_one_transfer(single, prefill, decode, router, n_at_prefill):
    """vllm-router passes `n` on to prefill, and other routers may not."""
    prompt, options = new_prompt(100), {"n": 3, "temperature": 0.8, "seed": 1}
    expiries = prefill.expiries
    with decode.loading(99):
        if n_at_prefill == 1:
            answer = decode.complete(prompt, prefill.prefill(prompt), **options)
        else:
            answer = router.complete(prompt, **options)
    assert answer == same(single.complete(prompt, **options))
    assert len({tuple(tokens) for tokens, _ in answer}) == 3
    until(prefill.is_empty)
    assert prefill.expiries == expiries


def test_of_several_prompts_only_the_tickets_own_is_loaded(single, prefill, decode, router):
    prompts, expiries = [new_prompt(70), new_prompt(70), new_prompt(90)], prefill.expiries
    with decode.loading(69):
        assert router.complete(prompts) == same(single.complete(prompts))
    until(prefill.is_empty)
    assert prefill.expiries == expiries


def test_a_preempted_request_resumes(single, decode, router):
    """Four prompts fit in decode's cache, but not with their answers."""
    prompts, before = [new_prompt(400) for _ in range(4)], decode.metric("num_preemptions_total")
    with decode.loading(4 * 399), ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda each: router.complete(each, max_tokens=90)[0], prompts))
    assert answers == same(single.complete(prompts, max_tokens=90))
    assert decode.metric("num_preemptions_total") > before


def test_an_offer_outlasts_its_claim_timeout_in_decodes_queue(single, prefill, decode, router):
    prompt, loaded = new_prompt(80), decode.loaded
    with decode.loading(79):
        with decode.busy() as waiting:
            answer = in_background(router.complete, prompt)
            until(waiting)
            time.sleep(CLAIM_TIMEOUT + 3)
            assert (decode.loaded, prefill.is_empty()) == (loaded, False)
        assert answer.result() == same(single.complete(prompt))
