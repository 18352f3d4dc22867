"""The storage back end on SGLang's real host pools and page hashes, without a server."""

import asyncio
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.host_pool_config import prepare_host_pool_config
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang_on_cpu import allow_hicache

import akv
from akv.integrations.common import Options, Worker
from akv.integrations.sglang.hicache.host import cache_of
from akv.integrations.sglang.hicache.storage import HostStores, StoreCalls
from akv.prefix.batches import Batches
from tests.integrations.sglang.pools import Attention, Drafter, Latent, Sparse, own
from tests.integrations.sglang.ranks import Engine, truth
from tests.support.caches import SCOPE
from tests.support.inference import new_prompt, until

PAGES = 5
LAYOUTS = "layer_first", "page_first", "page_first_direct", "page_head"


@pytest.fixture(autouse=True, scope="module")
def _on_cpu():
    allow_hicache()


def engine(model, layout="page_first", algorithm="EAGLE", flags=None, **options):
    settings = {"hicache_mem_layout": layout, "hicache_ratio": 0.25, "hicache_io_backend": "direct"}
    settings |= {"enable_hierarchical_cache": True}
    return Engine(model, flags=settings | (flags or {}), **options), algorithm


def with_host_pools(rank, algorithm, packed=False):
    """Give a rank the host pools that SGLang would. A drafter's are `packed` into the target's."""
    draft = rank.draft_worker and rank.draft_worker.primary_draft_kv_pool
    layers = rank.pool.layer_num
    config = prepare_host_pool_config(
        root=rank.pool,
        full_layer_mapping={layer: layer for layer in range(layers)},
        transfer_layer_id_max=layers,
        transfer_page_size=rank.page,
        packed_draft_device_pools=(draft,) if draft and packed else (),
    )
    group = assembler.build_host_pool_group(config=config)
    controller = SimpleNamespace(
        mem_pool_host=group, transfer_layer_id_max=layers, page_size=rank.page
    )
    tree = SimpleNamespace(host_pool_group=group, cache_controller=controller)
    if draft and not packed:
        for entry in assembler.build_full_draft_pools(draft_kv_pool=draft, tree_cache=tree)[1]:
            group.add_entry(entry)
    rank.scheduler.tree_cache = tree
    rank.scheduler.spec_algorithm = SpeculativeAlgorithm[algorithm if draft else "NONE"]
    return rank.scheduler


class Host:
    """One rank's host pools and storage, with scattered pages for one prompt."""

    def __init__(self, rank, scheduler, cache, seed):
        self.rank, self.cache, self.storage = rank, cache, StoreCalls()
        self.entries = scheduler.tree_cache.host_pool_group.entries
        count = self.entries[0].host_pool.page_num
        self.pages = torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:PAGES]
        self.indices = (self.pages[:, None] * rank.page + torch.arange(rank.page)).flatten()

    def call(self, name, keys, first=0):
        """Make one of SGLang's calls for the pages from `first` on."""
        indices = self.indices[first * self.rank.page : len(keys) * self.rank.page]
        arguments = [] if name == "batch_exists" else [indices]
        info = HiCacheStorageExtraInfo(prefix_keys=keys[:first] or None)
        return getattr(self.storage, name)(keys[first:], *arguments, info)

    def tensors(self):
        for entry in self.entries:
            host = entry.host_pool
            if isinstance(host, DSAIndexerPoolHost):
                yield entry, "index", host.index_k_with_scale_buffer
            elif isinstance(host, MLATokenToKVPoolHost):
                yield entry, "latent", host.kv_buffer
            else:
                yield from [(entry, "key", host.k_buffer), (entry, "value", host.v_buffer)]

    def memory(self):
        return [tensor.view(torch.uint8).clone() for *_, tensor in self.tensors()]

    def wipe(self):
        for *_, tensor in self.tensors():
            tensor.view(torch.uint8).zero_()

    def compute(self, count=PAGES):
        """Write the first `count` pages where SGLang's kernels would put them."""
        self.wipe()
        for entry, role, tensor in self.tensors():
            host, data = entry.host_pool, tensor.view(torch.uint8)
            for layer in range(host.layer_num):
                draft = entry.name.startswith("draft") or layer >= host.target_layer_num
                model = self.rank.drafter.model if draft else self.rank.engine.model
                heads = getattr(model, "heads", 1)
                for number, page in enumerate(self.pages[:count].tolist()):
                    name = role, "draft" if draft else host.start_layer + layer, number
                    if role == "index":
                        place = (layer, page) if host.layout == "layer_first" else (page, layer)
                        data[place] = truth(name, data.shape[-1])
                    else:
                        whole = truth(name, self.rank.page, heads, data.shape[-1])
                        _page(host, data, layer, page).copy_(whole[:, own(self.rank, heads)])

    def holds(self, count=PAGES):
        """Whether the first `count` pages are right, and nothing else has been written."""
        arrived = self.memory()
        self.compute(count)
        return all(map(torch.equal, arrived, self.memory()))


def _page(host, data, layer, page):
    rows = slice(page * host.page_size, (page + 1) * host.page_size)
    match host.layout:
        case "layer_first":
            return data[layer, rows]
        case "page_first":
            return data[rows, layer]
        case "page_first_direct":
            return data[page, layer]
    return data[page, :, :, layer].transpose(0, 1)


@contextmanager
def attached(described, store, *, packed=False, seed=0, timeout=30):
    """Yield a `Host` for each rank. Each has a runtime of its own, and they share the store."""
    (server, algorithm), hosts = described, []
    with ExitStack() as stack:
        for rank in server.ranks():
            with rank.configured():
                scheduler = with_host_pools(rank, algorithm, packed)
                hosts.append(host := Host(rank, scheduler, cache_of(scheduler), seed))
            options = Options.load({"stores": [str(store)], "transport": "tcp"})
            worker, weights = Worker(host.cache, SCOPE, options), SimpleNamespace(stored_as="")
            worker.start()
            host.weights, size = weights, host.cache.page_tokens
            host.storage.serve(HostStores(worker, weights, rank.page, size, timeout))
            stack.callback(host.storage.close)
        yield hosts


def hashes(page=16, tokens=None, **fields):
    tokens = new_prompt(PAGES * page) if tokens is None else tokens
    return get_storage_hash_str(RadixKey(array("q", tokens), **fields), page_size=page)


def publish(hosts, keys):
    """Store the pages in two calls, as SGLang does for two nodes of its tree."""
    for host in hosts:
        host.compute()
        assert host.call("batch_set_v1", keys[:2]) == [True] * 2
        assert host.call("batch_set_v1", keys, 2) == [True] * (len(keys) - 2)


def found_by(writer, reader, store, **options):
    """Store a prompt from one engine, and return how many pages the other gets, all right."""
    keys = hashes(writer[0].page)
    with attached(writer, store, **options) as hosts:
        publish(hosts, keys)
    with attached(reader, store, seed=1, **options) as hosts:
        (count,) = {host.call("batch_exists", keys) for host in hosts}
        for host in hosts:
            host.wipe()
            arrived = host.call("batch_get_v1", keys[:3]) + host.call("batch_get_v1", keys, 3)
            assert arrived == [True] * count + [False] * (PAGES - count)
            assert host.holds(count)
    return count


@pytest.mark.parametrize("layout", LAYOUTS)
def test_heads_pass_between_layouts_and_tensor_parallel_sizes(tmp_path, layout):
    one, other = engine(Attention(), layout, tp=2), engine(Attention(), "layer_first", tp=8)
    assert found_by(one, other, tmp_path) == found_by(other, one, tmp_path) == PAGES


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize(("model", "page"), [(Latent(), 16), (Sparse(), 64)], ids=["MLA", "DSA"])
def test_latents_and_their_indexer_pass_between_layouts(tmp_path, model, page, layout):
    one, other = engine(model, layout, page=page), engine(model, "layer_first", tp=2, page=page)
    assert found_by(one, other, tmp_path) == found_by(other, one, tmp_path) == PAGES


@pytest.mark.parametrize("page", [1, 2, 3, 4])
def test_the_whole_hash_names_a_page_of_any_size(tmp_path, page):
    keys = hashes(page)
    with attached(engine(Attention(), page=page), tmp_path) as [host]:
        publish([host], keys)
        for digit in 0, 20, 40, 63:
            other = f"{keys[3][:digit]}{int(keys[3][digit], 16) ^ 1:x}{keys[3][digit + 1 :]}"
            assert host.call("batch_exists", [*keys[:3], other], 1) == 2
        host.wipe()
        assert all(host.call("batch_get_v1", keys))
        assert host.holds()


def test_values_of_another_size_than_keys_are_stored(tmp_path):
    model = Attention(value_dim=32)
    assert found_by(engine(model), engine(model, "page_first_direct", tp=2), tmp_path) == PAGES


def test_encodings_that_sglang_holds_as_the_same_bytes_share_nothing(tmp_path):
    e4m3, e5m2 = (engine(Attention(dtype=t)) for t in (torch.float8_e4m3fn, torch.float8_e5m2))
    assert found_by(e4m3, e4m3, tmp_path) == PAGES
    assert found_by(e4m3, e5m2, tmp_path) == 0


def test_pages_in_a_kernels_order_pass_only_between_equal_servers(tmp_path, monkeypatch):
    keys, split = hashes(), engine(Attention(), tp=2)
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    assert found_by(split, split, tmp_path) == PAGES
    assert found_by(split, engine(Attention()), tmp_path) == 0
    with attached(split, tmp_path) as hosts:
        publish(hosts, keys)
    monkeypatch.delenv("SGLANG_USE_HND_KVCACHE")
    with attached(split, tmp_path) as hosts:
        assert hosts[0].call("batch_exists", keys) == 0


@pytest.mark.parametrize(
    ("model", "drafter", "page", "packed"),
    [
        (Attention(heads=2), Attention(heads=4), 16, False),
        (Attention(), Attention(), 16, True),
        (Latent(), Attention(), 16, False),
        (Sparse(), Sparse(), 64, False),
        (Sparse(), Sparse(), 64, True),
    ],
)
def test_a_drafters_pages_are_stored_with_the_targets(tmp_path, model, drafter, page, packed):
    one, other = (engine(model, drafter=Drafter(drafter), page=page, tp=tp) for tp in (4, 1))
    assert found_by(one, other, tmp_path, packed=packed) == PAGES
    assert found_by(engine(model, page=page), other, tmp_path, packed=packed) == 0


def test_a_drafters_page_is_not_served_for_another_next_token(tmp_path):
    tokens = new_prompt(PAGES * 16 + 1)
    other = [*tokens[:48], tokens[48] + 1, *tokens[49:]]  # the first token of the fourth page
    with attached(engine(Attention(), drafter=Drafter(Attention())), tmp_path) as [host]:
        publish([host], hashes(tokens=tokens, is_bigram=True))
        found = host.storage.batch_exists_v2(
            hashes(tokens=other, is_bigram=True), [PoolTransfer("draft")]
        )
    assert (found.kv_hit_pages, found.extra_pool_hit_pages) == (2, {"draft": 2})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"algorithm": "STANDALONE", "flags": {"speculative_algorithm": "STANDALONE"}}, "STANDA"),
        ({"flags": {"enable_multi_layer_eagle": True}}, "--enable-multi-layer-eagle"),
        ({"tp": 2, "cp": 2}, "context parallelism"),
        ({"flags": {"disaggregation_mode": "decode"}}, "drafter on a decode server"),
    ],
)
def test_what_the_hashes_do_not_decide_is_refused_by_name(tmp_path, options, name):
    described = engine(Attention(), drafter=Drafter(Attention()), **options)
    with pytest.raises(akv.ConfigError, match=name), attached(described, tmp_path):
        pass


def test_nothing_is_stored_or_found_while_the_weights_have_no_name(tmp_path):
    keys = hashes()
    with attached(engine(Attention()), tmp_path) as [host]:
        publish([host], keys[:3])
        host.weights.stored_as = None
        assert host.call("batch_exists", keys) == 0
        assert host.call("batch_get_v1", keys) == host.call("batch_set_v1", keys) == [False] * PAGES
        host.weights.stored_as = ""
        assert host.call("batch_exists", keys) == 3


def test_a_hinted_server_that_never_answers_does_not_hold_up_the_lookups(tmp_path, monkeypatch):
    async def lookup(runtime, prompt, source=None):
        if source:
            asked.append(source)
            await asyncio.Event().wait()
        return await real(runtime, prompt)

    keys, real, asked = hashes(), akv.Runtime.lookup, []
    action = SimpleNamespace(action_type="kv.fetch", payload={"source_control_endpoint": "silent"})
    info = HiCacheStorageExtraInfo(extra_info={"kv_hints": SimpleNamespace(actions=[action])})
    with attached(engine(Attention()), tmp_path) as [host]:
        publish([host], keys)
        monkeypatch.setattr(akv.Runtime, "lookup", lookup)
        assert [host.storage.batch_exists(keys, info) for _ in range(3)] == [PAGES] * 3
    assert asked == ["silent"]


def test_a_clear_that_takes_too_long_goes_on_without_the_scheduler(tmp_path):
    keys = hashes()
    with attached(engine(Attention()), tmp_path, timeout=0) as [host]:
        publish([host], keys)
        with pytest.raises(akv.StoreError, match="not empty yet"):
            host.storage.clear()
        until(lambda: not host.call("batch_exists", keys))


def test_indices_that_are_not_whole_pages_are_refused(tmp_path):
    with attached(engine(Attention()), tmp_path) as [host]:
        with pytest.raises(akv.PageError, match="not whole pages"):
            host.storage.batch_get_v1(hashes()[:1], torch.arange(8, 24))
        assert host.cache.leased_pages == 0


@pytest.mark.parametrize(
    ("call", "copy"), [("batch_get_v1", "scatter"), ("batch_set_v1", "gather")]
)
def test_a_call_outlasts_every_timeout_while_its_copy_runs(tmp_path, monkeypatch, call, copy):
    keys, begun, go = hashes(), threading.Event(), threading.Event()

    real = getattr(Batches, copy)

    def stalled(*arguments):
        begun.set()
        go.wait()
        real(*arguments)

    with attached(engine(Attention()), tmp_path, timeout=1) as [host], ThreadPoolExecutor() as pool:
        publish([host], keys[:3])
        monkeypatch.setattr(Batches, copy, stalled)
        result = pool.submit(host.call, call, keys)
        try:
            assert begun.wait(60)
            with pytest.raises(TimeoutError):
                result.result(2)
            assert host.cache.leased_pages
        finally:
            go.set()
        result.result()
        assert host.cache.leased_pages == 0
