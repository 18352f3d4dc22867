"""What is published of a reply, under vLLM's real scheduler and a worker that only keeps accounts.

Each slot of the worker's cache holds a hash of the tokens that decided it. A rejected draft, or a
drafter that read a token which was not known yet, leaves `None`.
"""

import copy
import itertools
import random
from collections import deque
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cache

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import akv
from akv.integrations.common import Content, Fetch, Publish, Receive, Report, Weights, ticket_for
from akv.integrations.vllm import layout, tickets
from akv.integrations.vllm.messages import Feedback, Handshake
from akv.integrations.vllm.metrics import StatsRelay
from tests.integrations.vllm import models
from tests.integrations.vllm.servers import connector, tiny_model
from tests.integrations.vllm.simulated import Engine
from tests.support.inference import new_prompt

BLOCK, STOP = 16, 2


@cache
def planned(windows, drafts, asynchronous):
    speculation = {"method": "ngram_gpu", "num_speculative_tokens": drafts} if drafts else None
    model = models.windows() if windows else tiny_model()
    return Engine(
        model,
        max_model_len=2048,
        max_num_batched_tokens=100,
        max_num_seqs=4,
        async_scheduling=asynchronous,
        speculative_config=speculation,
    )


class EmptyStores:
    """Answers at once. A real lookup's thread would make the order of the steps a race."""

    def submit(self, prompt, **_):
        (answer := Future()).set_result(0)
        return answer


class Accounts:
    """A real scheduler with the real connector, whose steps this class carries out."""

    def __init__(self, store, *, windows, drafts, asynchronous, lookahead, blocks):
        engine = planned(windows, drafts, asynchronous)
        config, caches = copy.copy(engine.config), replace(engine.caches, num_blocks=blocks)
        config.kv_transfer_config = KVTransferConfig(**connector(stores=[str(store)]))
        config.cache_config.num_gpu_blocks, config.num_hash_lookahead_tokens = blocks, lookahead
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, caches, StructuredOutputManager(config), BLOCK
        )
        handshake = Handshake(("tcp://127.0.0.1:1",), b"catalog")
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        self.windows = [layout.window_of(group) for group in caches.kv_cache_groups]
        self.drafts, self.lookahead, self.depth = drafts, lookahead, config.max_concurrent_batches
        self.texts, self.tables, self.computed, self.known = {}, {}, {}, {}  # by request
        self.slots, self.queue, self.copying, self.orders, self.stored = {}, deque(), [], [], set()

    def add(self, prompt, reply, *, stops=False):
        """Add a request that generates `reply` tokens. It ends on a stop token, or at its limit."""
        name, text = f"r{len(self.texts)}", new_prompt(prompt + reply + 50)
        if stops:
            text[prompt + reply - 1] = STOP
        self.texts[name] = text, list(itertools.accumulate(text, lambda *pair: hash(pair)))
        kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256, self.lookahead)
        sampling = SamplingParams(max_tokens=reply + 30 * stops, stop_token_ids=[STOP])
        request = Request(name, text[:prompt], sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def run(self, each_step=lambda: None):
        for _ in range(100_000):
            if not (self.scheduler.has_requests() or self.queue):
                assert self.scheduler.kv_cache_manager.usage == 0
                return
            if self.scheduler.has_requests():
                self.queue.append(self._execute(self.scheduler.schedule()))
            if len(self.queue) == self.depth or not self.scheduler.has_requests():
                step, output = self.queue.popleft()
                self.scheduler.update_from_output(step, output)
                if self.drafts and self.depth == 1:
                    drafts = [[9] * self.drafts for _ in output.req_ids]
                    self.scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, drafts))
            each_step()
        raise AssertionError("the scheduler never became idle")

    def serves(self, request, tokens):
        """Whether all that a prefix of `tokens` needs has been published."""
        return self.stored >= {
            (request.request_id, group, page)
            for group, window in enumerate(self.windows)
            for page in _live(window, tokens, 0, tokens)
        }

    def close(self):
        self.scheduler.shutdown()

    def _execute(self, step):
        meta = step.kv_connector_metadata
        assert not any(isinstance(order, Fetch) for order in meta.before)
        self._start(meta.before)
        for new in step.scheduled_new_reqs:
            self.tables[new.req_id] = copy.deepcopy(new.block_ids)
            self.computed[new.req_id] = new.num_computed_tokens
            self.known[new.req_id] = self.scheduler.requests[new.req_id].num_tokens
        cached = step.scheduled_cached_reqs
        for name, more in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self.tables[name], more or (), strict=False):
                table += blocks
        sampled = [
            self._forward(name, count, len(step.scheduled_spec_decode_tokens.get(name, ())))
            for name, count in step.num_scheduled_tokens.items()
        ]
        self._start(meta.after)
        done = [order for order in self.copying if random.random() < 0.3]
        for order in done:
            self._check(order)  # nothing has written to its blocks meanwhile
            self.copying.remove(order)
        feedback = Feedback([Report(order.name, True) for order in done])
        output = KVConnectorOutput(kv_connector_worker_meta=feedback if done else None)
        names = list(step.num_scheduled_tokens)
        return step, ModelRunnerOutput(names, sampled, kv_connector_output=output)

    def _forward(self, name, count, drafts):
        (text, hashes), start = self.texts[name], self.computed[name]
        stop = self.computed[name] = start + count - random.randint(0, drafts)
        sampled = text[self.known[name] : stop + 1]
        self.known[name] += len(sampled)
        rewritten = max(0, self.lookahead - 1) if sampled else 0
        for position in range(max(0, start - rewritten), start + count):
            right = position < stop and position + self.lookahead < self.known[name]
            for table in self.tables[name]:
                slot = table[position // BLOCK], position % BLOCK
                self.slots[slot] = hashes[position + self.lookahead] if right else None
        return sampled

    def _start(self, orders):
        for order in orders:
            assert isinstance(order, Publish)
            self._check(order)
            self.copying.append(order)
            self.orders.append(order)

    def _check(self, order):
        text, hashes = self.texts[name := order.prompt.key]
        length = len(order.prompt)
        assert order.prompt.fingerprint(length) == akv.Prompt(text).fingerprint(length)
        assert max(order.have, order.history) <= order.tokens <= length
        tokens = min(order.tokens, length - self.lookahead)
        for group, window in enumerate(self.windows):
            for page in _live(window, order.history, order.have, tokens):
                held = [self.slots.get((order.pages[str(group)][page], at)) for at in range(BLOCK)]
                assert held == hashes[page * BLOCK + self.lookahead :][:BLOCK]
                self.stored.add((name, group, page))


def _live(window, history, have, tokens):
    first = max(have, history + 1 - window) if window else have
    return range(first // BLOCK, tokens // BLOCK)


@pytest.fixture(
    params=[
        # windows, drafts, asynchronous, lookahead
        *[(False, 0, True, 0), (False, 3, True, 1), (False, 3, False, 3)],
        *[(True, 0, True, 0), (True, 0, False, 0), (True, 3, True, 1), (True, 3, True, 3)],
    ],
    ids=str,
)
def accounts(request, tmp_path, monkeypatch):
    settings = dict(zip(("windows", "drafts", "asynchronous", "lookahead"), request.param))  # noqa: B905
    monkeypatch.setattr(layout, "lookahead_of", lambda config: settings["lookahead"])
    monkeypatch.setattr(akv, "PrefixLookup", lambda *_, **__: nullcontext(EmptyStores()))
    monkeypatch.setattr(StatsRelay, "pending", False)
    monkeypatch.setattr(StatsRelay, "take", lambda self: None)
    return lambda blocks=190: closing(Accounts(tmp_path, blocks=blocks, **settings))


def reusable(engine, request):
    return (request.num_tokens - max(1, engine.lookahead)) // BLOCK * BLOCK


def test_the_next_turn_finds_every_whole_block_wherever_a_reply_ends(accounts):
    with accounts() as engine:
        requests = [
            engine.add(random.randint(2, 130), reply, stops=reply % 3 == 0)
            for reply in [*range(1, 40), *range(100, 150)]
        ]
        engine.run()
        assert [r for r in requests if not engine.serves(r, reusable(engine, r))] == []


def test_a_long_reply_leaves_in_a_few_parts(accounts):
    with accounts() as engine:
        request = engine.add(40, 1300)
        engine.run()
        assert engine.serves(request, reusable(engine, request))
        assert [order.tokens // 512 for order in engine.orders] == [0, 1, 2, 2]


def test_an_aborted_reply_is_published_as_far_as_it_was_accepted(accounts):
    with accounts() as engine:
        requests = [engine.add(30, 400) for _ in range(20)]

        def abort():
            for number, request in enumerate(requests):
                if request.num_output_tokens > 70 + number and not request.is_finished():
                    status = RequestStatus.FINISHED_ABORTED
                    engine.scheduler.finish_requests(request.request_id, status)

        engine.run(abort)
        assert all(engine.serves(each, reusable(engine, each)) for each in requests)


def test_nothing_wrong_is_published_under_preemptions_and_aborts(accounts):
    with accounts(blocks=40) as engine:
        requests = [
            engine.add(random.randint(2, 130), random.randint(50, 250), stops=number % 2)
            for number in range(40)
        ]

        def abort():
            if random.random() < 0.01:
                name = random.choice(requests).request_id
                engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

        engine.run(abort)
        assert any(request.num_preemptions for request in requests)
        whole = [each for each in requests if each.status != RequestStatus.FINISHED_ABORTED]
        assert sum(engine.serves(each, reusable(engine, each)) for each in whole) > len(whole) / 2


@pytest.mark.parametrize("accounts", [(False, 0, False, 1)], indirect=True, ids=str)
def test_blocks_that_came_without_drafts_are_published_by_no_request_that_hits_them(accounts):
    def serve(name, tokens, params=None):
        """Run a request to its end, and return the kinds of order that it led to."""
        sampling = SamplingParams(max_tokens=3, extra_args={"kv_transfer_params": params})
        scheduler.add_request(Request(name, list(tokens), sampling, None, block_hasher=hasher))
        kinds = set()
        while scheduler.has_requests():
            step = scheduler.schedule()
            orders = step.kv_connector_metadata.before + step.kv_connector_metadata.after
            kinds |= set(map(type, orders))
            output = KVConnectorOutput(
                finished_recving={each.name for each in orders if isinstance(each, Receive)},
                kv_connector_worker_meta=Feedback(
                    [Report(o.name, True, None, o.tokens) for o in orders]
                ),
            )
            names = list(step.num_scheduled_tokens)
            sampled = [[9] for _ in names]
            scheduler.update_from_output(
                step, ModelRunnerOutput(names, sampled, kv_connector_output=output)
            )
        return kinds

    kv_cache_utils.init_none_hash(sha256)
    hasher, prompt = kv_cache_utils.get_request_block_hasher(BLOCK, sha256, 1), new_prompt(70)
    digests = tickets.digests_of(Content("p", prompt), 69)
    offer = tickets.Offer(ticket_for("p", ["tcp://127.0.0.1:1"], 69, digests, Weights()), [])
    with accounts() as engine:
        scheduler = engine.scheduler
        scheduler.connector._scheduler._context.drafter = "eagle"  # the source has none
        params = {"do_remote_prefill": True} | offer.to_params("p", "e", [])
        assert serve("received", prompt, params) == {Receive}
        serve("computes the first block again", prompt[: BLOCK + 1])
        assert serve("hits", prompt + new_prompt(40)) == set()
        assert serve("other", new_prompt(70)) == {Publish}
        assert scheduler.reset_prefix_cache()
        assert serve("misses", prompt) == serve("hits that", prompt + new_prompt(40)) == {Publish}
