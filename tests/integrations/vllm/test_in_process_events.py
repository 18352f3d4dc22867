"""Turning the ranks' events into vLLM's, beside those that vLLM's own block pool makes."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from vllm import SamplingParams
from vllm.distributed.kv_events import BlockRemoved
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

import akv
from akv.integrations.vllm import events, layout
from akv.integrations.vllm.messages import RankEvents
from tests.integrations.vllm.servers import tiny_model
from tests.integrations.vllm.simulated import Engine
from tests.support.inference import new_prompt

BLOCK, MEMORY = 16, "memory://"


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny_model(), tensor_parallel_size=2)


@pytest.fixture(params=[0, 2], ids="lookahead {}".format)
def tiers(request, engine, monkeypatch):
    monkeypatch.setattr(layout, "lookahead_of", lambda config: request.param)
    return Tiers(engine, request.param)


class Tiers:
    def __init__(self, engine, lookahead):
        options = {"enable_kv_cache_events": True, "num_hash_lookahead_tokens": lookahead}
        self.manager = KVCacheManager(engine.caches, 512, BLOCK, BLOCK, **options)
        self.events, self.lookahead = events.Events(engine.config, self.manager), lookahead
        for rank in 0, 1:
            self.events.hear(RankEvents(rank, ("0",), []))

    def describe(self, head=(), **options):
        """Describe a request with three new blocks."""
        kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256, self.lookahead)
        tokens = [*head, *new_prompt(3 * BLOCK + 2)]
        request = Request("r", tokens, SamplingParams(), None, block_hasher=hasher, **options)
        self.events.describe(request, prompt := akv.Prompt(tokens), 0, len(tokens), 0)
        hashes = list(map(kv_cache_utils.maybe_convert_block_hash, request.block_hashes))
        names = tuple(prompt.page_names(BLOCK, self.lookahead))
        return SimpleNamespace(request=request, prompt=prompt, names=names, hashes=hashes)

    def report(self, kind, names, ranks=(0, 1), store=MEMORY):
        for rank in ranks:
            self.events.hear(RankEvents(rank, None, [akv.StoreEvent(kind, store, "0", names)]))
        return self.events.take()


def test_a_stored_block_has_all_that_vllm_says_of_its_own(tiers):
    image = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(BLOCK - 1, 4))
    lora = LoRARequest("sql", 1, "/a")
    one = tiers.describe(cache_salt="ours", lora_request=lora, mm_features=[image])
    tiers.manager.allocate_slots(one.request, one.request.num_tokens)
    [own] = tiers.manager.take_events()
    assert tiers.report("stored", one.names[::-1]) == [replace(own, medium="CPU")]


def test_a_block_is_there_from_the_last_ranks_report_to_the_first_removal(tiers):
    one = tiers.describe()
    assert tiers.report("stored", one.names, [1]) == []
    first, last = tiers.report("stored", one.names[::2], [0])
    assert (first.block_hashes, last.block_hashes) == (one.hashes[:1], one.hashes[2:])
    assert (first.parent_block_hash, last.parent_block_hash) == (None, one.hashes[1])
    assert tiers.report("removed", one.names, [1]) == [BlockRemoved(one.hashes[::2], "CPU", 0)]
    assert tiers.report("removed", one.names, [0]) == []


def test_stores_of_one_medium_count_as_one(tiers):
    one = tiers.describe()
    assert [each.medium for each in tiers.report("stored", one.names, store="/a")] == ["STORAGE"]
    assert tiers.report("stored", one.names, store="/b") == []
    assert tiers.report("removed", one.names, store="/a") == []
    assert tiers.report("removed", one.names, store="/b") == [
        BlockRemoved(one.hashes, "STORAGE", 0)
    ]


def test_a_block_is_announced_again_at_its_first_use_after_vllm_has_cleared_its_cache(tiers):
    def use():
        tiers.events.describe(one.request, one.prompt, 0, 3 * BLOCK, 0)
        return tiers.events.take()

    one = tiers.describe()
    stored = tiers.report("stored", one.names)
    assert use() == []
    tiers.events.cache_cleared()
    assert (use(), use()) == (stored, [])


def test_requests_that_share_a_head_do_not_each_keep_a_copy_of_it(tiers):
    head = new_prompt(20 * BLOCK)
    for _ in range(5):
        last = tiers.describe(head)
    kept = {id(span): span for span, _ in tiers.events._described.values()}
    assert sum(len(span.tokens) for span in kept.values()) <= (20 + 5 * 4) * BLOCK
    stored = tiers.report("stored", last.names)
    assert [each for event in stored for each in event.block_hashes] == last.hashes


def test_the_books_do_not_grow(tiers, engine, monkeypatch):
    monkeypatch.setattr(events, "_SPARE_BLOCKS", 0)
    for number in range(engine.caches.num_blocks):
        names = tiers.describe().names
        if number % 2:  # the others' publishes were dropped
            assert tiers.report("stored", names)
            assert tiers.report("removed", names)
    sizes = [len(each) for each in vars(tiers.events).values() if isinstance(each, dict)]
    assert sum(sizes) <= 2 * engine.caches.num_blocks + 2
