"""What the plug-in itself keeps track of: rooms, sources, metadata, sleep and its runtime."""

import re
import subprocess
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.integrations.sglang.adapters import pin_no_memory, with_adapter
from tests.integrations.sglang.by_hand import Request, retracted, stalled
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import ROLES, Server, running, serving
from tests.support.inference import new_prompt, same, until


@pytest.fixture(scope="module")
def shared(logs, model):
    with serving(logs, model, "--enable-metrics", gated=True) as pair:
        yield pair


@pytest.fixture
def pair(shared):
    yield shared
    until(shared.is_empty)


class InRoom(Request):
    def __init__(self, room, prefill, prompt, **options):
        super().__init__(prefill, prompt, **options)
        self._body["bootstrap_room"] = room


def count_lookups(rank):
    from akv.integrations.sglang import bootstrap

    rank.lookups, call = [], bootstrap.call
    bootstrap.call = lambda *arguments: rank.lookups.append(arguments) or call(*arguments)


def lookups(rank):
    return len(rank.lookups)


def sources(rank):
    return rank.runtime.sources


def is_closed(rank):
    return rank.runtime.closed_clean


def shut_down(rank):
    """As on SIGTERM, after which SGLang would not wait for a scheduler that was forked."""
    rank.scheduler.handle_shutdown(None)


def move_to_another_host():
    from akv.integrations.sglang import network

    network.namespace = lambda: "another host's"


def break_the_core(rank):
    def step(*_):
        raise RuntimeError("a fault that the test has planted")

    from akv.runtime.peers.driver import Driver

    Driver._perform = step


def test_prefill_computes_nothing_until_decode_has_pages_for_it(pair, single):
    prefill, decode, _ = pair
    steps = partial(prefill.ask, getattr, "steps")
    before, sent = steps(), Request(prefill, new_prompt(40)).send(prefill)
    until(lambda: prefill.ask(Rank.statistics)[0].open_transfers)
    time.sleep(1)
    assert steps() == before
    assert sent.send(decode).answer(decode) == same(single.complete(sent.prompt))


def test_a_room_is_used_again_after_a_success_and_after_a_failure(pair, single):
    prefill, decode, _ = pair
    for prompt in new_prompt(40), new_prompt(90):
        sent = InRoom(7, prefill, prompt).send(prefill, decode)
        assert sent.answer(decode) == same(single.complete(prompt))
        aborted = InRoom(7, prefill, prompt).send(prefill)
        until(lambda: prefill.ask(Rank.statistics)[0].open_transfers)
        aborted.abort(prefill)
        assert aborted.failure(prefill)
        assert "TicketExpiredError" in aborted.send(decode).failure(decode)


@pytest.mark.parametrize("difference", [{"input_ids": [9] * 40}, {"cache_salt": "another tenant"}])
def test_a_room_gives_nothing_to_another_request(pair, difference):
    prefill, decode, _ = pair
    ours = InRoom(8, prefill, new_prompt(40)).send(prefill)
    theirs = InRoom(8, prefill, ours.prompt, **difference)
    assert "TicketMismatchError" in theirs.send(decode).failure(decode)
    assert "TicketMismatchError" in ours.failure(prefill)


def test_room_zero_fails_and_does_not_hang(pair):
    sent = InRoom(0, pair.prefill, new_prompt(20)).send(pair.prefill, pair.decode)
    assert "bootstrap_room of 0" in sent.failure(pair.prefill)
    assert "bootstrap_room of 0" in sent.failure(pair.decode)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora_id": "x"}, "lora_path"),
        ({"input_ids": None, "input_embeds": [[1.0, 2.0], [1.0]]}, "malformed"),
    ],
)
def test_a_malformed_request_fails_and_stops_no_server(pair, single, fields, cause):
    prefill, decode, _ = pair
    sent = Request(prefill, prompt := new_prompt(20), **fields).send(prefill, decode)
    assert cause in sent.failure(decode)
    assert sent.failure(prefill)
    assert pair.complete(prompt) == same(single.complete(prompt))


def test_a_room_that_sglangs_metadata_cannot_hold_fails(pair):
    sent = InRoom(-5, pair.prefill, new_prompt(20)).send(pair.prefill, pair.decode)
    assert "bootstrap_room must be" in sent.failure(pair.prefill)
    assert "bootstrap_room must be" in sent.failure(pair.decode)


def query_among_silent_hosts(rank):
    """Lookups and recomputes hold all of their threads, and SGLang asks for a room's rank."""
    from akv.integrations.sglang import bootstrap

    manager = rank.scheduler.disagg_decode_prealloc_queue.kv_manager
    answered, call = threading.Event(), bootstrap.call
    bootstrap.call = lambda *_: answered.wait()
    try:
        for port in range(40):  # more than an executor has threads
            manager.try_ensure_parallel_info(f"127.0.0.1:{port}")
            manager.threads.submit(answered.wait)
        return manager._ensure_prefill_recompute_executor().submit(int, "7").result(30)
    finally:
        answered.set()
        for entry in manager.prefill_info_table._entries.values():
            entry.lookup.result()
        bootstrap.call = call


def test_silent_hosts_do_not_hold_up_the_queries_that_the_scheduler_waits_for(pair):
    assert pair.decode.ask(query_among_silent_hosts) == [7]


def forget_rooms(rank):
    """As after 65,536 other requests."""
    rank.scheduler.disagg_prefill_bootstrap_queue.kv_manager._attempts.clear()


def test_a_retracted_request_is_recomputed_by_a_prefill_that_has_forgotten_it(pair, single):
    prefill, decode, _ = pair
    sent = retracted(prefill, decode, new_prompt(40))
    prefill.ask(forget_rooms)
    decode.post("/flush_cache")  # it waits for the retraction
    with pair.carrying():
        decode.post("/continue_generation")
        assert sent.failure(decode) is None
    assert sent.answer(decode) == same(single.complete(sent.prompt, tokens=100))


def test_a_retracted_request_is_recomputed_with_its_adapter(tmp_path, model, single):
    servers = [
        Server(
            tmp_path / f"{role}.log",
            model,
            role,
            *with_adapter(tmp_path / role),
            prepare=pin_no_memory,
        )
        for role in ROLES
    ]
    with running(*servers) as [prefill, decode]:
        prompt = new_prompt(40)
        sent = Request(prefill, prompt, tokens=100, lora_path="tuned").send(prefill, decode)
        expected = sent.answer(decode)
        assert expected != same(single.complete(prompt, tokens=100))
        for key in None, "a key of the client's":
            sent = retracted(prefill, decode, prompt, lora_path="tuned", extra_key=key)
            decode.post("/flush_cache")  # it waits for the retraction
            decode.post("/continue_generation")
            assert sent.answer(decode) == same(expected)


def poll_after_a_failure_between_chunks(rank):
    from akv.integrations.sglang.prefill import AkvKVSender

    sender = AkvKVSender(rank.scheduler.disagg_prefill_bootstrap_queue.kv_manager, "", 9)
    sender.init(2)
    sender.released = False  # a write is under way
    sender.fail("decode has gone")
    polls = []
    for page in range(2):
        sender.send(np.array([page]))
        polls.append(sender.poll())
    sender.released = True
    return [*polls, sender.poll()]


def test_a_failure_before_the_last_chunk_is_reported_only_with_the_release(pair):
    """SGLang's scheduler would block from the report until the release."""
    from sglang.srt.disaggregation.base.conn import KVPoll

    [polls] = pair.prefill.ask(poll_after_a_failure_between_chunks)
    assert polls == [KVPoll.Failed, KVPoll.Transferring, KVPoll.Failed]


def test_unlike_configurations_fail_the_request_on_both_servers(pair, tmp_path, model):
    flags = "--json-model-override-args", '{"rms_norm_eps": 0.01}'
    with running(Server(tmp_path / "decode.log", model, "decode", *flags)) as [decode]:
        for order in (pair.prefill, decode), (decode, pair.prefill):
            sent = Request(pair.prefill, [9] * 20).send(order[0])
            if order[0] is decode:
                assert sent.failure(decode)
            sent.send(order[1])
            for server in order:
                assert re.search("IncompatiblePeerError.*overrides", sent.failure(server))


def test_an_idle_decode_asks_the_bootstrap_server_nothing(pair):
    pair.decode.ask(count_lookups)
    until(lambda: pair.complete(new_prompt(20)) and pair.decode.ask(lookups)[0])
    before = pair.decode.ask(lookups)
    time.sleep(3)
    assert pair.decode.ask(lookups) == before


def test_akvs_metrics_are_among_sglangs(pair):
    def exported(server, name):
        lines = server.http.get("/metrics", follow_redirects=True).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"sglang:{name}"))

    pair.complete(new_prompt(70))
    received = pair.decode.moved_bytes("receive")
    until(lambda: exported(pair.decode, "akv_moved_bytes_total") == received)
    megabytes = pair.prefill.moved_bytes("send") / 2**20
    assert exported(pair.prefill, "kv_transfer_total_mb_sum") == pytest.approx(megabytes)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_releasing_the_cache_ends_every_registration_until_it_is_resumed(pair, single, role):
    server, prompt = getattr(pair, role), new_prompt(70)
    pair.complete(new_prompt(20))
    before = server.ask(sources)
    server.post("/release_memory_occupation", tags=["kv_cache"])
    assert server.ask(is_closed) == [True]
    server.post("/resume_memory_occupation", tags=["kv_cache"])
    assert pair.router.complete(prompt) == same(single.complete(prompt))
    assert server.ask(sources) != before


def test_the_cache_is_not_released_during_a_write(pair, single):
    sent = stalled(pair.prefill, pair.decode)
    for server in pair.prefill, pair.decode:
        server.http.post("/release_memory_occupation", json={"tags": ["kv_cache"]})
        assert server.ask(is_closed) == [False]
    pair.prefill.ask(Rank.open_gate)
    assert sent.answer(pair.decode) == same(single.complete(sent.prompt))


def test_unlike_metadata_buffers_fail_with_the_flag_to_change(pair, tmp_path, model):
    flag = "--disaggregation-max-top-logprobs-num"
    with running(Server(tmp_path / "decode.log", model, "decode", flag, "64")) as [decode]:
        assert flag in Request(pair.prefill, [9] * 20).send(pair.prefill, decode).failure(decode)
        until(decode.is_empty)


def test_a_decode_on_another_host_says_what_to_set(pair, tmp_path, model):
    log = tmp_path / "decode.log"
    with running(Server(log, model, "decode", prepare=move_to_another_host)) as [decode]:
        error = Request(pair.prefill, [9] * 20).send(decode).failure(decode)
    assert "AKV_KEY" in error
    assert "AKV_PEERS" in error


def test_a_server_whose_runtime_has_failed_stops(pair, tmp_path, model):
    with running(Server(tmp_path / "decode.log", model, "decode")) as [decode]:
        decode.ask(break_the_core)
        Request(pair.prefill, [9] * 20).send(decode)
        until(lambda: not decode.alive)
    assert "a fault that the test has planted" in decode.log.read_text()


def test_a_server_that_shuts_down_closes_its_runtime(tmp_path, model):
    with running(Server(tmp_path / "prefill.log", model, "prefill")) as [prefill]:
        prefill.ask(shut_down)
        until(lambda: "event='runtime_closed' clean=True" in prefill.log.read_text())


def test_a_wrong_bootstrap_port_fails_with_none_of_what_answers_there(pair):
    sent = Request(SimpleNamespace(bootstrap_port=pair.prefill.port), [9] * 20).send(pair.decode)
    error = sent.failure(pair.decode)
    assert "answered 404: it does not use akv" in error
    assert pair.prefill.http.get("/akv").json()["detail"] not in error


def test_with_a_key_a_server_listens_on_sglangs_own_address(tmp_path, model, single):
    key, host, prompt = tmp_path / "fleet.key", "127.0.0.2", new_prompt(70)
    subprocess.run([sys.executable, "-m", "akv", "keygen", key], check=True)
    variables = {"AKV_KEY": str(key), "AKV_PEERS": host, "SGLANG_HOST_IP": host}
    with serving(tmp_path, model, environment=variables) as pair:
        assert pair.complete(prompt) == same(single.complete(prompt))
        for server in pair.prefill, pair.decode:
            assert server.ask(sources)[0][0].startswith(f"tcp://{host}:")
