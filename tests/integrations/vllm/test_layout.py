"""Real bytes between vLLM's real layers and caches, with all ranks in one process."""

import copy
import re
import sys
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import ChunkedLocalAttention, PrefillPrefixLMAttention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backends import flash_attn
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import extensible_kv_cache
from vllm.v1.worker.gpu import attn_utils

import akv
from akv.cache.overlap import allocations
from akv.integrations.vllm import layout
from akv.integrations.vllm.layout import attention
from tests.integrations.vllm import models
from tests.integrations.vllm.plugin.attention import TorchAttention
from tests.integrations.vllm.servers import tiny_model
from tests.integrations.vllm.simulated import JUNK, Engine, hand_off, load

pytestmark = pytest.mark.timeout(900)

TOKENS = 150
NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "run": "cp_kv_cache_interleave_size",
    "block": "block_size",
    "backend": "attention_backend",
}


def engine(model=None, build=initialize_model, **options):
    options = {NAMES.get(name, name): value for name, value in options.items()}
    return Engine(model or tiny_model(), build, **options)


def both_ways(one, other, tokens=TOKENS, **options):
    for prefill, decode in (one, other), (other, one):
        prefill.forget(), decode.forget()
        hand_off(prefill, decode, tokens, **options)


def refused(prefill, decode, reason, tokens=TOKENS):
    prefill.forget(), decode.forget()
    with pytest.raises(akv.IncompatiblePeerError, match=reason):
        hand_off(prefill, decode, tokens)
    assert all((rank.memory.view(torch.uint8) == JUNK).all() for rank in decode.ranks)


def with_layers(make):
    """Build a model of only the layers that `make(config, prefix)` returns by name."""

    def build(config):
        root = torch.nn.Module()
        root.layers = torch.nn.ModuleList(
            torch.nn.ModuleDict(make(config, f"layers.{number}")) for number in range(2)
        )
        return root

    return build


def ids(value):
    if isinstance(value, dict):
        return " ".join(f"{name}={each}" for name, each in value.items()) or "default"
    return getattr(value, "__name__", None)


def usual():
    """The default engine, which is made once, with no request."""
    _usual().forget()
    return _usual()


_usual = cache(engine)


class TestAttention:
    @pytest.fixture
    def _triton(self, monkeypatch):
        """Its kernel runs in Triton's interpreter, once it has asked which GPU that is."""
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    @pytest.mark.parametrize(
        "options",
        [
            *({"order": order} for order in ("LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")),
            {"block": 48},
            {"block": 64, "kernel_block": 16, "order": "LBNHC"},
            {"block": 64, "kernel_block": 32, "order": "LBHNC"},
            {"tp": 2, "order": "LBHNC"},
            {"tp": 4, "block": 32},
            {"pp": 2, "tp": 2},
        ],
        ids=ids,
    )
    def test_layouts_block_sizes_and_ranks_may_differ(self, options):
        both_ways(usual(), engine(**options))

    @pytest.mark.parametrize("tokens", [1, 15, 16, 17, 48, 49])
    def test_a_prompt_may_end_anywhere_in_a_block(self, tokens):
        both_ways(usual(), engine(block=48, kernel_block=16, order="LBHNC"), tokens)

    @pytest.mark.usefixtures("_triton")
    def test_a_gpus_backends_exchange_blocks_with_each_other_and_with_a_plug_in(self, monkeypatch):
        """FlashAttention's kernel is CUDA, so `write` stands in for it."""

        def write(key, value, keys, values, slots, *_):
            for cached, new in (keys, key), (values, value):
                cached[slots // cached.size(1), slots % cached.size(1)] = new

        monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", write, raising=False)
        triton = engine(backend="TRITON_ATTN", order="LBNHC")
        flash = engine(backend="FLASH_ATTN", order="LBHNC", block=32, tp=2)
        hand_off(triton, flash, 20)
        both_ways(flash, usual(), 40)

    def test_every_backend_that_is_taken_for_plain_exists(self):
        folder = Path(vllm.__file__).parent / "v1/attention/backends"
        source = "".join(path.read_text() for path in folder.rglob("*.py"))
        assert set(re.findall(r"^class (\w+)", source, re.MULTILINE)) >= attention._TOKEN_ROWS

    @pytest.mark.usefixtures("_triton")
    def test_scales_for_each_token_move_with_it_and_only_to_their_like(self):
        model = tiny_model(num_hidden_layers=1, num_key_value_heads=1)
        scaled = partial(engine, model, backend="TRITON_ATTN", kv_cache_dtype="int8_per_token_head")
        prefill = scaled()
        hand_off(prefill, scaled(block=32), 10)
        refused(prefill, engine(model), "format", 10)

    def test_mla_is_whole_on_every_rank(self):
        both_ways(engine(models.mla(), tp=2), engine(models.mla(), tp=4, block=32))

    def test_a_layer_that_reads_anothers_cache_is_not_described_twice(self):
        def sharing(config):
            model = initialize_model(config)
            first, second = config.compilation_config.static_forward_context.values()
            second.kv_sharing_target_layer_name = first.layer_name
            return model

        one, other = engine(build=sharing), engine(build=sharing, tp=2)
        for rank in *one.ranks, *other.ranks:  # as vLLM does before it registers the cache
            specs = rank.caches.kv_cache_groups[0].kv_cache_specs
            specs |= dict.fromkeys(rank.layers, next(iter(specs.values())))
            with rank.current():
                rank.cache = layout.cache_of(rank.config, rank.caches, rank.tensors)
        both_ways(one, other)


class TestBackendsThatShuffleABlock:
    @pytest.fixture(autouse=True)
    def _transposed(self, monkeypatch):
        """The plug-in keeps each head's block with its tokens last, as vLLM's CPU backend does."""

        def write(self, layer, key, value, kv_cache, slots):
            blocks, heads, size, content = kv_cache.shape
            tiles = kv_cache.view(blocks, heads, content, size)
            tiles[slots // size, :, :, slots % size] = torch.cat([key, value], -1)

        monkeypatch.setattr(TorchAttention, "do_kv_cache_update", write)

    def test_whole_kernel_blocks_move_between_any_block_sizes_and_ranks(self):
        both_ways(engine(order="LBHNC"), engine(order="LBHNC", block=48, kernel_block=16, tp=2))

    def test_kernel_blocks_of_another_size_are_refused(self):
        refused(engine(order="LBHNC"), engine(order="LBHNC", block=32), "tokens")

    def test_a_plain_backend_is_refused(self, monkeypatch):
        shuffling = engine(order="LBHNC")
        monkeypatch.undo()
        refused(shuffling, engine(order="LBHNC"), "format")


def without_kernels(config):
    """Have `paint` fill whole kernel blocks, since the backend's own writer cannot run here."""
    model = initialize_model(config)
    for layer in config.compilation_config.static_forward_context.values():
        layer.shuffles = True
    return model


class TestPackedBlocks:
    def test_heads_that_are_mixed_move_only_between_equal_ranks(self):
        rocm = partial(engine, build=without_kernels, backend="ROCM_ATTN", order="LBHNC")
        both_ways(rocm(tp=2), rocm(tp=2, block=32, kernel_block=16))
        refused(rocm(), rocm(tp=2), "head")

    def test_a_backend_that_is_not_known_moves_only_within_a_layout(self):
        cpu = partial(engine, build=without_kernels, backend="CPU_ATTN", block=32)
        both_ways(cpu(order="LBHNC"), cpu(order="BLHNC", tp=2))
        refused(cpu(order="LBHNC"), cpu(order="LBNHC"), "HND")

    @pytest.mark.skipif(vllm.__version__.startswith("0.35"), reason="it does not name the parts")
    def test_nvfp4_moves_by_head(self, monkeypatch):
        for name in "", ".decode", ".prefill", ".utils":
            monkeypatch.setitem(sys.modules, f"flashinfer{name}", mock.MagicMock())
        from vllm.v1.attention.backends.flashinfer import FlashInferBackend
        from vllm.v1.kv_cache_interface import KVQuantMode

        def quantized(config):
            model = without_kernels(config)
            for layer in config.compilation_config.static_forward_context.values():
                layer.kv_cache_dtype, layer.kv_cache_torch_dtype = "nvfp4", torch.uint8
                monkeypatch.setattr(layer.attn_backend, "customize_spec", customize)
            return model

        customize = FlashInferBackend.customize_spec
        one, other = (engine(build=quantized, order="LBHNC", tp=size) for size in (1, 2))
        [spec, _] = one.caches.kv_cache_groups[0].kv_cache_specs.values()
        assert spec.kv_quant_mode == KVQuantMode.NVFP4
        both_ways(one, other)


def with_indexers(config, kind=DeepseekV32IndexerCache):
    model = initialize_model(config)
    for number, layer in enumerate(model.model.layers):
        name = f"model.layers.{number}.self_attn.indexer"
        layer.self_attn.indexer = kind(132, torch.uint8, name, config.cache_config)
    return model


class TestSparseAndCompressedCaches:
    def test_an_indexer_moves_by_kernel_block(self):
        sparse = partial(engine, models.mla(), with_indexers, kernel_block=64)
        both_ways(sparse(block=64), sparse(block=128, tp=2))

    def test_an_indexer_that_is_packed_with_other_layers_does_too(self):
        from vllm.models.kimi_k3.common.dsa_cache import KimiK3IndexerCache

        def build(config, prefix):
            return {
                "indexer": KimiK3IndexerCache(
                    132, torch.uint8, f"{prefix}.indexer", config.cache_config
                )
            }

        packed = partial(engine, build=with_layers(build), order="BLHNC", kernel_block=64)
        both_ways(packed(block=64), packed(block=192, tp=2))

    @pytest.mark.parametrize("replay", [False, True])
    def test_compressed_rows_windows_and_rings(self, replay):
        from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache
        from vllm.models.deepseek_v4.compressor import CompressorStateCache
        from vllm.models.deepseek_v41.compressor import CompressorStateCache as Ring
        from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

        def build(config, prefix):
            sizes = config.cache_config
            return {
                "indexer": DeepseekV4IndexerCache(132, torch.uint8, f"{prefix}.indexer", sizes, 4),
                "state": CompressorStateCache(32, torch.float32, 4, f"{prefix}.state"),
                "ring": Ring(32, torch.float32, f"{prefix}.ring"),
                "window": DeepseekV4SWACache(
                    32, 40, torch.bfloat16, f"{prefix}.window", sizes, bounded_replay=replay
                ),
            }

        compressed = partial(
            engine, build=with_layers(build), block=64, order="BLHNC", max_model_len=256
        )
        prefill, decode = compressed(), compressed(tp=2)
        decode.compute(64)
        have = hand_off(prefill, decode, 90)
        groups = dict(enumerate(decode.caches.kv_cache_groups))
        [window] = (n for n, group in groups.items() if "layers.0.window" in group.layer_names)
        assert have[str(window)] == (0 if replay else 64)


class TestReplicatedHeads:
    """Each rank has one head, which may or may not be its neighbour's too."""

    def test_between_two_sizes_that_both_replicate(self):
        model = tiny_model(num_attention_heads=8)
        both_ways(engine(model, tp=4), engine(model, tp=8))

    def test_layers_with_different_counts(self):
        model = tiny_model(
            "gemma4_text",
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=models.WINDOW,
            num_key_value_heads=4,
            num_global_key_value_heads=2,
            global_head_dim=32,
            attention_k_eq_v=True,
            hidden_size_per_layer_input=0,
        )
        both_ways(engine(model, tp=2), engine(model, tp=4))

    def test_a_count_that_is_in_doubt_is_refused_and_never_guessed(self):
        model = tiny_model(attention_other_setting={"num_attention_groups": 4})
        both_ways(engine(model, tp=4), engine(model, tp=4))
        refused(engine(model, tp=2), engine(model, tp=4), "head")


def with_drafter(config):
    model, layers = initialize_model(config), config.compilation_config.static_forward_context
    own, targets = copy.copy(config), set(layers)
    own.model_config = config.speculative_config.draft_model_config
    model.draft_model = initialize_model(own, prefix="draft_model")
    for name in layers.keys() - targets:
        layers[name].is_draft_layer = True
    return model


def speculating(model=None, seed=1, **options):
    drafter = tiny_model(seed=seed, num_key_value_heads=4, head_dim=16, num_hidden_layers=1)
    config = {"method": "draft_model", "model": str(drafter), "num_speculative_tokens": 2}
    return engine(model, with_drafter, speculative_config=config, **options)


class TestDrafters:
    def test_its_heads_are_counted_apart_from_the_targets(self):
        both_ways(speculating(), speculating(tp=4))

    def test_one_side_may_have_none(self):
        both_ways(usual(), speculating(tp=2), drafts=False)

    def test_another_drafters_layers_stay_behind(self):
        both_ways(speculating(), speculating(seed=2), drafts=False)

    def test_speculation_on_one_side_widens_its_convolutions(self):
        ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
        one, other = engine(models.mamba()), engine(models.mamba(), speculative_config=ngram, tp=2)
        both_ways(one, other)


class TestContextParallelism:
    @pytest.mark.parametrize(
        "options",
        [
            {"tp": 4, "dcp": 2},
            {"tp": 4, "dcp": 2, "run": 4, "block": 32, "kernel_block": 16, "order": "LBHNC"},
            {"tp": 4, "dcp": 2, "run": 16},
        ],
        ids=ids,
    )
    def test_with_replicated_heads(self, options):
        both_ways(usual(), engine(**options))

    @pytest.mark.parametrize(
        "options",
        [{"tp": 4, "dcp": 4, "run": 8}, {"pcp": 2}, {"pcp": 2, "tp": 2, "dcp": 2}],
        ids=ids,
    )
    def test_between_sizes_and_interleaves(self, options):
        one, other = engine(models.mla(), tp=2, dcp=2), engine(models.mla(), **options)
        both_ways(one, other)
        both_ways(one, other, 1)

    def test_a_local_hit_counts_the_tokens_of_all_ranks(self):
        decode = engine(models.mla(), tp=2, dcp=2)
        decode.compute(80)
        assert hand_off(engine(models.mla()), decode, TOKENS) == {"0": 64}

    def test_an_indexer_that_is_interleaved_by_token_needs_its_counterpart(self):
        sparse = partial(engine, models.mla(), with_indexers, block=64)
        both_ways(sparse(tp=2, dcp=2), sparse(tp=4, dcp=2))
        refused(sparse(tp=2, dcp=2), sparse(tp=2, dcp=2, run=2), "format")
        refused(sparse(), sparse(tp=2, dcp=2), "format")

    def test_one_that_is_interleaved_by_block_does_not(self):
        sparse = partial(engine, models.mla(), with_indexers, block=64)
        both_ways(sparse(), sparse(tp=2, dcp=2, run=64))


def chunked(config, prefix):
    options = {"cache_config": config.cache_config, "prefix": f"{prefix}.attn"}
    return {"attn": ChunkedLocalAttention(1, 16, 1.0, 64, **options)}


class TestWindows:
    @pytest.mark.parametrize("tokens", [models.WINDOW - 1, 63, 64, 65, TOKENS])
    def test_only_what_the_next_token_sees_is_needed(self, tokens):
        both_ways(engine(models.windows()), engine(models.windows(), block=32, tp=2), tokens)

    def test_a_stage_may_lack_a_group(self):
        both_ways(engine(models.windows()), engine(models.windows(), pp=3))

    @pytest.mark.parametrize("local", [32, 144])
    def test_blocks_from_the_prefix_cache_are_left_alone(self, local):
        decode = engine(models.windows())
        decode.compute(local + 1)
        have = hand_off(engine(models.windows()), decode, TOKENS)
        assert min(have.values()) == local

    @pytest.mark.parametrize("tokens", [40, 129, TOKENS, 191])
    def test_chunked_attention_needs_only_the_last_chunk(self, tokens):
        def build(config):
            model = initialize_model(config)
            model.layers = with_layers(chunked)(config).layers
            return model

        both_ways(engine(build=build), engine(build=build, block=32), tokens)


class TestRecurrentState:
    @pytest.mark.parametrize(
        "model",
        [models.mamba, partial(models.mamba, groups=4), models.delta_net, models.short_convolution],
        ids=["mamba", "mamba with groups", "delta net", "short convolution"],
    )
    def test_ranks_and_layouts_may_differ(self, model):
        one, four = engine(model()), engine(model(), tp=4, conv="DS", enable_prefix_caching=False)
        both_ways(one, four)
        both_ways(four, engine(model(), tp=2, kernel_block=16, order="LBHNC"))

    def test_a_layer_that_is_not_known_moves_only_between_equal_ranks(self):
        def build(config):
            model = initialize_model(config)
            layer = model.model.layers[0].short_conv
            known = type(layer)
            own = {name: value for name, value in vars(known).items() if name[:2] != "__"}
            own.pop("get_kv_cache_spec", None)  # in which vLLM 0.36 says how it is divided
            layer.__class__ = type("Unknown", known.__bases__, own)
            return model

        unknown = partial(engine, models.short_convolution(), build)
        both_ways(unknown(tp=2), unknown(tp=2))
        refused(unknown(), unknown(tp=2), "rank")

    def test_state_is_loaded_where_attention_has_a_longer_local_hit(self):
        prefill, decode = (engine(models.mamba(), enable_prefix_caching=True) for _ in range(2))
        decode.compute(3 * decode.block + 5)  # which leaves no state at the end of a block
        have = hand_off(prefill, decode, 4 * decode.block + 1)
        assert sorted(have.values()) == [0, 3 * decode.block]

    @pytest.mark.parametrize("group", [0, 1])
    def test_a_block_that_others_may_read_is_never_loaded(self, group):
        decode = engine(models.mamba(), enable_prefix_caching=True)
        blocks, local = decode.admit(TOKENS)
        blocks.blocks[group][-1].ref_cnt += 1
        with pytest.raises(akv.PageError, match=f"shared block of vLLM's group {group}"):
            layout.have_of(decode.config, decode.caches, blocks, local, TOKENS)


class TestZeroing:
    """Memory starts full of NaNs, as another group of a hybrid model can leave it."""

    def nans(self, prefill, decode):
        """Load a prompt. Name the attention layers that then have a NaN in the request's blocks."""
        [rank] = decode.ranks
        blocks = load(prefill, decode, TOKENS)
        return {
            name
            for table, group in zip(blocks, rank.caches.kv_cache_groups, strict=True)
            for name in group.layer_names
            if rank.tensors[name][[block for block in table if block]].isnan().any()
        }

    def test_the_end_of_the_last_block_is_zeroed_in_a_hybrid(self):
        assert not self.nans(engine(models.mamba()), engine(models.mamba()))

    def test_so_is_the_start_of_a_window(self):
        prefill, decode = (engine(models.windows(), block=size) for size in (16, 64))
        [rank] = decode.ranks
        rank.caches.needs_kv_cache_zeroing = True
        rank.zeroer = layout.BlockZeroer(rank.config, rank.caches, rank.tensors)
        assert not self.nans(prefill, decode)

    def test_a_drafter_is_zeroed_and_nothing_that_vllm_would_not_zero(self):
        prefill = engine()
        assert self.nans(prefill, speculating()) == set(prefill.ranks[0].layers)

    def test_blocks_from_the_prefix_cache_are_not(self):
        decode = speculating()
        shared = decode.manager.get_block_ids(decode.compute(33).request_id)[0][:2]
        load(engine(), decode, TOKENS)
        assert all(tensor[shared].isnan().all() for tensor in decode.ranks[0].tensors.values())


class Reserved:
    """vLLM's reservation of CUDA virtual memory, as far as its extensible cache uses that."""

    granularity, physical_bytes = 1, 0

    def __init__(self, size, segment_capacities, **_):
        self.memory, self.starts = bytearray(size), [0, *accumulate(segment_capacities)]

    def resize_segments_(self, sizes, zero_new):
        self.sizes = sizes

    def segment_view(self, index):
        place = {"offset": self.starts[index], "count": self.sizes[index]}
        return torch.frombuffer(self.memory, dtype=torch.int8, **place)


@pytest.mark.parametrize("order", ["LBHNC", "BLHNC"])
def test_only_the_committed_segments_of_an_extensible_cache_are_registered(monkeypatch, order):
    """Each is one allocation of the driver's, and between them are addresses with no memory."""
    monkeypatch.setattr(extensible_kv_cache, "ExtensibleTensor", Reserved)
    [rank], order = engine(order=order).ranks, KVCacheLayout[order]
    extensible = extensible_kv_cache.ExtensibleKVCache(rank.caches, "cpu", order)
    extensible.commit(10)
    caches = replace(rank.caches, num_blocks=10)
    with rank.current():
        tensors = extensible.committed_views(caches, order)
        attn_utils.bind_kv_caches(tensors, rank.layers, caches, rank.config)
        described = layout.cache_of(rank.config, caches, tensors)
    segments = map(extensible.buffer.segment_view, range(len(extensible.segment_offsets)))
    spans = [(each.data_ptr(), each.data_ptr() + len(each)) for each in segments]
    assert allocations(described.internals.views) == spans


class TestRefusals:
    def check(self, manager, stores=False, **options):
        one = copy.copy(engine(**options) if options else usual())
        group = copy.copy(one.caches.kv_cache_groups[0])
        group.manager_config = SimpleNamespace(manager_cls=manager)
        caches = SimpleNamespace(transfer_groups=[group])
        layout.check(one.config, caches, stores=stores)

    @pytest.mark.parametrize(
        "manager",
        [managers.CrossAttentionManager, type("FromAPlugIn", (managers.FullAttentionManager,), {})],
    )
    def test_kinds_that_are_not_known(self, manager):
        with pytest.raises(akv.ConfigError, match=manager.__name__):
            self.check(manager)

    @pytest.mark.parametrize(
        ("manager", "options", "reason"),
        [
            (managers.MambaManager, {}, "MambaManager"),
            (managers.ChunkedLocalAttentionManager, {}, "ChunkedLocal"),
            (managers.FullAttentionManager, {"tp": 4, "dcp": 2}, "context parallelism"),
        ],
    )
    def test_what_stores_cannot_hold(self, manager, options, reason):
        self.check(manager, **options)
        with pytest.raises(akv.ConfigError, match=reason):
            self.check(manager, stores=True, **options)

    def test_attention_that_looks_ahead(self):
        def build(config, prefix):
            options = {"cache_config": config.cache_config, "prefix": f"{prefix}.attn"}
            return {"attn": PrefillPrefixLMAttention(1, 16, 1.0, **options)}

        with pytest.raises(akv.ConfigError, match=r"non-causal attention of layers\.0"):
            engine(build=with_layers(build))
