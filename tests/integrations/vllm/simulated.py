"""All ranks of a vLLM engine in one process, with everything but a forward pass.

The layers, the planning and allocation of the cache and the block manager are vLLM's own. In place
of a forward pass, `paint` writes numbers that depend only on the layer, the token and the model's
own index of each head or channel. It knows nothing of how akv describes a cache.
"""

import asyncio
import copy
import itertools
import zlib
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import ModelRegistry, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.request import Request
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.gpu import attn_utils

import akv
from akv.integrations.vllm import layout
from tests.integrations.vllm import serving  # noqa: F401 - it spares vLLM inspecting each model
from tests.support import engines

BLOCKS = 192
JUNK = 0xFF  # a NaN in every floating-point type

for name in "Gemma4ForCausalLM", "Qwen3NextForCausalLM":  # as `serving` does for the others
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


class Rank:
    def __init__(self, config, build, stage, context, tensor, conv_layout):
        self.config, self.conv_layout = copy.deepcopy(config), conv_layout
        parallel = config.parallel_config
        tp, pcp = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
        dcp = parallel.decode_context_parallel_size
        self.tp, self.dcp = (
            (tensor, tp),
            (context if 1 < dcp == pcp else context * tp + tensor) % dcp,
        )
        self.groups = {
            "_TP": _group(tensor, tp),
            "_EP": _group(tensor, tp),
            "_DP": _group(0, 1),
            "_PP": _group(stage, parallel.pipeline_parallel_size),
            "_PCP": _group(context, pcp),
            "_DCP": _group(self.dcp, dcp),
        }
        selector._cached_get_attn_backend.cache_clear()  # it expects one engine in a process
        with self.current(), set_default_torch_dtype(config.model_config.dtype):
            self.model = build(self.config)
            current_platform.update_block_size_for_backend(self.config)
        self.layers = self.config.compilation_config.static_forward_context

    @contextmanager
    def current(self):
        mamba_utils.get_conv_state_layout.cache_clear()
        with (
            mock.patch.multiple(parallel_state, **self.groups),
            mock.patch.dict("os.environ", VLLM_SSM_CONV_STATE_LAYOUT=self.conv_layout),
            set_current_vllm_config(self.config),
        ):
            yield

    def allocate(self, caches, cache_layout, kernel_block):
        self.caches, self.config.cache_config.kv_cache_layout = caches, cache_layout.name
        self.memory = torch.empty(caches.kv_cache_tensors[0].size, dtype=torch.int8)
        with self.current():
            self.kernels, sizes = [], []
            for number, group in enumerate(caches.kv_cache_groups):
                for name, spec in group.kv_cache_specs.items():
                    backend = self.layers[name].get_attn_backend()
                    self.kernels.append(worker_utils.AttentionGroup(backend, [name], spec, number))
                recurrent = any(isinstance(s, MambaSpec) for s in group.kv_cache_specs.values())
                whole = recurrent or not kernel_block or cache_layout.is_block_outermost
                sizes.append(group.block_size if whole else min(kernel_block, group.block_size))
            for kernel in self.kernels:
                if cache_layout.is_block_outermost and not kernel.kv_cache_spec.uses_slot_mapping:
                    kernel.kernel_block_size = kernel_block
            tensors = worker_utils.allocate_kv_cache(
                caches, "cpu", cache_layout, sizes, allocate=lambda size: self.memory
            )
            self.tensors = attn_utils.bind_kv_caches(
                tensors, self.layers, caches, self.config, self.kernels
            )
            self.wipe()
            self.cache = layout.cache_of(self.config, caches, self.tensors)
            self.zeroer = layout.BlockZeroer(self.config, caches, self.tensors)

    def wipe(self):
        self.memory.view(torch.uint8).fill_(JUNK)

    def paint(self, blocks, wanted=lambda group, tokens: tokens >= 0, drafts=True):
        """Fill the request's `blocks`, but only for the `wanted` tokens. Return all of memory."""
        for kernel in self.kernels:
            [name], number = kernel.layer_names, kernel.kv_cache_group_id
            layer, group = self.layers[name], self.caches.kv_cache_groups[number]
            if layer.is_draft_layer and not drafts:
                continue
            table = torch.tensor(blocks[number])
            with self.current():
                if isinstance(kernel.kv_cache_spec, MambaSpec):
                    scratch = group.manager_config.params.num_speculative_blocks
                    self._paint_state(name, layer, table[-1 - scratch])
                    continue
                tokens, rows = self._own_tokens(group, len(table))
                keep = wanted(group, tokens) & (table[rows // group.block_size] > 0)
                if group.manager_cls.__name__ == "CircularBufferManager":
                    layer.kv_cache[table[0]] = _numbers(name, layer.kv_cache[0].shape)
                elif keep.any():
                    self._paint_rows(name, layer, kernel, table, tokens[keep], rows[keep])
        return self.memory.clone()

    def _own_tokens(self, group, blocks):
        """The tokens that this rank keeps, and the place of each among them."""
        parallel = self.config.parallel_config
        ranks = parallel.decode_context_parallel_size if group.dcp_sharded else 1
        tokens = torch.arange(blocks * group.block_size * ranks)
        if ranks > 1:
            tokens = tokens[tokens // parallel.cp_kv_cache_interleave_size % ranks == self.dcp]
        return tokens, torch.arange(len(tokens))

    def _paint_rows(self, name, layer, kernel, table, tokens, rows):
        spec, cache = kernel.kv_cache_spec, layer.kv_cache
        heads = self._heads(name, spec)
        if getattr(layer, "shuffles", not hasattr(layer, "impl")):
            # Its kernels need a GPU, so each of their blocks gets noise by its first token.
            size = kernel.kernel_block_size or spec.block_size * BLOCKS // len(cache)
            stride = kernel.kernel_block_stride or spec.block_size // size
            for token, row in zip(tokens.tolist(), rows.tolist(), strict=True):
                if row % size == 0:
                    at = table[row // spec.block_size] * stride + row % spec.block_size // size
                    for head, part in _by_head(spec, cache[at][None], heads):
                        part.copy_(_numbers((name, token, head), part.shape))
            return
        slots = table[rows // spec.block_size] * spec.block_size + rows % spec.block_size
        shape = 1024, 8, spec.head_size + spec.head_size_v
        numbers = _numbers(name, shape)[tokens][:, heads].to(self.config.model_config.dtype)
        if spec.head_size_v:
            key, value = numbers.tensor_split([spec.head_size], -1)
            layer.impl.do_kv_cache_update(layer, key.contiguous(), value.contiguous(), cache, slots)
        else:
            latent, rope = numbers.tensor_split([layer.kv_lora_rank], -1)
            layer.impl.do_kv_cache_update(latent[:, 0], rope, cache, slots, "auto", None)

    def _heads(self, name, spec):
        """Ask the projection that makes the keys which of the checkpoint's heads it loads."""
        parent = self.model.get_submodule(name.rpartition(".")[0])
        if not hasattr(parent, "qkv_proj"):
            return [0]
        first = self.tp[0] // parent.qkv_proj.num_kv_head_replicas * spec.num_kv_heads
        return list(range(first, first + spec.num_kv_heads))

    def _paint_state(self, name, layer, block):
        """Have vLLM load each channel's index as a weight, to see which ones it gives a rank."""
        conv, *others = layer.kv_cache
        weight = (layer.conv1d if hasattr(layer, "conv1d") else layer.conv).weight
        if hasattr(layer, "ssm_state_size"):
            width = layer.intermediate_size + 2 * layer.norm.n_groups * layer.ssm_state_size
        else:
            width = len(weight) * self.tp[1]
        indices = torch.arange(width).view(-1, 1, 1).expand(-1, *weight.shape[1:])
        weight.weight_loader(weight, indices.to(weight.dtype))
        columns = conv[block] if self.conv_layout == "DS" else conv[block].T
        history = weight.size(-1) - 1
        columns[:, :history] = _numbers(name, (width, history))[weight[:, 0, 0].long()]
        for index, state in enumerate(others):
            whole = _numbers((name, index), (state.size(1) * self.tp[1], *state.shape[2:]))
            state[block] = whole.chunk(self.tp[1])[self.tp[0]]


class Engine:
    """`build` makes a rank's layers from its configuration. The rest are vLLM's arguments."""

    def __init__(
        self,
        model,
        build=initialize_model,
        *,
        order=None,
        kernel_block=None,
        conv="SD",
        **arguments,
    ):
        defaults = {"dtype": "float32", "max_model_len": 512, "block_size": 16}
        config = EngineArgs(
            model=str(model),
            enforce_eager=True,
            skip_tokenizer_init=True,
            num_gpu_blocks_override=BLOCKS,
            distributed_executor_backend="mp",
            **defaults | arguments,
        ).create_engine_config()
        parallel = config.parallel_config
        places = itertools.product(
            range(parallel.pipeline_parallel_size),
            range(parallel.prefill_context_parallel_size),
            range(parallel.tensor_parallel_size),
        )
        self.ranks = [Rank(config, build, *place, conv) for place in places]
        self.config = config = self.ranks[0].config
        layers = []
        for rank in self.ranks:
            with rank.current():
                layers.append(attn_utils.get_kv_cache_layer_configs(rank.config))
        with self.ranks[0].current():
            backends = {self.ranks[0].layers[name].get_attn_backend() for name in layers[0]}
            orders = (
                [order] if order else [o.name for o in get_supported_kv_cache_layouts(backends)]
            )
            cache_layout = resolve_kv_cache_layout(config, [orders], layers[0].values())
            groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
            self.caches, workers = _plan(config, layers, [1 << 30] * len(layers), groups)
        layout.check(config, self.caches, stores=False)
        for rank, caches in zip(self.ranks, workers, strict=True):
            rank.allocate(caches, cache_layout, kernel_block)
        self.forget()

    def forget(self):
        """Start with no request, and nothing in the prefix cache."""
        config = self.config
        self.block, self._hashed = kv_cache_utils.resolve_kv_cache_block_sizes(self.caches, config)
        self.manager = KVCacheManager(
            self.caches,
            config.model_config.max_model_len,
            self.block,
            self._hashed,
            enable_caching=config.cache_config.enable_prefix_caching,
            dcp_world_size=config.parallel_config.decode_context_parallel_size,
        )
        # So that a request's blocks are neither in order nor the same as another engine's.
        pool = self.manager.block_pool
        free = pool.get_new_blocks(BLOCKS - 1)
        pool.free_blocks([free[at] for at in torch.randperm(len(free), generator=_ORDER)])

    def request(self, tokens):
        kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(self._hashed, sha256)
        name, prompt = f"r{next(_NAMES)}", list(range(tokens))
        return Request(name, prompt, SamplingParams(), None, block_hasher=hasher)

    def compute(self, tokens):
        """Allocate for a prompt, cache it, and free what is behind its windows."""
        request = self.request(tokens)
        assert self.manager.allocate_slots(request, tokens) is not None
        request.num_computed_tokens = tokens
        self.manager.remove_skipped_blocks(request.request_id, tokens, num_prompt_tokens=tokens)
        self.manager.new_step_starts()
        return request

    def admit(self, tokens):
        """Allocate as the scheduler does for a load. Return the blocks and the local hit."""
        request = self.request(tokens + 1)
        found, local, *_ = self.manager.get_computed_blocks_for_connector(request)
        local -= local % self.block
        allocated = self.manager.allocate_slots(
            request,
            0,
            num_new_computed_tokens=local,
            new_computed_blocks=self.manager.truncate_computed_blocks(found, local),
            num_external_computed_tokens=tokens - local,
            delay_cache_blocks=True,
        )
        assert allocated is not None
        return self.manager.get_blocks(request.request_id), local


def hand_off(prefill, decode, tokens, drafts=True):
    """Move a prompt, and check every byte of every rank of `decode`. Return the `have`.

    What the next token attends to must be there. The rest of the request's own blocks may be, and
    nothing else may have changed. `drafts` says whether a drafter's layers should arrive.
    """
    blocks, local = decode.admit(tokens)
    own = [[0 if each.block_hash else each.block_id for each in table] for table in blocks.blocks]
    bounds = []
    for rank in decode.ranks:
        rank.wipe()
        least = rank.paint(own, lambda group, each: _attended(group, each, tokens), drafts)
        bounds.append((least, rank.paint(own, drafts=drafts)))
        rank.wipe()
        assert not torch.equal(least, rank.memory) or tokens < decode.block
    have = _transfer(prefill, decode, blocks, local, tokens, zero=False)
    for rank, (least, most) in zip(decode.ranks, bounds, strict=True):
        wrong = (rank.memory != least) & (rank.memory != most)
        assert not wrong.any(), f"{wrong.sum()} bytes are wrong"
    return have


def load(prefill, decode, tokens):
    """Move a prompt after zeroing, as the connector does. Return the request's block ids."""
    blocks, local = decode.admit(tokens)
    _transfer(prefill, decode, blocks, local, tokens, zero=True)
    return blocks.get_block_ids()


def _transfer(prefill, decode, blocks, local, tokens, zero):
    sent = prefill.manager.get_block_ids(prefill.compute(tokens).request_id)
    for rank in prefill.ranks:
        rank.wipe()
        rank.paint(sent)
    have = layout.have_of(decode.config, decode.caches, blocks, local, tokens)
    source = layout.tables_of(prefill.caches, sent)
    destination = layout.tables_of(decode.caches, blocks.get_block_ids())
    for rank in decode.ranks if zero else ():
        rank.zeroer.zero(destination, have, tokens)
    asyncio.run(_move(prefill, decode, source, destination, have, tokens))
    return have


async def _move(prefill, decode, source, destination, have, tokens):
    async with (
        engines.engine([rank.cache for rank in prefill.ranks]) as senders,
        engines.engine([rank.cache for rank in decode.ranks]) as receivers,
    ):
        ticket = akv.Ticket("r", source=senders[0].sources, tokens=tokens)
        sends = [each.send(ticket, source) for each in senders]
        receives = [each.receive(ticket, destination, have=have) for each in receivers]
        outcomes = await asyncio.gather(*receives, return_exceptions=True)
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            for send in sends:
                send.cancel()
            raise max(errors, key=lambda error: isinstance(error, akv.IncompatiblePeerError))
        await asyncio.gather(*sends)


def _plan(*arguments):
    """Return the scheduler's `KVCacheConfig`, and each worker's."""
    if hasattr(kv_cache_planning, "plan_kv_cache"):
        return kv_cache_planning.plan_kv_cache(*arguments)
    workers = kv_cache_planning.get_kv_cache_configs(*arguments)  # in vLLM 0.35
    return kv_cache_utils.generate_scheduler_kv_cache_config(workers), workers


def _attended(group, tokens, history):
    params, first = group.manager_config.params, 0
    if hasattr(params, "sliding_window"):
        first = history + 1 - params.sliding_window
    elif hasattr(params, "attention_chunk_size"):
        first = history - history % params.attention_chunk_size
    return (first <= tokens) & (tokens < history)


def _by_head(spec, block, heads):
    """Split one kernel block into what belongs to each head, where vLLM says that it can be."""
    if hasattr(spec, "components"):
        for name, part in spec.split(block).items():
            yield from (((name, head), part[:, at]) for at, head in enumerate(heads))
    elif len(heads) > 1 and spec.num_head_slots is None:
        yield from ((head, block[0, at]) for at, head in enumerate(heads))
    else:
        yield heads[0], block.squeeze()


def _numbers(seed, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randint(1, 100, shape, generator=generator)


def _group(rank, size):
    return SimpleNamespace(
        rank_in_group=rank,
        rank=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=SimpleNamespace(rank=lambda: rank, size=lambda: size),
    )


_NAMES, _ORDER = itertools.count(), torch.Generator()
