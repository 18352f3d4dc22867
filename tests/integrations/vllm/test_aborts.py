"""A request ends early, at each stage of its way. Its blocks return without any timeout."""

from contextlib import ExitStack

import pytest

from tests.integrations.vllm.servers import body, connector
from tests.support.inference import new_prompt, same, until

pytestmark = pytest.mark.every_release


@pytest.fixture(autouse=True)
def nothing_expires(prefill):
    expiries = prefill.expiries
    yield
    until(prefill.is_empty)
    assert prefill.expiries == expiries


def test_a_client_leaves_prefills_queue(prefill, decode, router):
    with decode.loading(0), prefill.busy() as waiting:
        with router.abandoned(new_prompt(80)):
            until(waiting)
        until(lambda: not waiting())


def test_a_client_leaves_during_prefill(single, start, decode, router_for):
    prefill = start("prefill", connector(), "--max-num-batched-tokens", 4)
    router, prompt = router_for(prefill, decode), new_prompt(1000)
    finished = prefill.metric("generation_tokens_total")
    with router.abandoned(prompt):
        until(lambda: prefill.metric("kv_cache_usage_perc") > 2 / 128)
    until(prefill.is_empty)
    assert (prefill.metric("generation_tokens_total"), prefill.expiries) == (finished, 0)
    with decode.loading(99):
        assert router.complete(prompt[:100]) == same(single.complete(prompt[:100]))


def test_a_client_leaves_decodes_queue(prefill, decode, router):
    with decode.loading(0), decode.busy() as waiting:
        with router.abandoned(new_prompt(80)):
            until(waiting)
            assert not prefill.is_empty()
        until(prefill.is_empty)


def test_decode_rejects_the_request(decode, router):
    with decode.loading(0):
        assert router.post(new_prompt(80), max_tokens=5000).status_code == 400


@pytest.mark.parametrize("name", ["decode", "tp2"])
def test_a_client_leaves_during_the_load(prefill, router_for, name, request):
    decode = request.getfixturevalue(name)
    router, failures = router_for(prefill, decode), decode.failures
    with ExitStack() as frozen_prefill, ExitStack() as client:
        with decode.frozen():
            client.enter_context(router.abandoned(new_prompt(80)))
            until(decode.has_unread_request)
            frozen_prefill.enter_context(prefill.frozen())
        until(lambda: decode.metric("kv_cache_usage_perc"))
        client.close()
        until(decode.is_empty)
    assert decode.failures == failures


def test_a_client_leaves_while_decode_generates(single, decode, router):
    prompt, generated = new_prompt(100), decode.metric("generation_tokens_total")
    request = body(prompt, stream=True, max_tokens=900)
    with (
        decode.loading(99),
        router.http.stream("POST", "/v1/completions", json=request) as response,
    ):
        assert next(response.iter_lines()).startswith("data: ")
    until(decode.is_empty)
    assert decode.metric("generation_tokens_total") - generated < 900
    with decode.loading(3):  # the whole blocks that it loaded are still in its prefix cache
        assert router.complete(prompt) == same(single.complete(prompt))
