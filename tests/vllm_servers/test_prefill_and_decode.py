"""Each test compares with a server that has no connector, and must leave no block in use."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.vllm_servers.servers import (
    BLOCK,
    CLAIM_TIMEOUT,
    FOR_PREFILL,
    LOAD_TIMEOUT,
    Server,
    connector,
    free_port,
    new_prompt,
    route,
    running,
    same,
    until,
)

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with running(
        Server(logs / "single"),
        Server(logs / "prefill", connector(listen=f"tcp://127.0.0.1:{free_port()}")),
        Server(logs / "decode", connector("fail"), mebibytes=64),
        Server(logs / "tp2", connector("recompute"), "--tensor-parallel-size", "2", mebibytes=64),
    ) as servers:
        yield servers


@pytest.fixture(autouse=True)
def no_block_leaks(servers):
    yield
    for server in servers:
        until(server.is_empty)


@pytest.fixture
def single(servers):
    return servers[0]


@pytest.fixture
def prefill(servers):
    return servers[1]


@pytest.fixture
def decode(servers):
    """It fails a request whose load fails."""
    return servers[2]


@pytest.fixture
def tp2(servers):
    """It recomputes a request whose load fails."""
    return servers[3]


def expiries(prefill):
    return prefill.log.read_text().count("Send failed with TicketExpiredError")


@pytest.mark.parametrize("name", ["decode", "tp2"])
def test_output_equals_a_single_instances_under_concurrent_load(single, prefill, name, request):
    decode = request.getfixturevalue(name)
    prompts = [new_prompt(n) for n in (1, 2, 31, 32, 33, 64, 65, 100, 199, 201, 333, 450)]
    loaded, failures = decode.loaded, decode.failures
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: route(prefill, decode, prompt), prompts))
    assert answers == [same(single.complete(prompt)) for prompt in prompts]
    until(lambda: decode.loaded - loaded == sum(len(prompt) - 1 for prompt in prompts), 10)
    assert decode.failures == failures


def test_two_ranks_prefill_for_one(single, tp2, decode):
    prompt, loaded = new_prompt(150), decode.loaded
    assert route(tp2, decode, prompt) == same(single.complete(prompt))
    assert decode.loaded - loaded == 149


def test_decode_loads_only_what_its_prefix_cache_lacks(single, prefill, decode):
    head, expired = new_prompt(3 * BLOCK), expiries(prefill)
    route(prefill, decode, [*head, 5])
    for tail in [6], new_prompt(50):
        prompt, loaded = head + tail, decode.loaded
        assert route(prefill, decode, prompt) == same(single.complete(prompt))
        assert decode.loaded - loaded == len(tail) - 1
    until(prefill.is_empty)
    assert expiries(prefill) == expired


@pytest.mark.parametrize("n_at_prefill", [1, 3])
def test_samples_share_one_transfer(single, prefill, decode, n_at_prefill):
    prompt, options = new_prompt(100), {"n": 3, "temperature": 0.8, "seed": 1}
    loaded, expired = decode.loaded, expiries(prefill)
    params = prefill.prefill(prompt, **options | {"n": n_at_prefill})
    assert decode.complete(prompt, params, **options) == same(single.complete(prompt, **options))
    assert decode.loaded - loaded == 99
    until(prefill.is_empty)
    assert expiries(prefill) == expired


def test_of_several_prompts_only_the_tickets_own_is_loaded(single, prefill, decode):
    prompts, loaded = [new_prompt(70), new_prompt(70), new_prompt(90)], decode.loaded
    expired = expiries(prefill)
    assert route(prefill, decode, prompts) == same(single.complete(prompts))
    until(prefill.is_empty)
    assert (decode.loaded - loaded, expiries(prefill)) == (69, expired)


def test_a_ticket_serves_no_other_prompt_or_salt(single, prefill, decode):
    prompt, other, loaded = new_prompt(70), new_prompt(70), decode.loaded
    assert decode.complete(other, prefill.prefill(prompt)) == same(single.complete(other))
    salted = decode.complete(prompt, prefill.prefill(prompt), cache_salt="tenant")
    assert salted == same(single.complete(prompt))
    assert decode.loaded == loaded


def test_a_preempted_request_resumes(single, prefill, decode):
    prompts, before = [new_prompt(400) for _ in range(4)], decode.metric("num_preemptions_total")
    for prompt in prompts:  # so that all four reach decode together
        prefill.complete(prompt, max_tokens=1)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda each: route(prefill, decode, each, max_tokens=90)[0], prompts)
        assert list(answers) == same(single.complete(prompts, max_tokens=90))
    assert decode.metric("num_preemptions_total") > before


def test_an_offer_outlasts_its_claim_timeout_in_decodes_queue(single, prefill, decode):
    prompt, loaded = new_prompt(80), decode.loaded
    with ThreadPoolExecutor() as pool:
        with decode.abandoned([5], n=64, temperature=1, max_tokens=300):
            until(lambda: decode.metric("num_requests_waiting") > 50)
            answer = pool.submit(route, prefill, decode, prompt)
            until(lambda: prefill.metric("kv_cache_usage_perc"))
            time.sleep(CLAIM_TIMEOUT + 5)
            assert decode.loaded == loaded
        assert answer.result() == same(single.complete(prompt))
    assert decode.loaded - loaded == 79


def test_a_client_that_leaves_decodes_queue_frees_prefill_at_once(prefill, decode):
    prompt, expired = new_prompt(80), expiries(prefill)
    with decode.abandoned([5], n=16, temperature=1, max_tokens=300):
        until(lambda: decode.metric("num_requests_waiting") == 12)
        with decode.abandoned(prompt, prefill.prefill(prompt)):
            until(lambda: decode.metric("num_requests_waiting") == 13)
            assert not prefill.is_empty()
        until(prefill.is_empty)
    assert expiries(prefill) == expired


def test_a_request_that_decode_rejects_frees_prefill_at_once(prefill, decode):
    prompt, expired = new_prompt(80), expiries(prefill)
    assert decode.post(prompt, prefill.prefill(prompt), max_tokens=5000).status_code == 400
    until(prefill.is_empty)
    assert expiries(prefill) == expired


def test_a_client_may_leave_during_prefill(single, prefill, decode):
    prompt = new_prompt(1000)
    with prefill.abandoned(prompt, FOR_PREFILL, max_tokens=1):
        until(lambda: prefill.metric("num_requests_running"))
    until(prefill.is_empty)
    assert route(prefill, decode, prompt[:300]) == same(single.complete(prompt[:300]))


@pytest.mark.parametrize("name", ["decode", "tp2"])
def test_a_client_may_leave_during_the_load(prefill, name, request):
    decode, prompt = request.getfixturevalue(name), new_prompt(80)
    params, failures = prefill.prefill(prompt), decode.failures
    with prefill.frozen():
        with decode.abandoned(prompt, params):
            until(lambda: decode.metric("kv_cache_usage_perc"))
        until(decode.is_empty)
    assert decode.failures == failures  # it did not wait for its timeout


@pytest.mark.parametrize(
    "change",
    [
        lambda ticket: None,
        lambda ticket: "ticket",
        lambda ticket: ticket | {"tokens": -1},
        lambda ticket: ticket | {"tokens": 10**9},
        lambda ticket: ticket | {"source": "nowhere"},
        lambda ticket: ticket | {"source": []},
        lambda ticket: ticket | {"key": "k" * 1000},
        lambda ticket: ticket | {"content": ["a"]},
    ],
)
def test_malformed_parameters_are_computed_locally(single, prefill, decode, change):
    prompt, loaded = new_prompt(40), decode.loaded
    params = prefill.prefill(prompt)
    bad = params | {"akv_ticket": change(params["akv_ticket"])}
    assert decode.complete(prompt, bad) == same(single.complete(prompt))
    assert decode.loaded == loaded
    decode.post([5], params)  # which declines the real ticket


def test_a_late_decode_gets_the_right_answer_or_an_error(single, prefill, decode, tp2):
    first, second = new_prompt(200), new_prompt(200)
    params = prefill.prefill(first), prefill.prefill(second)
    until(prefill.is_empty)
    for _ in range(4):  # more than prefill's whole cache
        prefill.complete(new_prompt(1000), max_tokens=1)
    assert decode.post(first, params[0]).status_code == 500
    assert tp2.complete(second, params[1]) == same(single.complete(second))
    assert decode.failures[-1] == tp2.failures[-1] == "TicketExpiredError"


def test_a_frozen_prefill_hangs_no_request(single, prefill, decode, tp2):
    first, second, third = new_prompt(100), new_prompt(100), new_prompt(100)
    params = prefill.prefill(first), prefill.prefill(second)
    with prefill.frozen(), ThreadPoolExecutor() as pool:
        started = time.monotonic()
        failed = pool.submit(decode.post, first, params[0])
        assert tp2.complete(second, params[1]) == same(single.complete(second))
        assert failed.result().status_code == 500
        assert time.monotonic() - started < LOAD_TIMEOUT + 15
        until(lambda: decode.is_empty() and tp2.is_empty())
    assert route(prefill, decode, third) == same(single.complete(third))


def test_a_prefill_frozen_in_mid_write_holds_no_block_and_spoils_none(single, decode, tmp_path):
    """When it thaws, it goes on filling shared slots for a grant that has ended."""
    transfer = connector() | {"kv_connector_module_path": "tests.vllm_servers.freezing"}
    with running(Server(tmp_path / "log", transfer)) as (prefill,):
        prompt, others = new_prompt(800), [new_prompt(800), new_prompt(800)]
        params, started = prefill.prefill(prompt), time.monotonic()
        assert decode.post(prompt, params).status_code == 500
        assert "freezing before a write over shared-slots" in prefill.log.read_text()
        assert time.monotonic() - started < LOAD_TIMEOUT + 15
        assert decode.failures[-1] == "TransferTimeoutError"
        until(decode.is_empty)
        expected = same(single.complete(others))
        assert decode.complete(others) == expected  # they take nearly every block
        prefill.signal(signal.SIGCONT)
        until(prefill.is_empty)
        hits = decode.metric("prefix_cache_hits_total")
        assert decode.complete(others) == expected
        assert decode.metric("prefix_cache_hits_total") - hits == 2 * (800 - BLOCK)


def test_a_frozen_decode_holds_no_block_on_prefill(single, prefill, decode, tp2):
    first, second = new_prompt(80), new_prompt(80)
    with ThreadPoolExecutor() as pool:
        with decode.abandoned([5], n=16, temperature=1, max_tokens=300):
            until(lambda: decode.metric("num_requests_waiting") == 12)
            late = pool.submit(decode.post, first, prefill.prefill(first))
            until(lambda: decode.metric("num_requests_waiting") == 13)
            time.sleep(1)  # for its expectation to reach prefill
            with decode.frozen():
                assert route(prefill, tp2, second) == same(single.complete(second))
                assert not prefill.is_empty()
                until(prefill.is_empty)
        assert late.result().status_code == 500
    assert route(prefill, decode, first) == same(single.complete(first))


class TestPipelineStages:
    @pytest.fixture(scope="class")
    @classmethod
    def stages(cls, tmp_path_factory):
        """The CPU build makes a later stage's buffers in its warm-up, which eager mode skips."""
        folder, compilation = tmp_path_factory.mktemp("stages"), '{"mode": 1, "backend": "eager"}'
        flags = "--pipeline-parallel-size", "2", "--no-enforce-eager", "-cc", compilation
        transfer = connector(stores=[str(folder / "store")])
        with running(Server(folder / "log", transfer, *flags, mebibytes=20)) as (stages,):
            yield stages
            until(stages.is_empty)

    def test_they_prefill_and_decode(self, single, prefill, tp2, stages):
        for source, destination in (prefill, stages), (stages, tp2):
            prompt, loaded, failures = new_prompt(250), destination.loaded, destination.failures
            assert route(source, destination, prompt) == same(single.complete(prompt))
            assert (destination.loaded - loaded, destination.failures) == (249, failures)

    def test_a_fetch_that_falls_short_keeps_the_whole_blocks_before_the_damage(
        self, single, stages
    ):
        def entries():
            return set(stages.log.parent.glob("store/akv-store/entries/*"))

        def publish(prompt):
            before = entries()
            stages.complete(prompt, max_tokens=1)
            until(lambda: len(entries() - before) == 14 * 12 * 2)  # blocks, heads and stages
            return entries() - before

        prompt = new_prompt(28 * BLOCK + 1)  # a second load would not fit beside it
        until(stages.is_empty)
        publish(prompt[: 14 * BLOCK])
        for entry in publish(prompt):
            entry.write_bytes(entry.read_bytes()[:-8] + b"damaged!")
        for _ in range(2):  # more than its whole cache
            stages.complete(new_prompt(1000), max_tokens=1)
        loaded = stages.loaded
        assert stages.complete(prompt) == same(single.complete(prompt))
        assert stages.loaded - loaded == 28 * BLOCK  # vLLM counts what was offered


def test_prefill_is_killed_and_restarted_on_its_address(single, prefill, decode, tp2):
    prompts = [new_prompt(100) for _ in range(4)]
    params = list(map(prefill.prefill, prompts[:3]))
    prefill.kill()
    prefill.start()
    assert tp2.complete(prompts[0], params[0]) == same(single.complete(prompts[0]))
    prefill.wait()
    assert decode.post(prompts[1], params[1]).status_code == 500
    assert tp2.complete(prompts[2], params[2]) == same(single.complete(prompts[2]))
    loaded = decode.loaded
    assert route(prefill, decode, prompts[3]) == same(single.complete(prompts[3]))
    assert decode.loaded - loaded == 99
