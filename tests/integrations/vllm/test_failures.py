"""One side is late, frozen, killed or restarted. A client gets the right answer or an error."""

import signal
import time
from contextlib import ExitStack

import pytest

from tests.integrations.vllm.servers import BLOCK, answer_of, connector, halfway, in_background
from tests.support.inference import new_prompt, same, until
from tests.support.workers import PATHS, name_of


@pytest.fixture
def routers(router_for, prefill, decode, tp2):
    """The first one's decode fails a request whose load fails, and the second's recomputes it."""
    return router_for(prefill, decode), router_for(prefill, tp2)


def hold_two(stack, routers):
    """Return two prompts, and their responses to come, which `stack` holds after prefill."""
    prompts = new_prompt(200), new_prompt(200)
    return prompts, [stack.enter_context(each) for each in map(halfway, routers, prompts)]


def assert_decode_failed(response):
    """The router's own errors have the same status, but are not JSON."""
    assert (response.status_code, response.json()["error"]["code"]) == (500, 500)


def assert_one_fails_and_one_is_recomputed(single, prompts, responses):
    assert_decode_failed(responses[0].result())
    assert answer_of(responses[1].result()) == same(single.complete(prompts[1]))


def assert_serves(single, *routers):
    for router in routers:
        prompt = new_prompt(100)
        with router.decode.loading(99):
            assert router.complete(prompt) == same(single.complete(prompt))


@pytest.mark.every_release
def test_a_late_decode(single, prefill, decode, tp2, routers):
    with ExitStack() as held:
        requests = hold_two(held, routers)
        until(prefill.is_empty)
        prefill.complete([new_prompt(1000) for _ in range(5)], max_tokens=1)  # all of its blocks
    assert_one_fails_and_one_is_recomputed(single, *requests)
    assert decode.failures[-1] == tp2.failures[-1] == "TicketExpiredError"
    assert_serves(single, *routers)


def test_a_frozen_prefill_hangs_no_request(single, prefill, decode, tp2, routers):
    with ExitStack() as frozen:
        with ExitStack() as held:
            requests = hold_two(held, routers)
            frozen.enter_context(prefill.frozen())
        assert_one_fails_and_one_is_recomputed(single, *requests)
        assert decode.failures[-1] == tp2.failures[-1] == "TransferTimeoutError"
        until(lambda: decode.is_empty() and tp2.is_empty())
    assert_serves(single, *routers)


def test_a_killed_prefill_hangs_no_request(single, prefill, decode, tp2, routers):
    with ExitStack() as down:
        with ExitStack() as held:
            requests = hold_two(held, routers)
            down.enter_context(prefill.down())
        assert_one_fails_and_one_is_recomputed(single, *requests)
        until(lambda: decode.is_empty() and tp2.is_empty())
    assert_serves(single, *routers)


def test_a_prefill_that_restarted_on_its_address_serves_no_old_ticket(single, prefill, routers):
    with ExitStack() as held:
        requests = hold_two(held, routers)
        with prefill.down():
            pass
    assert_one_fails_and_one_is_recomputed(single, *requests)
    assert_serves(single, *routers)


@pytest.fixture
def queued(prefill, decode, router):
    """The response to a request in decode's queue, and a function that lets the queue move."""
    with ExitStack() as busy:
        waiting = busy.enter_context(decode.busy())
        response = in_background(router.post, new_prompt(80))
        until(waiting)
        time.sleep(1)  # for decode to tell prefill that the request is queued
        yield response, busy.close


def test_a_frozen_decode_holds_no_block_on_prefill(single, prefill, decode, routers, queued):
    response, let_move = queued
    with decode.frozen():
        assert_serves(single, routers[1])
        assert not prefill.is_empty()
        until(prefill.is_empty)
    let_move()
    assert_decode_failed(response.result())
    assert_serves(single, routers[0])


def test_a_killed_decode_holds_no_block_on_prefill(single, prefill, decode, routers, queued):
    response, _ = queued
    assert not prefill.is_empty()
    with decode.down():
        assert response.result().is_server_error
        assert_serves(single, routers[1])
        until(prefill.is_empty)
    assert_serves(single, routers[0])


@pytest.mark.parametrize("path", ["local", "tcp"])
class TestInMidWrite:
    """Prefill stops between its first grant and the write, over shared slots or over NIXL."""

    @pytest.fixture
    def router(self, start, router_for, path):
        options = PATHS[path] | {"peer_timeout": 20}
        freezing = {"kv_connector_module_path": "tests.integrations.vllm.freezing"}
        prefill = start("prefill", connector(**options) | freezing)
        return router_for(prefill, start("decode", connector(**options), blocks=56))

    @pytest.fixture
    def prompt(self):
        return new_prompt(800)

    @pytest.fixture
    def response(self, router, prompt, path):
        response = in_background(router.post, prompt)
        line = f"freezing before a write over {name_of(path)}\n"
        until(lambda: line in router.prefill.log.read_text())
        return response

    def test_a_frozen_prefill_holds_no_block_and_spoils_none(self, single, router, response):
        """When it thaws, it goes on with a write whose grant has ended."""
        prefill, decode, others = router.prefill, router.decode, [new_prompt(800), new_prompt(800)]
        assert_decode_failed(response.result())
        assert decode.failures == ["TransferTimeoutError"]
        until(decode.is_empty)
        expected = same(single.complete(others))
        assert decode.complete(others) == expected  # they take nearly every block
        prefill.signal(signal.SIGCONT)
        until(prefill.is_empty)
        hits = decode.metric("prefix_cache_hits_total")
        assert decode.complete(others) == expected
        assert decode.metric("prefix_cache_hits_total") - hits == 2 * (800 - BLOCK)
        assert_serves(single, router)

    def test_a_killed_prefill_holds_no_block(self, router, response):
        router.prefill.kill()
        assert_decode_failed(response.result())
        until(router.decode.is_empty)

    def test_a_frozen_decode_holds_no_block(self, single, router, prompt, response):
        with router.decode.frozen():
            router.prefill.signal(signal.SIGCONT)
            until(router.prefill.is_empty)
        # It may find that all of the bytes arrived while it was frozen.
        if response.result().is_success:
            assert answer_of(response.result()) == same(single.complete(prompt))
        else:
            assert_decode_failed(response.result())
        assert_serves(single, router)

    def test_a_killed_decode_holds_no_block(self, single, router, response):
        with router.decode.down():
            assert response.result().is_server_error
            router.prefill.signal(signal.SIGCONT)
            until(router.prefill.is_empty)
        assert_serves(single, router)
