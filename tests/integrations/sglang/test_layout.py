"""Real bytes between SGLang's real pools, most of which no server can use on a CPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import append_state_component
from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as fp4
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

import akv
from akv.integrations.sglang.layout import PoolLayout
from akv.planning.group_plan import SOURCE
from akv.planning.peer_plan import PeerPlan
from tests.integrations.sglang.pools import (
    Attention,
    CompressedIndexer,
    DeepSeekV4,
    Drafter,
    GatedDelta,
    KimiDelta,
    Latent,
    LatentHybrid,
    Mamba2,
    MiniMax,
    PackedMiniMax,
    ShortConvolution,
    Sparse,
    WindowDrafter,
    Windows,
)
from tests.integrations.sglang.ranks import LAYERS, Engine, hand_off

FP8, FP4, MXFP8 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, pools.MHATokenToKVPoolMXFP8


def nvfp4(native):
    def recipe(rank):
        method = fp4.NVFP4KVCacheMethod(LAYERS, "cpu", rank.page, native_scale_layout=native)
        method.configure_attention_backends("trtllm_mha", "trtllm_mha")
        return method

    return Attention(dtype=FP4, recipe=recipe)


# Each with its page size.
KINDS = {
    "attention": (Attention(), 16),
    "two-heads": (Attention(heads=2), 16),
    "narrow-values": (Attention(value_dim=32), 16),
    "pages-of-one": (Attention(), 1),
    "fp8": (Attention(dtype=FP8), 16),
    "mxfp8": (Attention(dtype=FP8, kind=MXFP8), 16),
    "mxfp8-interleaved": (Attention(dtype=FP8, kind=MXFP8), 128),
    "nvfp4": (nvfp4(native=False), 16),
    "nvfp4-native": (nvfp4(native=True), 16),
    "mxfp4": (Attention(dtype=FP4, recipe=lambda _: fp4.FP4MXBlock16KVCacheMethod()), 16),
    "mla": (Latent(), 16),
    "mla-fp8": (Latent(dtype=FP8), 1),
    "windows": (Windows(), 16),
    "windows-in-pages-of-one": (Windows(), 1),
    "windows-alone": (Windows(sliding=(0, 1, 2, 3)), 16),
    "windows-mxfp8": (Windows(dtype=FP8, kind=MXFP8), 16),
    "gated-delta": (GatedDelta(), 16),
    "kimi-delta": (KimiDelta(), 16),
    "mamba2": (Mamba2(), 1),
    "mamba2-one-group": (Mamba2(groups=1), 16),
    "short-convolution": (ShortConvolution(), 16),
    "mla-and-state": (LatentHybrid(), 16),
    "sparse": (Sparse(), 64),
    "sparse-fp4": (Sparse(fp4=True), 64),
    "sparse-pooled": (LatentHybrid(latent=Sparse(pooled=4)), 256),
    "compressed-indexer": (CompressedIndexer(), 16),
    "minimax": (MiniMax(), 16),
    "deepseek-v4": (DeepSeekV4(), 256),
}
TOPOLOGIES = {
    "equal": ({}, {}),
    "split": ({"tp": 2}, {"tp": 4}),
    "merged": ({"tp": 4}, {}),
    "stages-to-dp": ({"pp": 2}, {"tp": 4, "dp": 2}),
}


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("kind", KINDS)
async def test_decode_gets_exactly_its_share(kind, topology):
    model, page = KINDS[kind]
    prefill, decode = (Engine(model, page=page, **sizes) for sizes in TOPOLOGIES[topology])
    await hand_off(prefill, decode, 1, 512, 811, (535, 512))


@pytest.mark.parametrize("sizes", [(1, 16), (16, 1), (16, 64), (24, 16)], ids=str)
@pytest.mark.parametrize("kind", ["attention", "mxfp8", "mla", "windows", "gated-delta"])
async def test_page_sizes_may_differ(kind, sizes):
    model = Windows(prefill_page=sizes[0]) if kind == "windows" else KINDS[kind][0]
    prefill, decode = Engine(model, page=sizes[0]), Engine(model, tp=2, page=sizes[1])
    await hand_off(prefill, decode, 1, 203, (203, 64))


@pytest.mark.parametrize("page", [1, 16])
async def test_prompts_and_prefixes_around_the_windows_edge(page):
    engine = Engine(Windows(), page=page)
    await hand_off(engine, engine, 39, 40, 41, 55, 56, 57, (57, 16), (57, 48), (104, 48), (64, 64))


class TestContextParallelism:
    @pytest.mark.parametrize("kind", ["two-heads", "windows", "gated-delta", "sparse"])
    async def test_prefills_ranks_are_replicas(self, kind):
        model, page = KINDS[kind]
        await hand_off(Engine(model, tp=4, cp=2, page=page), Engine(model, page=page), 150)

    @pytest.mark.parametrize("size", [2, 4])
    @pytest.mark.parametrize("kind", ["mla", "mla-fp8", "mla-and-state", "sparse"])
    async def test_prefills_ranks_take_tokens_in_turn(self, kind, size):
        model, page = KINDS[kind]
        engines = Engine(model, tp=4, dcp=size, page=page), Engine(model, tp=2, page=page)
        await hand_off(*engines, 5, 512, 811, (535, 512))

    @pytest.mark.parametrize("drafter", [Latent(), Sparse(), Attention()], ids=repr)
    async def test_a_drafter_may_have_every_token(self, drafter):
        model = Sparse() if isinstance(drafter, Sparse) else Latent()
        decode = Engine(model, page=64, drafter=Drafter(drafter))
        await hand_off(replace(decode, tp=2, dcp=2), decode, 811, (535, 512))


class TestDrafters:
    DRAFTER = Drafter(Attention(heads=2, dim=32))

    @pytest.mark.parametrize("topology", TOPOLOGIES)
    @pytest.mark.parametrize("kind", ["attention", "windows", "gated-delta", "mla"])
    async def test_its_cache_moves_with_the_targets(self, kind, topology):
        engines = (Engine(KINDS[kind][0], drafter=self.DRAFTER, **s) for s in TOPOLOGIES[topology])
        await hand_off(*engines, 150, (150, 64))

    @pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
    async def test_one_side_may_have_none(self, side):
        engines = [Engine(Attention()), Engine(Attention(), tp=2)]
        engines[side].drafter = self.DRAFTER
        await hand_off(*engines, 150, draft=False)

    async def test_decode_alone_may_have_one_and_a_longer_index_tail_for_it(self):
        prefill = Engine(LatentHybrid(latent=Sparse(pooled=4)), page=256)
        model = LatentHybrid(latent=Sparse(pooled=4, spare_slots=3))
        decode = Engine(model, page=256, drafter=Drafter(model.latent))
        await hand_off(prefill, decode, 2, 300, 301, 303, draft=False)

    async def test_another_drafters_cache_stays_behind(self):
        prefill = Engine(Attention(), drafter=self.DRAFTER)
        decode = replace(prefill, flags={"speculative_algorithm": "EAGLE3"})
        await hand_off(prefill, decode, 150, draft=False)

    async def test_its_window_moves_with_the_targets(self):
        prefill = Engine(DeepSeekV4(), pp=2, page=256, drafter=WindowDrafter(DeepSeekV4()))
        await hand_off(prefill, replace(prefill, pp=1, tp=2), 811)


class UnknownConvolution(GatedDelta):
    """As a model that does not tell SGLang which inputs its convolution has."""

    def pool(self, rank):
        pool = super().pool(rank)
        pool.mamba_pool.conv_shard_groups = None
        return pool


class TestBetweenEqualsOnly:
    async def test_a_convolution_that_is_not_understood(self):
        engine = Engine(UnknownConvolution(), tp=2)
        await hand_off(engine, engine, 150)
        with pytest.raises(akv.IncompatiblePeerError, match=r"conv.*one of 2 ranks"):
            await hand_off(engine, replace(engine, tp=4), 150)

    async def test_heads_that_the_config_does_not_explain(self):
        model = Attention(heads=8)
        model.config = Attention(heads=1).config
        await hand_off(Engine(model, tp=2), Engine(model, tp=2), 150)
        with pytest.raises(akv.IncompatiblePeerError, match="one of 2 ranks"):
            await hand_off(Engine(model, tp=2), Engine(model, tp=4), 150)

    async def test_pages_that_pack_several_heads(self):
        prefill = Engine(PackedMiniMax(), tp=2, pp=2, page=128)
        await hand_off(prefill, replace(prefill, pp=1), 300, (300, 128))
        with pytest.raises(akv.IncompatiblePeerError, match="one of 2 ranks"):
            await hand_off(prefill, replace(prefill, tp=4), 300)

    async def test_buffers_whose_layers_are_not_known(self, monkeypatch):
        monkeypatch.setattr(DeepSeekV4TokenToKVPool, "get_device_pool_infos", lambda _: ())
        prefill = Engine(DeepSeekV4(), page=256)
        await hand_off(prefill, replace(prefill, tp=2), 5, 512, 811)
        # Both stages are refused, and either may be the first.
        with pytest.raises(akv.IncompatiblePeerError, match=r"of 2 layers from [02]: the receiver"):
            await hand_off(replace(prefill, pp=2), prefill, 300)

    @pytest.mark.parametrize("kind", ["nvfp4-native", "compressed-indexer"])
    async def test_pages_that_cannot_be_cut(self, kind):
        model, page = KINDS[kind]
        with pytest.raises(akv.IncompatiblePeerError):
            await hand_off(Engine(model, page=page), Engine(model, page=2 * page), 150)

    async def test_two_kinds_of_fp8_that_are_both_stored_as_bytes(self):
        engines = (Engine(Attention(dtype=dtype)) for dtype in (FP8, torch.float8_e5m2))
        with pytest.raises(akv.IncompatiblePeerError, match="float8_e5m2"):
            await hand_off(*engines, 150)


class TestRefusals:
    @pytest.fixture
    def rank(self):
        return Engine(Attention()).ranks()[0].start("decode")

    def describe(self, rank):
        with rank.configured():
            return PoolLayout(rank.scheduler, rank.args)

    @pytest.mark.parametrize("kind", [StateType.DSV4_C128, StateType.DSA, StateType.MAMBA])
    def test_a_buffer_that_is_not_understood(self, rank, kind):
        rank.pool.extra = extra = torch.zeros(10, 24, dtype=torch.uint8)
        append_state_component(rank.args, kind, [extra.data_ptr()], [240], [24], layer_ids=[3])
        with pytest.raises(akv.ConfigError, match=f"'{kind.value}' buffer of layer 3"):
            self.describe(rank)

    def test_a_buffer_that_is_in_no_pool(self, rank):
        extra = torch.zeros(10, 24, dtype=torch.uint8)
        append_state_component(rank.args, StateType.REQUEST_ROW, [extra.data_ptr()], [240], [24])
        with pytest.raises(akv.ConfigError, match="'request_row' buffer"):
            self.describe(rank)

    def test_pages_of_another_size_than_the_tensors_show(self, rank):
        rank.args.kv_item_lens[2] *= 2
        with pytest.raises(akv.ConfigError, match="'kv' buffer with items of 16384 bytes"):
            self.describe(rank)

    def test_a_pool_that_is_not_known(self):
        (rank,) = Engine(Latent(kind=pools.MLATokenToKVPoolFP4)).ranks()
        with pytest.raises(akv.ConfigError, match="MLATokenToKVPoolFP4"):
            rank.start("prefill")

    @pytest.mark.parametrize(
        ("flag", "value"),
        [
            ("enable_unified_memory", True),
            ("enable_hisparse", True),
            ("enable_kv_cache_sharding", True),
            ("disaggregation_decode_host_receive_threshold", 0.5),
        ],
    )
    def test_a_mode_that_keeps_pages_elsewhere(self, rank, flag, value):
        rank.engine.flags[flag] = value
        with pytest.raises(akv.ConfigError, match=f"--{flag.replace('_', '-')}"):
            self.describe(rank)

    @pytest.mark.parametrize("kind", ["attention", "deepseek-v4"])
    def test_decode_context_parallelism_without_mla(self, kind):
        model, page = KINDS[kind]
        with pytest.raises(akv.ConfigError, match="--dcp-size"):
            Engine(model, tp=2, dcp=2, page=page).ranks()[0].start("decode")

    def test_a_prefix_cache_that_would_keep_rows_behind_the_window(self):
        flags = {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True}
        Engine(Windows(), page=16, flags=flags).ranks()[0].start("decode")
        with pytest.raises(akv.ConfigError, match="sliding window and --page-size 1"):
            Engine(Windows(), page=1, flags=flags).ranks()[0].start("decode")

    def test_deepseek_v4_as_it_is_on_amds_gpus(self, monkeypatch):
        gate = "sglang.srt.layers.attention.dsv4.unified_kv_gate.is_unified_kv_triton"
        monkeypatch.setattr(gate, lambda: True)
        with pytest.raises(akv.ConfigError, match="unified_kv attention"):
            Engine(DeepSeekV4(), page=256).ranks()[0].start("decode")

    def test_an_indexer_whose_tokens_are_sharded(self, monkeypatch):
        monkeypatch.setattr("sglang.srt.layers.dcp.layout._dsa_shards_index_k", True)
        with pytest.raises(akv.ConfigError, match="sharded indexer"):
            Engine(Sparse(), tp=2, dcp=2, page=64).ranks()[0].start("prefill")

    def test_indices_that_do_not_fit_the_prompt(self):
        rank = Engine(Windows()).ranks()[0].start("decode")
        rank.admit(150, 0, seed=0)
        with pytest.raises(akv.PageError, match="9 pages of 16 for the tokens from 0 to 150"):
            rank.layout.tables(rank.pages[1:], rank.states, tokens=150)
        with pytest.raises(akv.PageError, match="3 pages of 16 for the tokens from 96 to 150"):
            rank.layout.tables(rank.pages, [rank.states[0][1:]], tokens=150)
        with pytest.raises(akv.PageError, match=r"no indices.*swa"):
            rank.layout.tables(rank.pages, None, tokens=150)


@pytest.mark.parametrize(
    ("kind", "ready"), [("attention", 128), ("gated-delta", 128), ("windows", 96)]
)
def test_chunks_move_before_the_last_up_to_the_window(kind, ready):
    rank = Engine(KINDS[kind][0]).ranks()[0].start("prefill")
    assert rank.layout.ready(np.arange(1, 9), tokens=150)[1] == ready


@pytest.mark.parametrize(("decode", "width"), [(1, 512), (2, 256)])
def test_pages_of_one_token_are_planned_once_for_all_layers(decode, width):
    """A plan has an offset for each token, and not one for each layer, or for each head."""
    sides = [Engine(Attention(), tp=tp, page=1).ranks()[0].start("decode") for tp in (1, decode)]
    plan = PeerPlan(*(side.layout.cache.internals.layout for side in sides))
    (group,) = plan.groups
    tiles = group.wanted((0, len(group.pairs)), 0, 2000, 2000)
    (block,) = plan.describe(SOURCE, tiles, [np.arange(1, 2001)]).blocks
    assert (len(block.bases), len(block.offsets), block.width) == (2 * LAYERS, 2000, width)


def test_addresses_without_memory_behind_them_are_left_out():
    (rank,) = Engine(Sparse(), page=64).ranks()
    with rank.configured():  # as when SGLang sizes the pool after it has captured its graphs
        rank.pool.finalize_backing(SimpleNamespace(max_total_num_tokens=640))
    assert rank.start("decode").layout.cache.pages == 11
