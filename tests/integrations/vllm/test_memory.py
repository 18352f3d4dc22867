"""Servers keep prefixes in their own memory, take them from each other, and tell a router."""

import subprocess
import sys
import time
from contextlib import contextmanager

import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

from tests.integrations.vllm import models
from tests.integrations.vllm.servers import (
    BLOCK,
    Server,
    connector,
    in_background,
    running,
    tiny_model,
)
from tests.support.inference import free_port, new_prompt, same, until

TOKENS, LOADED = 3 * BLOCK + 5, 3 * BLOCK
BLOCK_BYTES = 2 * 2 * 2 * 32 * 4 * BLOCK  # layers, keys and values, heads, their size, float32
ROOM = 24  # blocks in each tier


class Subscriber:
    """Follows a server's KV events as a router does."""

    def __init__(self, socket):
        self._socket, self.events = socket, []

    def hears(self, server):
        """Cause an event that stores nothing. A subscriber misses those before it has joined."""
        server.forget()
        server.complete([5, 6])
        return self._socket.poll(100)

    def stored(self, medium):
        """Return what was last said of each block that the medium has now, by group and hash."""
        while self._socket.poll(0):
            batch = msgspec.msgpack.decode(self._socket.recv_multipart()[-1], type=KVEventBatch)
            self.events += batch.events
        blocks = {}
        for event in (each for each in self.events if getattr(each, "medium", None) == medium):
            if isinstance(event, BlockStored):
                blocks |= _each_block(event)
            for each in event.block_hashes if isinstance(event, BlockRemoved) else ():
                assert medium == "GPU" or (event.group_idx, each) in blocks
                blocks.pop((event.group_idx, each), None)
        return blocks

    def added_by(self, action, medium, count):
        """Return the `count` blocks that `action` adds, and vLLM's own account of them."""
        before = self.stored(medium).keys()
        action()
        until(lambda: len(self.stored(medium).keys() - before) >= count, 30)
        added = {key: each for key, each in self.stored(medium).items() if key not in before}
        assert len(added) == count
        return added, {key: self.stored("GPU").get(key) for key in added}


def _each_block(event):
    parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
    return {
        (event.group_idx, each): {
            "parent": parents[at],
            "tokens": event.token_ids[at * size : (at + 1) * size],
            "extra keys": event.extra_keys and event.extra_keys[at],
            "kind": (event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window),
            "rest": (size, event.lora_id, event.lora_name, event.lookahead_token_ids),
        }
        for at, each in enumerate(event.block_hashes)
    }


@contextmanager
def watched(log, *flags, ranks=1, others=(), model=None, **options):
    """Start a server with a memory tier, and subscribe to its events."""
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        events = msgspec.json.encode({"enable_kv_cache_events": True, "endpoint": endpoint})
        stores = [f"memory://?max_bytes={ROOM * BLOCK_BYTES // ranks}", *others]
        flags = *flags, "-tp", ranks, "--kv-events-config", events.decode(), "--enable-sleep-mode"
        server = Server(log, connector("recompute", stores=stores, **options), *flags, model=model)
        server.subscriber = Subscriber(socket)
        with running(server):
            until(lambda: server.subscriber.hears(server))
            yield server


@pytest.fixture(scope="module")
def fleet(logs):
    """Two servers with one key. The first has one rank. The second has two, and lists the first."""
    key, port = logs / "fleet.key", free_port()
    subprocess.run([sys.executable, "-m", "akv", "keygen", key], check=True, capture_output=True)
    trust = {"key": str(key), "peers": ["127.0.0.1"]}
    with (
        watched(logs / "memory-one", listen=f"tcp://127.0.0.1:{port}", **trust) as one,
        watched(logs / "memory-two", ranks=2, others=[f"peer://127.0.0.1:{port}"], **trust) as two,
    ):
        yield one, two


@pytest.fixture(params=[0, 1], ids=["one rank", "two ranks"])
def server(request, fleet):
    return fleet[request.param]


def keep(server, prompt, **options):
    """Leave a prompt in the memory tier alone. Return the hint that names the server."""
    reply = server.post(prompt, **options)
    server.forget()
    return reply.json()["kv_transfer_params"]


def check(server, single, prompt, loaded, params=None):
    with server.loading(loaded):
        assert server.complete(prompt, params) == same(single.complete(prompt))
    server.forget()


def post(server, path):
    assert server.http.post(path).is_success


@pytest.mark.every_release
def test_a_prefix_comes_back_from_memory(single, server):
    keep(server, prompt := new_prompt(TOKENS))
    check(server, single, prompt, LOADED)


@pytest.mark.every_release
def test_a_hint_brings_a_prefix_that_is_then_kept_here(single, fleet):
    one, two = fleet
    hint = keep(two, prompt := new_prompt(TOKENS))
    assert hint.keys() == {"akv_source"}
    check(one, single, prompt, LOADED, hint)
    with two.frozen():
        check(one, single, prompt, LOADED)


def test_so_does_a_listed_peer(single, fleet):
    one, two = fleet
    keep(one, prompt := new_prompt(TOKENS))
    check(two, single, prompt, LOADED)
    with one.frozen():
        check(two, single, prompt, LOADED)


def test_prefill_takes_the_earlier_turn_from_decodes_memory(single, fleet):
    prefill, decode = fleet
    reply = decode.post(prompt := new_prompt(40), prefill.prefill(prompt), max_tokens=60).json()
    decode.forget(), prefill.forget()
    turn = prompt + reply["choices"][0]["token_ids"] + new_prompt(9)
    with prefill.loading(96):
        params = {"do_remote_decode": True} | reply["kv_transfer_params"]
        params = prefill.post(turn, params, max_tokens=1).json()["kv_transfer_params"]
    assert decode.complete(turn, params) == same(single.complete(turn))


def test_a_hint_that_is_of_no_use_costs_only_its_own_tokens(single, fleet):
    one, two = fleet
    hint = keep(two, prompt := new_prompt(TOKENS))["akv_source"]
    untrusted, closed = hint.replace("127.0.0.1", "127.0.0.2"), f"tcp://127.0.0.1:{free_port()}"
    keep(one, prompt[: BLOCK + 1], max_tokens=1)
    for bad in "", "nonsense\n", 7, [hint], {"a": 1}, "tcp://" + "x" * 9999, untrusted, closed:
        check(one, single, prompt[:-BLOCK] + new_prompt(1), BLOCK, {"akv_source": bad})
        prompt = prompt[:BLOCK] + new_prompt(TOKENS - BLOCK)


def test_a_frozen_peer_is_a_miss(single, fleet):
    one, two = fleet
    hint = keep(two, prompt := new_prompt(TOKENS))
    with two.frozen():
        check(one, single, prompt, 0, hint)


@pytest.mark.every_release
def test_events_describe_blocks_as_vllm_does(server):
    def converse():
        server.complete(new_prompt(250), max_tokens=40, cache_salt="ours")

    ours, vllms = server.subscriber.added_by(converse, "CPU", 9)
    assert ours == vllms
    assert [each["extra keys"] for each in ours.values()] == [("ours",), *[None] * 8]


def test_events_follow_evictions(single, server):
    prompts = [new_prompt(8 * BLOCK + 1) for _ in range(4)]
    for prompt in prompts:
        keep(server, prompt)

    def announced():
        return sorted(each["tokens"] for each in server.subscriber.stored("CPU").values())

    kept = sorted(each[at * BLOCK :][:BLOCK] for each in prompts[1:] for at in range(ROOM // 3))
    until(lambda: announced() == kept, 30)
    check(server, single, prompts[1], 8 * BLOCK)
    check(server, single, prompts[0], 0)


def test_a_sleep_empties_the_tier_and_the_new_one_serves(single, fleet, server):
    keep(server, before := new_prompt(TOKENS))
    post(server, "/sleep")
    post(server, "/wake_up")
    check(server, single, before, 0)
    until(lambda: len(server.subscriber.stored("CPU")) == 3, 30)
    hint = keep(server, after := new_prompt(TOKENS))
    for each in server, fleet[1 - fleet.index(server)]:
        check(each, single, after, LOADED, hint)


def test_no_prefix_crosses_a_change_of_weights(single, fleet, server):
    def update(model):
        post(server, "/pause")
        server.call("reload_from", str(model))
        post(server, "/resume")

    other = fleet[1 - fleet.index(server)]
    keep(server, own := new_prompt(TOKENS))
    hint = keep(other, theirs := new_prompt(TOKENS))
    update(tiny_model(seed=1))
    try:
        with server.loading(0):
            answer = server.complete(own)
            assert server.complete(theirs, hint) != same(single.complete(theirs))
        server.forget()
        until(lambda: len(server.subscriber.stored("CPU")) == 2 * 3, 30)
        with server.loading(LOADED):
            assert server.complete(own) == same(answer)
    finally:
        update(tiny_model())
    check(server, single, own, LOADED)


class TestWhenPagesGoBetweenTheLookupAndTheFetch:
    """A request that is alone runs in the step that fetches it, and so on blocks with wrong KV."""

    @pytest.fixture(scope="class", params=[1, 2], ids=["one rank", "two ranks"])
    @classmethod
    def server(cls, request, logs):
        with watched(logs / f"memory-alone-{request.param}", ranks=request.param) as server:
            server.last_rank = str(request.param - 1)
            yield server

    @pytest.fixture
    def prompt(self, server, gate):
        """The tier has a part of it. The rest takes two steps, so the first would be published."""
        keep(server, (prompt := new_prompt(LOADED + 230))[:TOKENS], max_tokens=1)
        server.call("miss_next_fetch", server.last_rank, str(gate))
        return prompt

    @pytest.fixture
    def gate(self, tmp_path):
        return tmp_path / "gate"

    @pytest.mark.every_release
    def test_the_prompt_is_computed_for_it_and_for_a_twin(self, single, server, prompt, gate):
        answers = [in_background(server.complete, prompt)]
        until(gate.exists)
        answers.append(in_background(server.complete, twin := prompt + new_prompt(250)))
        time.sleep(0.5)  # so that the twin is likely to meet the unfilled blocks
        gate.unlink()
        for answer, each in zip(answers, (prompt, twin), strict=True):
            assert answer.result() == same(single.complete(each))
        server.forget()
        check(server, single, prompt, 10 * BLOCK)

    def test_an_abort_leaves_no_wrong_block_behind(self, single, server, prompt, gate):
        with server.abandoned(prompt):
            until(gate.exists)
        time.sleep(0.5)  # so that the abort is likely to come before the step's output
        gate.unlink()
        server.complete([5, 6])  # by its end, vLLM has seen that output
        assert server.complete(prompt) == same(single.complete(prompt))
        server.forget()
        check(server, single, prompt, 10 * BLOCK)


def test_events_of_windows_and_of_a_directory(tmp_path):
    flags, model = ("-pp", 2), models.windows()
    with watched(tmp_path / "log", *flags, others=[str(tmp_path)], model=model) as server:
        subscriber = server.subscriber
        ours, vllms = subscriber.added_by(lambda: server.complete(new_prompt(70)), "STORAGE", 2 * 3)
        until(lambda: subscriber.stored("CPU").items() >= ours.items(), 30)
        for key, block in ours.items():
            if block["kind"] == ("full_attention", None):
                assert block == vllms[key]
            else:
                assert (block["kind"], block["tokens"]) == (("sliding_window", models.WINDOW), [])
