"""SGLang's real pools without a server, and transfers between them in one process.

SGLang's own code makes each rank's `KVArgs` and a request's state indices. Only the scheduler
around the pools is a stand-in.
"""

import asyncio
import ctypes
import itertools
import zlib
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import TransferBackend
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool
from sglang.srt.mem_cache.common import kv_to_page_indices
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

import akv
from akv.integrations.sglang.layout import PoolLayout
from tests.support.caches import SCOPE
from tests.support.engines import LocalRanks

LAYERS, REQUESTS, SIZE = 4, 6, 2048
ON_CPU = {"device": "cpu", "enable_memory_saver": False}


@dataclass
class Engine:
    """How a server is started. `tp` counts all ranks of a pipeline stage, as `--tp-size` does."""

    model: object
    tp: int = 1
    pp: int = 1
    cp: int = 1
    dcp: int = 1
    dp: int = 1
    page: int = 16
    drafter: object = None
    flags: dict = field(default_factory=dict)

    def ranks(self):
        """Return the ranks of its last attention-DP replica."""
        own = range(self.tp - self.tp // self.dp, self.tp)
        return [Rank(self, stage, rank) for stage in range(self.pp) for rank in own]


class Rank:
    """One scheduler's memory, with one request in it."""

    def __init__(self, engine, stage, rank):
        self.engine, self.page, self._stage, self._rank = engine, engine.page, stage, rank
        self.width = engine.tp // engine.dp // engine.cp
        self.number, self.cp_rank = rank % self.width, rank // self.width % engine.cp
        self.layers = range(stage * LAYERS // engine.pp, (stage + 1) * LAYERS // engine.pp)
        self.drafter = engine.drafter if stage == engine.pp - 1 else None
        self.unlisted = []  # tensors that matter, and that SGLang's own back ends leave behind
        with self.configured():
            self._build(engine.model)

    @contextmanager
    def configured(self):
        engine = self.engine
        sizes = {"tp_size": engine.tp, "pp_size": engine.pp, "dcp_size": engine.dcp}
        flags = sizes | {"device": "cpu", "page_size": engine.page} | engine.flags
        place = {
            "tp_rank": self._rank,
            "pp_rank": self._stage,
            "dp_rank": None,
            "attn_tp_size": self.width,
            "attn_tp_rank": self.number,
            "attn_cp_size": engine.cp,
            "attn_cp_rank": self.cp_rank,
            "attn_dp_size": engine.dp,
            "attn_dp_rank": engine.dp - 1,
            "attn_dcp_rank": self._rank % engine.dcp,
        }
        with context.use_context(_context(**flags)), context.get_parallel().override(**place):
            yield

    def _build(self, model):
        self.requests = ReqToTokenPool(REQUESTS, SIZE, **ON_CPU)
        self.pool, span = model.pool(self), self.page * self.engine.dcp
        arguments = span, self.pool.dtype, "cpu", self.pool, False
        if isinstance(self.pool, BaseSWAKVPool):
            self.allocator = SWATokenToKVPoolAllocator(SIZE, SIZE, *arguments, self.requests)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(SIZE, *arguments)
        self.allocator.state = self.requests.state
        kv_storage_of(self.requests, self.allocator).bind_window_retention(model.window, None)
        self.draft_worker = self.drafter and self.drafter.worker(self)
        self.scheduler = SimpleNamespace(
            req_to_token_pool=self.requests,
            token_to_kv_pool_allocator=self.allocator,
            model_config=model.config,
            draft_worker=self.draft_worker,
            enable_hisparse=False,
            rust_server=None,
            server_args=context.get_server_args(),
            spec_algorithm=SpeculativeAlgorithm.NONE,
            tp_worker=SimpleNamespace(model_runner=SimpleNamespace(kv_cache_dtype_str="auto")),
        )

    def start(self, role):
        """Do what SGLang does up to making its transfer manager, and describe the memory to akv."""
        self._queue = SimpleNamespace(
            scheduler=self.scheduler,
            req_to_token_pool=self.requests,
            token_to_kv_pool=self.pool,
            token_to_kv_pool_allocator=self.allocator,
            draft_token_to_kv_pool=self.draft_worker and self.draft_worker.primary_draft_kv_pool,
            draft_kv_ring=None,
            corrector_context=None,
            corrector_on_wire=False,
            metadata_buffers=SimpleNamespace(get_buf_infos=lambda: ([], [], [])),
            transfer_backend=TransferBackend.FAKE,
            is_mla_backend=True,  # which spares a pool with no heads from being asked for them
            tp_rank=self._rank,
            pp_rank=self._stage,
            enable_staging=False,
        )
        queue = PrefillBootstrapQueue if role == "prefill" else DecodePreallocQueue
        with self.configured():
            self._queue.kv_manager = queue._init_kv_manager(self._queue)
            self.args = self._queue.kv_manager.kv_args
            self.layout = PoolLayout(self.scheduler, self.args)
        return self

    def admit(self, tokens, have, seed):
        """Give the request scattered pages, a row and a slot. All ranks of an engine agree."""
        random, span = np.random.default_rng(seed), self.allocator.page_size

        def scattered():
            pages = torch.from_numpy(1 + random.permutation(SIZE // span))
            return (pages[:, None] * span + torch.arange(span)).flatten()[:tokens]

        self.tokens, self.have, self.locations = tokens, have, scattered()
        self.row, self.slot = (1 + random.permutation(REQUESTS)[:2]).tolist()
        self.requests.req_to_token[self.row, :tokens] = self.locations.int()
        if self.allocator.has_window_pool:
            self.window_locations = scattered()
            self.allocator.full_to_swa_index_mapping[self.locations] = self.window_locations
        if self.requests.state:
            self.requests.req_index_to_mamba_index_mapping[self.row] = self.slot
        request = SimpleNamespace(kv=SimpleNamespace(req_pool_idx=self.row))
        self.pages = kv_to_page_indices(self.locations[have:], span)
        with self.configured():
            self.states = DecodePreallocQueue.state_transfer_payloads(
                self._queue, request, total_prefix_len=have, seq_len=tokens
            )

    def compute(self, *, draft=True):
        """Write what the model would have in this rank's memory, for the tokens it lacks."""
        with self.configured():
            self.engine.model.write(self, self.pool, "model")
            if self.drafter and draft:
                self.drafter.write(self)

    def fill(self, byte):
        for address, size in self._extents():
            ctypes.memset(address, byte, size)

    def memory(self):
        return [ctypes.string_at(address, size) for address, size in self._extents()]

    def _extents(self):
        addresses = itertools.chain(self.args.kv_data_ptrs, *self.args.state_data_ptrs)
        sizes = itertools.chain(self.args.kv_data_lens, *self.args.state_data_lens)
        others = [(tensor.data_ptr(), tensor.nbytes) for tensor in self.unlisted]
        return [each for each in [*zip(addresses, sizes, strict=True), *others] if each[1]]


def truth(name, *shape):
    """Bytes that depend only on what they are of the whole model."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(name).encode()))
    return torch.randint(1, 128, shape, dtype=torch.uint8, generator=generator)


@cache
def _context(**flags):
    with context.use_context(context.RuntimeContext(parallel=context.ParallelContext())) as made:
        made.override_server_args(**flags).install()
        made.config_bag("device")._set("gpu_id", 0)
    return made


async def _runtimes(stack, ranks):
    rounds = {}
    runtimes = [
        akv.Runtime(
            rank.layout.cache, SCOPE, ranks=LocalRanks(rounds, number, len(ranks)), transport="tcp"
        )
        for number, rank in enumerate(ranks)
    ]
    return await asyncio.gather(*map(stack.enter_async_context, runtimes))


async def hand_off(prefill, decode, *requests, draft=True):
    """Move requests, each `tokens` or `(tokens, have)`, and check every byte that decode has.

    Args:
        draft: Whether the drafter's cache is expected to arrive too.
    """
    senders = [rank.start("prefill") for rank in prefill.ranks()]
    receivers = [rank.start("decode") for rank in decode.ranks()]
    async with AsyncExitStack() as stack:
        sending, receiving = await _runtimes(stack, senders), await _runtimes(stack, receivers)
        for number, request in enumerate(requests):
            tokens, have = request if isinstance(request, tuple) else (request, 0)
            ticket = akv.Ticket(str(number), source=sending[0].sources, tokens=tokens)
            transfers = []
            for rank, runtime in zip(receivers, receiving, strict=True):
                rank.admit(tokens, have, seed=number)
                rank.fill(0)
                tables = rank.layout.tables(rank.pages, rank.states, tokens=tokens, have=have)
                had = rank.layout.have(rank.states, tokens=tokens, have=have)
                transfers.append(runtime.receive(ticket, tables, have=had))
            for rank, runtime in zip(senders, sending, strict=True):
                rank.admit(tokens, 0, seed=1000 + number)
                rank.fill(0xEE)
                rank.compute()
                transfers.append(_stream(runtime.stream(ticket), rank))
            for transfer in transfers:
                await transfer
            for rank in receivers:
                _check(rank, draft)


def _stream(stream, rank):
    """Feed a chunk at a time, and give the states only with the last, as SGLang does."""
    for count in range(1, len(rank.pages), 1 + len(rank.pages) // 4):
        tables, ready = rank.layout.ready(rank.pages[:count], tokens=rank.tokens)
        stream.feed(tables, tokens=ready)
    stream.finish(rank.layout.tables(rank.pages, rank.states, tokens=rank.tokens))
    return stream


def _check(rank, draft):
    arrived = rank.memory()
    rank.fill(0)
    rank.compute(draft=draft)
    expected = rank.memory()
    assert rank.have == rank.tokens or any(each.strip(b"\0") for each in expected)
    wrong = [n for n, pair in enumerate(zip(arrived, expected, strict=True)) if len(set(pair)) > 1]
    assert not wrong, f"rank {rank.number} has wrong bytes in these of SGLang's buffers"
