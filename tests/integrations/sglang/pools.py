"""A model for each kind of SGLang's pools: how it builds the pool, and what it writes there.

They write through the accessors that SGLang's layers use, and divide heads and channels as SGLang's
weight loaders do. They know nothing of akv.
"""

import ctypes
import json
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from tests.integrations.sglang.ranks import LAYERS, ON_CPU, REQUESTS, SIZE, truth

HALF = torch.bfloat16


def config_of(model_type, architecture, **settings):
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": 64, "num_attention_heads": 8}
    config = {"model_type": model_type, "architectures": [architecture]} | sizes | settings
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return ModelConfig(folder)


def bytes_of(tensor):
    return tensor.view(torch.uint8)


def own(rank, total):
    """The heads that a rank has of `total`. With too few, neighbours have the same one."""
    count, replicas = max(1, total // rank.width), max(1, rank.width // total)
    return slice(rank.number // replicas * count, (rank.number // replicas + 1) * count)


def count(rank, total):
    return len(range(total)[own(rank, total)])


def write_tokens(rank, name, buffer, locations, first, heads=None):
    """Write a row for each token from `first` on."""
    rows = bytes_of(buffer).view(len(buffer), count(rank, heads) if heads else 1, -1)
    whole = truth(name, rank.tokens, heads or 1, rows.shape[2])
    rows[locations[first:]] = whole[first:, own(rank, heads) if heads else slice(None)]


def write_pages(rank, name, buffer, locations, first, heads=None):
    """Write all of each page from the token `first` on, in a buffer with a row for each page."""
    pages = SimpleNamespace(**vars(rank) | {"tokens": -(-rank.tokens // rank.page)})
    write_tokens(
        pages, name, buffer, locations[:: rank.page] // rank.page, first // rank.page, heads
    )


def write_listed(rank, *kinds, name=None):
    """Write the items of some types of state, or of "kv", as SGLang's own back ends find them."""
    args = rank.args
    types = ["kv", *(each.value for each in args.state_types)]
    lists = [(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)]
    lists += zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
    numbers = [args.kv_layer_ids, *args.state_layer_ids]
    for entry, indices in enumerate([rank.pages, *rank.states]):
        layers, seen = numbers[entry] or range(len(lists[entry][0])), Counter()
        for address, length, size, layer in zip(*lists[entry], layers, strict=True):
            seen[layer] += 1
            for at, index in enumerate(indices[::-1].tolist() if types[entry] in kinds else []):
                assert index < length // size, f"SGLang's {types[entry]} has no item {index}"
                item = truth((name, entry, layer, seen[layer], at), size)
                ctypes.memmove(address + index * size, item.data_ptr(), size)


def window_start(rank, window, page):
    return max(rank.have, (rank.tokens - window) // page * page)


@dataclass
class Attention:
    heads: int = 4
    dim: int = 64
    value_dim: int = 64
    dtype: torch.dtype = HALF
    kind: type = pools.MHATokenToKVPool
    recipe: object = None  # makes the method that quantises the cache, given a rank
    window = None

    @cached_property
    def config(self):
        return config_of("llama", "LlamaForCausalLM", num_key_value_heads=self.heads)

    def sizes(self, rank):
        sizes = {"size": SIZE, "page_size": rank.page, "dtype": self.dtype, "head_dim": self.dim}
        return sizes | {"head_num": count(rank, self.heads)} | ON_CPU

    def pool(self, rank, layers=None, **sizes):
        layers = layers or rank.layers
        pool = self.kind(
            layer_num=len(layers),
            start_layer=layers.start,
            v_head_dim=self.value_dim,
            quant_method=self.recipe and self.recipe(rank),
            **self.sizes(rank) | sizes,
        )
        for scales in "native_k_scale_buffer", "native_v_scale_buffer":
            rank.unlisted += getattr(pool, scales, None) or []
        return pool

    def write(self, rank, pool, name):
        for attribute in "k", "v", "k_scale", "v_scale", "native_k_scale", "native_v_scale":
            buffers = getattr(pool, f"{attribute}_buffer", None) or []
            for layer, buffer in enumerate(buffers, pool.start_layer):
                write = write_tokens if len(buffer) == SIZE + pool.page_size else write_pages
                write(rank, (name, layer, attribute), buffer, rank.locations, rank.have, self.heads)

    def write_layer(self, rank, pool, layer, locations, first, heads):
        for role, buffer in zip("kv", pool.get_kv_buffer(layer), strict=True):
            write_tokens(rank, (layer, role), buffer, locations, first, heads)


@dataclass
class Windows(Attention):
    """The sliding layers have heads of their own number and size."""

    window: int = 40
    sliding: tuple = (0, 2, 3)
    sliding_heads: int = 2
    prefill_page: int = 0  # if it is not decode's, which then gets no more than either asks for

    @cached_property
    def config(self):
        heads = {"num_key_value_heads": self.heads, "swa_num_key_value_heads": self.sliding_heads}
        return config_of("llama", "LlamaForCausalLM", **heads)

    def pool(self, rank):
        return SWAKVPool(
            size_swa=SIZE,
            swa_attention_layer_ids=[layer for layer in rank.layers if layer in self.sliding],
            full_attention_layer_ids=[layer for layer in rank.layers if layer not in self.sliding],
            swa_head_num=count(rank, self.sliding_heads),
            swa_head_dim=32,
            token_to_kv_pool_class=self.kind,
            **self.sizes(rank),
        )

    def write(self, rank, pool, name):
        for layer in rank.layers:
            place = rank.locations, rank.have, self.heads
            if layer in self.sliding:
                pages = rank.page, self.prefill_page or rank.page
                start = max(window_start(rank, self.window, page) for page in pages)
                place = rank.window_locations, start, self.sliding_heads
            self.write_layer(rank, pool, layer, *place)
            if self.kind is pools.MHATokenToKVPoolMXFP8:
                for role, scales in zip("kv", pool.get_kv_scale_buffer(layer), strict=True):
                    write_tokens(rank, (layer, role, "scale"), scales, *place)


@dataclass
class Latent:
    dtype: torch.dtype = HALF
    kind: type = pools.MLATokenToKVPool
    window = None

    @cached_property
    def config(self):
        return config_of("deepseek_v3", "DeepseekV3ForCausalLM")

    def pool(self, rank, layers=None, **options):
        layers = layers or rank.layers
        sizes = {"size": SIZE, "page_size": rank.page, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
        place = {"layer_num": len(layers), "start_layer": layers.start}
        return self.kind(dtype=self.dtype, **sizes | place | ON_CPU | options)

    def write(self, rank, pool, name, layers=None):
        mine, rows = self.share(rank, 1 if pool.dcp_replicated else rank.engine.dcp)
        layers = layers or pool.model_layer_ids
        for layer, buffer in zip(layers, map(bytes_of, pool.kv_buffer), strict=True):
            if len(buffer):
                buffer[rows] = truth((name, layer), rank.tokens, *buffer.shape[1:])[mine]

    def share(self, rank, ranks):
        """Which tokens a rank keeps under decode context parallelism, and in which rows."""
        mine = rank.locations % ranks == rank.number % ranks
        mine[: rank.have] = False
        return mine, rank.locations[mine] // ranks


@dataclass
class Sparse(Latent):
    """MLA with a sparse indexer, which layer 2 does without. Pages are 64 times `pooled`."""

    kind: type = pools.DSATokenToKVPool
    pooled: int = 1
    spare_slots: int = 0
    fp4: bool = False

    def pool(self, rank, layers=None, **options):
        return super().pool(
            rank,
            layers,
            index_head_dim=128,
            kv_cache_dim=48,
            index_kpool=self.pooled,
            index_kpool_compress=True,
            tail_extra_slots=self.spare_slots,
            max_running_requests=REQUESTS,
            skip_topk_layers=[layer == 2 for layer in layers or rank.layers],
            use_fp4_indexer=self.fp4,
            **options,
        )

    def write(self, rank, pool, name, layers=None):
        super().write(rank, pool, name, layers)
        for index, layer in enumerate(layers or pool.model_layer_ids):
            if not len(keys := pool.index_k_with_scale_buffer[index]):
                continue
            kernel_pages = keys.view(-1, 64 * pool.index_bytes_per_token)
            write_pages(rank, (name, layer, "index"), kernel_pages, rank.locations, rank.have)
            if rank.tokens % self.pooled:
                positions = torch.arange(rank.tokens)[-(self.pooled - 1) :]
                tails = pool.get_compress_tail_buffers(pool.start_layer + index)
                for role, ring in enumerate(map(bytes_of, tails)):
                    rows = truth((name, layer, role), len(positions), ring.shape[2])
                    ring[rank.row, positions % ring.shape[1]] = rows


@dataclass
class Hybrid(Attention):
    """Full attention in layers 1 and 3, and recurrent state in the others."""

    def inputs(self):
        """Return the number and the width of the units in each input of the convolution."""
        raise NotImplementedError

    def pool(self, rank, kind=pools.HybridLinearKVPool, state=None, **options):
        rank.requests = pools.HybridReqToTokenPool(
            size=REQUESTS,
            mamba_size=REQUESTS,
            mamba_spec_state_size=REQUESTS,
            row_width=SIZE,
            cache_params=mambaish_config(self.config).mamba2_cache_params,
            mamba_layer_ids=[layer for layer in rank.layers if layer % 2 == 0],
            enable_mamba_extra_buffer=False,
            **ON_CPU | (state or {}),
        )
        return kind(
            full_attention_layer_ids=[layer for layer in rank.layers if layer % 2],
            mamba_pool=rank.requests.mamba_pool,
            start_layer=rank.layers.start,
            **self.sizes(rank) | options,
        )

    def write(self, rank, pool, name):
        for layer in rank.layers:
            if layer % 2:
                self.write_layer(rank, pool, layer, rank.locations, rank.have, self.heads)
            else:
                index = rank.requests.state.layer_map[layer]
                self.write_state(rank, layer, pool.mamba_pool.mamba_cache.at_layer_idx(index))

    def write_state(self, rank, layer, state):
        if (recurrent := state.temporal[rank.slot]).numel():
            whole = truth((layer, "state"), 8, recurrent[0].nbytes)
            bytes_of(recurrent).view(len(recurrent), -1)[:] = whole[own(rank, 8)]
        parts = [
            truth((layer, "conv", at), units, width, 3, 2)[own(rank, units)].flatten(0, 1)
            for at, (units, width) in enumerate(self.inputs())
        ]
        self.by_channel(state.conv[0][rank.slot])[:] = torch.cat(parts).view(HALF).squeeze(2)

    def by_channel(self, conv):
        return conv


class GatedDelta(Hybrid):
    @cached_property
    def config(self):
        return config_of(
            "qwen3_next",
            "Qwen3NextForCausalLM",
            num_key_value_heads=self.heads,
            full_attention_interval=2,
            linear_num_key_heads=4,
            linear_num_value_heads=8,
            linear_key_head_dim=8,
            linear_value_head_dim=16,
        )

    def inputs(self):
        return (4, 8), (4, 8), (8, 16)


class KimiDelta(Hybrid):
    @cached_property
    def config(self):
        layers = {"kda_layers": [1, 3], "full_attn_layers": [2, 4]}
        linear = layers | {"num_heads": 8, "head_dim": 8, "short_conv_kernel_size": 4}
        return config_of(
            "kimi_linear",
            "KimiLinearForCausalLM",
            num_key_value_heads=self.heads,
            linear_attn_config=linear,
            **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
        )

    def inputs(self):
        return [(8, 8)] * 3

    def by_channel(self, conv):
        return conv.T


@dataclass
class LatentHybrid(KimiDelta):
    """MLA in place of full attention."""

    latent: Latent = field(default_factory=Latent)

    def pool(self, rank):
        inner = self.latent.pool(rank, range(len(rank.layers) // 2))
        sparse = isinstance(self.latent, Sparse)
        return super().pool(rank, use_mla=True, use_dsa=sparse, full_kv_pool=inner)

    def write(self, rank, pool, name):
        self.latent.write(rank, pool.full_kv_pool, name, rank.layers[1::2])
        for layer, index in rank.requests.state.layer_map.items():
            self.write_state(rank, layer, pool.mamba_pool.mamba_cache.at_layer_idx(index))


@dataclass
class Mamba2(Hybrid):
    groups: int = 4

    @cached_property
    def config(self):
        return config_of(
            "falcon_h1",
            "FalconH1ForCausalLM",
            num_key_value_heads=self.heads,
            mamba_d_ssm=128,
            mamba_n_heads=8,
            mamba_d_head=16,
            mamba_d_state=8,
            mamba_n_groups=self.groups,
        )

    def inputs(self):
        return (8, 16), (self.groups, 8), (self.groups, 8)


class ShortConvolution(Hybrid):
    @cached_property
    def config(self):
        types = {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 4}
        return config_of("lfm2", "Lfm2ForCausalLM", num_key_value_heads=self.heads, **types)

    def inputs(self):
        return [(64, 1)]


class CompressedIndexer(GatedDelta):
    """Qwen's sparse attention, with the n-gram history and convolution of its embeddings."""

    def pool(self, rank):
        state = {"ngram_context_len": 3 if 0 in rank.layers else 0}
        state |= {"short_conv_layer_ids": [0] if 0 in rank.layers else []}
        return super().pool(
            rank,
            QSATokenToKVPool,
            state | {"short_conv_state_shape": (16, 3)},
            qsa_index_kv_heads=1,
            qsa_index_head_dim=32,
            qsa_compress_ratio=4,
            qsa_token_topk=64,
            num_request_slots=REQUESTS + 1,
        )

    def write(self, rank, pool, name):
        super().write(rank, pool, name)
        for layer in pool.full_attention_layer_id_mapping:
            keys = pool.get_qsa_compressed_k_buffer(layer).view(SIZE // rank.page + 1, -1)
            write_pages(rank, (layer, "index"), keys, rank.locations, rank.have)
        write_listed(rank, "qsa_pending")
        if 0 in rank.layers:
            state = rank.requests.state
            for role, slots in enumerate(
                [state.ngram_pool.context, *state.short_conv_pool.conv_state]
            ):
                bytes_of(slots[rank.slot]).view(-1)[:] = truth(role, slots[0].nbytes)


@dataclass
class MiniMax(Attention):
    """Layer 0 is dense, and the others have an indexer."""

    kind: type = pools.MiniMaxSparseKVPool
    dense: tuple = (0,)

    def pool(self, rank):
        sparse = [layer for layer in range(LAYERS) if layer not in self.dense]
        return self.kind(
            idx_head_dim=128,
            dense_layer_ids=list(self.dense),
            sparse_layer_ids=sparse,
            disable_value_sparse_layer_ids=sparse,
            start_layer=rank.layers.start,
            end_layer=rank.layers.stop,
            **self.sizes(rank),
        )

    def write(self, rank, pool, name):
        for layer in rank.layers:
            self.write_layer(rank, pool, layer, rank.locations, rank.have, self.heads)
            if layer not in self.dense:
                keys = pool.get_index_k_buffer(layer).view(SIZE // rank.page + 1, -1)
                write_pages(rank, (layer, "index"), keys, rank.locations, rank.have)


@dataclass
class PackedMiniMax(MiniMax):
    """A page has its keys, values and scales in one row, in NVFP4. Pages are 128."""

    kind: type = MiniMaxM3Nvfp4KVPool
    dense: tuple = ()
    dim: int = 128

    def write(self, rank, pool, name):
        write_listed(rank, "kv", name=own(rank, self.heads))
        write_listed(rank, "minimax_index_k")


class DeepSeekV4(Latent):
    """Each layer has a window, and a cache that is compressed by 4 or by 128. Pages are 256."""

    window = 128

    def pool(self, rank, layers=None):
        ratios, layers = [0] if layers else [4, 128, 4, 128], layers or rank.layers
        return DeepSeekV4TokenToKVPool(
            max_num_reqs=REQUESTS,
            swa_size=SIZE,
            c4_size=SIZE // 4,
            c128_size=SIZE // 128,
            c4_state_pool_size=SIZE // 256 * 8 + 8,
            c128_state_pool_size=0,
            page_size=256,
            swa_page_size=256,
            dtype=torch.float8_e4m3fn,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            qk_nope_head_dim=448,
            qk_rope_head_dim=64,
            indexer_head_dim=128,
            layer_num=len(layers),
            compression_ratios=ratios,
            start_layer=layers.start,
            end_layer=layers.stop,
            full_size=SIZE,
            **ON_CPU,
        )

    def write(self, rank, pool, name):
        full = rank.locations, rank.have
        window = rank.window_locations, window_start(rank, self.window, rank.page)
        for layer in rank.layers:
            ratio, index, compressed = pool.layer_mapping[layer]
            write_pages(rank, (layer, "kv"), compressed.kv_buffer[index], *full)
            recent = pool.swa_kv_pool.kv_buffer[layer - rank.layers.start]
            write_pages(rank, (layer, "window"), recent, *window)
            states = pool.compress_state_pools[layer], pool.indexer_compress_state_pools[layer]
            if ratio == 4:
                keys = pool.index_pools[4].index_k_with_scale_buffer[index]
                write_pages(rank, (layer, "index"), keys, *full)
                for role, state in enumerate(states):
                    write_pages(rank, (layer, role), self.rings(state, state.ring_size), *window)
            elif rank.tokens % 128:
                (block,) = states[0].transfer_indices(rank.row, rank.tokens)
                pending = bytes_of(self.rings(states[0], 128)[block])
                pending[:] = truth((layer, "pending"), len(pending))

    def rings(self, state, size):
        rows = state.kv_score_buffer.kv_score
        return rows[: len(rows) // size * size].view(len(rows) // size, -1)


@dataclass
class Drafter:
    """A drafter of one layer, whose pool has the target's page numbers."""

    model: object

    def worker(self, rank, pool=None):
        options = {}
        if (dcp := rank.engine.dcp) > 1 and type(self.model) is not Latent:  # it has every token
            options = {"size": SIZE, "page_size": rank.page * dcp}
            options |= {"dcp_replicated": True} if type(self.model) is Sparse else {}
        pool = pool or self.model.pool(rank, range(1), **options)
        runner = SimpleNamespace(model_config=self.model.config)
        return SimpleNamespace(
            primary_draft_kv_pool=pool, weight_update_runners=lambda: [("draft", runner)]
        )

    def write(self, rank):
        self.model.write(rank, rank.draft_worker.primary_draft_kv_pool, "drafter")


class WindowDrafter(Drafter):
    """DeepSeek V4's, which has only a window, with the target's page numbers for that."""

    def worker(self, rank):
        pool = self.model.pool(rank, range(1))
        pool.register_mapping(rank.pool.full_to_swa_index_mapping)
        return super().worker(rank, pool)

    def write(self, rank):
        (pages,) = rank.draft_worker.primary_draft_kv_pool.swa_kv_pool.kv_buffer
        start = window_start(rank, self.model.window, rank.page)
        write_pages(rank, "drafter", pages, rank.window_locations, start)
