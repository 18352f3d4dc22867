"""What the tensors in SGLang's pools hold: their layers, their axes, and this rank's share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.configs.falcon_h1 import FalconH1Config
from sglang.srt.configs.granitemoehybrid import GraniteMoeHybridConfig
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.mamba2 import Mamba2Config
from sglang.srt.configs.nemotron_h import NemotronHConfig
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

import akv
from akv.integrations.sglang.regions import KV

Shards = Mapping[str, tuple[int, int]]

# These match exactly, since a subclass may keep more state, or keep it elsewhere.
_MHA = pools.MHATokenToKVPool, pools.MHATokenToKVPoolMXFP8
_HYBRID = pools.HybridLinearKVPool, QSATokenToKVPool
PACKED = DeepSeekV4TokenToKVPool, MiniMaxM3Nvfp4KVPool
"""Pools whose pages akv does not look into."""

_MAMBA2 = FalconH1Config, GraniteMoeHybridConfig, Mamba2Config, NemotronHConfig


class PoolPart(NamedTuple):
    """One tensor of a pool. SGLang's indices of that `kind` address its first axis."""

    kind: str
    layer: int
    role: str
    tensor: torch.Tensor
    axes: str
    shards: Shards
    format: str = ""
    tokens_per_row: int = 1
    optional: bool = False

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    @property
    def stride(self) -> int:
        return self.tensor.stride(0) * self.tensor.itemsize


class Split(NamedTuple):
    """This rank's place among those that divide something between them."""

    rank: int
    size: int

    @classmethod
    def in_group(cls, group: str) -> "Split":
        """Return this rank's place in one of SGLang's parallel groups, such as "attn_tp"."""
        parallel = get_parallel()
        return cls(getattr(parallel, f"{group}_rank"), getattr(parallel, f"{group}_size"))

    def of(self, own: int, total: int | None = None) -> tuple[int, int] | None:
        """Return the shard of a rank that has `own` of `total`, if they fit an even division.

        If `total` is less than the number of ranks, neighbouring ranks are replicas.
        """
        total = own * self.size if total is None else total
        fits = own * self.size == total or (own == 1 and total and self.size % total == 0)
        return (self.rank * total // self.size, total) if fits else None

    def opaque(self, part: PoolPart) -> PoolPart:
        """Make `part` move only between ranks with the same number, in splits of the same size."""
        return part._replace(
            tensor=part.tensor.unsqueeze(-1),
            axes=f"{part.axes} rank",
            shards={"rank": (self.rank, self.size)},
            format=f"{part.format} one of {self.size} ranks".strip(),
        )


def buffers_of(parts: Sequence[PoolPart]) -> list[akv.Buffers]:
    """Describe the parts, without the spare pages that SGLang never gives to a request."""
    pages = min(len(part.tensor) for part in parts)
    return [
        akv.Buffers(
            {part.layer: part.tensor[:pages]},
            part.axes,
            role=part.role,
            shards=part.shards,
            interleave=1 if "token" in part.shards else None,
            tokens_per_row=part.tokens_per_row,
            format=part.format,
            optional=part.optional,
        )
        for part in parts
    ]


def attention_parts(pool: Any, model: Any, split: Split) -> Iterator[PoolPart]:
    """Describe a pool's keys and values. `model` is a `ModelConfig`."""
    if type(pool) in PACKED:
        return
    if type(pool) is SWAKVPool:
        for kind, inner, sliding in (KV, pool.full_kv_pool, False), ("swa", pool.swa_kv_pool, True):
            layers = [n for n, (_, its) in pool.layers_mapping.items() if its == sliding]
            heads = model.get_swa_num_kv_heads(1) if sliding else model.get_num_kv_heads(1)
            yield from _layers(inner, kind, layers, split, heads)
        return
    if type(pool) in _HYBRID:
        pool, layers = pool.full_kv_pool, list(pool.full_attention_layer_id_mapping)
    else:
        pool = pool.main_pool if type(pool) is pools.MiniMaxSparseKVPool else pool
        layers = [pool.start_layer + n for n in range(getattr(pool, "layer_num", 0))]
    kind = "swa" if pool.follows_target_swa_ids else KV
    yield from _layers(pool, kind, layers, split, model.get_num_kv_heads(1))


def _layers(
    pool: Any, kind: str, layers: Sequence[int], split: Split, heads: int
) -> list[PoolPart]:
    if type(pool) in _MHA:
        return list(_heads(pool, kind, layers, split, heads))
    if type(pool) is pools.MLATokenToKVPool:
        return list(_latents(pool, kind, layers))
    if type(pool) is pools.DSATokenToKVPool:
        return [*_latents(pool, kind, layers), *_indexer(pool, kind, layers)]
    raise akv.ConfigError(f"akv cannot move the cache of SGLang's {type(pool).__name__}")


def _heads(
    pool: Any, kind: str, layers: Sequence[int], split: Split, total: int
) -> Iterator[PoolPart]:
    encoding = encoding_of(pool)
    shard = split.of(pool.head_num, total)
    for role, attribute in (
        ("key", "k_buffer"),
        ("value", "v_buffer"),
        ("key scale", "k_scale_buffer"),
        ("value scale", "v_scale_buffer"),
        ("key native scale", "native_k_scale_buffer"),
        ("value native scale", "native_v_scale_buffer"),
    ):
        for layer, tensor in zip(layers, getattr(pool, attribute, None) or (), strict=False):
            if tensor.dim() <= 3:  # a row for each token
                pages = _paged(pool, tensor.view(len(tensor), pool.head_num, -1))
                part = PoolPart(kind, layer, role, pages, "page token head dim", {}, encoding)
            else:  # a kernel's own order within each head of a page
                pages, tag = tensor.flatten(2), f"{encoding} {list(tensor.shape[2:])}"
                part = PoolPart(kind, layer, role, pages, "page head cell", {}, tag)
            yield part._replace(shards={"head": shard}) if shard else split.opaque(part)


def _latents(pool: Any, kind: str, layers: Sequence[int]) -> Iterator[PoolPart]:
    encoding = encoding_of(pool)
    parallel, shards = get_parallel(), {}
    if pool.rows_are_dcp_collapsed:  # the ranks take one token each in turn
        shards = {"token": (parallel.attn_dcp_rank, parallel.attn_dcp_size)}
    for layer, tensor in zip(layers, pool.kv_buffer, strict=True):
        if len(tensor):  # a layer may use another's
            pages = _paged(pool, tensor.flatten(1))
            yield PoolPart(kind, layer, "latent", pages, "page token dim", shards, encoding)


def _indexer(pool: Any, kind: str, layers: Sequence[int]) -> Iterator[PoolPart]:
    """Describe a sparse indexer's keys.

    Its kernel has pages of its own, with keys and scales in an order that depends on the GPU.

    Under decode context parallelism every rank has all the keys, so several of the kernel's pages
    make one of SGLang's.
    """
    ranks = get_parallel().attn_dcp_size if pool.rows_are_dcp_collapsed else 1
    tokens = pool.index_page_size * pool.index_kpool
    encoding = index_encoding_of(pool)
    for index, layer in enumerate(layers):
        if not len(keys := pool.index_k_with_scale_buffer[index]):
            continue
        kernel_pages = keys.view(-1, pool.index_page_size * pool.index_bytes_per_token)
        pages = _in_runs(kernel_pages, pool.page_size * ranks // tokens)
        yield PoolPart(kind, layer, "index key", pages, "page token cell", {}, encoding, tokens)
        if pool.kpool_use_compress:
            tails = pool.get_compress_tail_buffers(pool.start_layer + index)
            for role, ring in zip(("index tail", "index tail score"), tails, strict=True):
                yield PoolPart("dsa_tail", layer, role, ring, "page slot dim", {})


def encoding_of(pool: Any) -> str:
    """Say how a pool's keys and values, or its latents, are encoded. FP8 is held as plain bytes."""
    if type(pool) in _MHA:
        return f"{_name(pool.dtype)} {pool.quant_method.name}"
    return _name(pool.dtype) + (" with ue8m0 scales" if pool.kv_scale_ue8m0 else "")


def index_encoding_of(pool: Any) -> str:
    """Say how the keys of a pool's sparse indexer are encoded."""
    return ("fp4" if pool.use_fp4_indexer else "fp8") + (" for AMD" if torch.version.hip else "")


def packed_layers(pool: Any) -> dict[int, int]:
    """Return the layer of the buffer at each address, where `KVArgs` does not give it."""
    if type(pool) is not DeepSeekV4TokenToKVPool:
        return {}
    found: list[tuple[int, torch.Tensor]] = []
    for info in pool.get_device_pool_infos():
        found += zip(info.layer_ids, getattr(info.buffer_info, "buffers", ()), strict=False)
    if pool.request_window is not None:
        found += zip(pool.swa_layer_ids(), pool.request_window.state.kv_buffer, strict=True)
    for states in pool.compress_state_pools, pool.indexer_compress_state_pools:
        found += [(n, each.kv_score_buffer.kv_score) for n, each in enumerate(states) if each]
    return {tensor.data_ptr(): layer for layer, tensor in found}


def recurrent_parts(pool: Any, model: Any, split: Split) -> Iterator[PoolPart]:
    """Describe a `MambaPool`, which all kinds of recurrent and convolution state use."""
    state, axis = pool.mamba_cache, 1 + pool.conv_slice_axis
    axes = "page channel tap" if axis == 1 else "page tap channel"
    for index, layer in enumerate(pool.mamba_layer_ids):
        if (temporal := state.temporal[index]).numel():
            shards = {"head": (split.rank * temporal.shape[1], split.size * temporal.shape[1])}
            yield PoolPart(
                "mamba", layer, "recurrent", temporal.flatten(2), "page head cell", shards
            )
        for number, conv in enumerate(each[index] for each in state.conv if each.numel()):
            whole = PoolPart("mamba", layer, f"conv {number}", conv, axes, {})
            sections = _sections(pool, model, split) if len(state.conv) == 1 else []
            widths = [width for width, _ in sections]
            if sum(widths) != conv.shape[axis]:
                yield split.opaque(whole)
                continue
            for at, tensor in enumerate(conv.split(widths, axis)):
                shards = {"channel": sections[at][1]}
                yield whole._replace(role=f"conv section {at}", tensor=tensor, shards=shards)


def _sections(pool: Any, model: Any, split: Split) -> list[tuple[int, tuple[int, int]]]:
    """Return the width and shard of each run of a convolution's channels, if they are known.

    Its inputs lie side by side, such as query, key and value, and each is divided by itself.
    """
    config = mambaish_config(model)
    shape = config.mamba2_cache_params.shape
    if pool.conv_shard_groups:
        inputs = [(channels, channels) for channels in pool.conv_shard_groups]
    elif isinstance(config, _MAMBA2):  # x, B and C, of which the last two are divided by group
        groups = getattr(config, "n_groups", None) or config.mamba_n_groups
        inputs = [(shape.intermediate_size,) * 2, *[(groups * shape.state_size, groups)] * 2]
    elif getattr(shape, "conv_dim", None) == getattr(shape, "intermediate_size", 0):
        inputs = [(shape.conv_dim, shape.conv_dim)]
    else:
        return []
    sections = []
    for channels, units in inputs:
        own, width = max(1, units // split.size), channels // units
        if (shard := split.of(own, units)) is None:
            return []
        sections.append((own * width, (shard[0] * width, channels)))
    return sections


def _paged(pool: Any, rows: torch.Tensor) -> torch.Tensor:
    """Split rows into pages, leaving out those for which the pool has only reserved addresses."""
    return _in_runs(rows[: pool.size + pool.page_size], pool.page_size)


def _in_runs(rows: torch.Tensor, length: int) -> torch.Tensor:
    """Split the first axis in two, and leave out a last run that is short."""
    return torch.unflatten(rows[: len(rows) // length * length], 0, (-1, length))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
