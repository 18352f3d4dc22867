"""HiCache's calls to its storage, as lookups, fetches and publishes on its host pools."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import (
    STORAGE_BATCH_SIZE,
    HiCacheStorage,
    PoolTransferResult,
)
from sglang.srt.observability.metrics_collector import StorageMetrics

import akv
from akv.integrations.common import Worker
from akv.integrations.sglang.hicache.names import prompt_of
from akv.integrations.sglang.metrics import WorkerMetrics
from akv.integrations.sglang.weights import WeightTracker

_T = TypeVar("_T")

_MOST_SAMPLES = 4096  # that wait for `get_stats`, which SGLang calls only with `--enable-metrics`
_HINT_PATIENCE = 0.5  # seconds
_RECHECK = 0.1  # seconds between looks at a transfer whose runtime has closed


class HostStores(NamedTuple):
    """A started worker whose cache is the host pools, and what its calls need.

    Attributes:
        page_size: The number of SGLang's tokens in a page.
        page_tokens: The number of a prompt's ids in a page, which may be more.
        keep_fetched: Publish what has been fetched. SGLang does not, and without a shared store a
            prefix whose head came from a peer would be whole on no server.
        hint_source: What tells a router of this replica's memory tier, on its first rank.
    """

    worker: Worker
    weights: WeightTracker
    page_size: int
    page_tokens: int
    load_timeout: float
    metrics: WorkerMetrics | None = None
    keep_fetched: bool = False
    hint_source: dict[str, Any] | None = None


class _CallSpan(NamedTuple):
    """The pages of one call, as the ids from `have` to `tokens` of a prompt."""

    prompt: akv.Prompt
    have: int
    tokens: int


class _Sample(NamedTuple):
    fetched: bool
    pages: int
    gigabytes_per_second: float


class StoreCalls(HiCacheStorage):
    """SGLang's zero-copy storage interface. Three of its threads call this at once.

    SGLang may reuse host pages as soon as a call returns or raises. So a call does neither until
    akv has released its pages.

    The pools of a drafter and of a sparse indexer have the same indices as the main pool, and akv
    moves them all in the call for that pool. SGLang makes that call beside each call for the
    others, and counts a page only if both succeed.
    """

    # akv's ranks share the writing of what they all have, so SGLang must not choose one writer.
    requires_rank_local_backup = True

    def __init__(self) -> None:
        self._stores: HostStores | None = None
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._ended = False  # whether a call has ended since the last `get_stats`
        self._clearing: asyncio.Task[object] | None = None
        self._late: dict[str, asyncio.Task[int]] = {}  # hints that have not answered yet

    def serve(self, stores: HostStores) -> None:
        """Begin to use the stores. Until then, and after `close`, every call misses."""
        self._stores = stores

    def close(self) -> None:
        stores, self._stores = self._stores, None
        if stores is not None:
            if stores.metrics is not None:
                stores.metrics.meter.close()
            stores.worker.stop()

    def clear(self) -> None:
        """Empty the stores. SGLang's scheduler waits, so after `load_timeout` that goes on alone.

        Raises:
            StoreError: A store failed, or is not empty yet.
        """
        if (stores := self._stores) is None:
            return

        async def clear(runtime: akv.Runtime) -> None:
            if self._clearing is None or self._clearing.done():
                self._clearing = asyncio.create_task(runtime.stores.clear())
            if not (await asyncio.wait([self._clearing], timeout=stores.load_timeout))[0]:
                raise akv.StoreError("the stores are not empty yet, and akv goes on clearing them")
            self._clearing.result()

        _runtime(stores).run(clear)

    def check(self) -> None:
        """Raise if the runtime has failed. A call that waits for a peer would then never return."""
        if self._stores is not None:
            self._stores.worker.poll()

    def consumes_kv_hints(self) -> bool:
        return True

    def get_kv_hint_source(self) -> dict[str, Any] | None:
        return self._stores.hint_source if self._stores is not None else None

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        if (stores := self._stores) is None or (span := _span(stores, keys, extra_info)) is None:
            return 0
        found = self._with_hint(
            extra_info, lambda hint: _runtime(stores).run(partial(self._lookup, span.prompt, hint))
        )
        self._ended = True
        return max(0, found - span.have) // stores.page_tokens

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        if (stores := self._stores) is None or (span := _span(stores, keys, extra_info)) is None:
            return [False] * len(keys)
        pages, started = _table(stores, span, host_indices), time.monotonic()
        runtime, options = _runtime(stores), {"have": span.have, "timeout": stores.load_timeout}
        fetch = self._with_hint(
            extra_info, lambda hint: runtime.fetch(span.prompt, pages, source=hint, **options)
        )
        result = _released(fetch)
        done = self._conclude(stores, span, result, started, fetched=True)
        if stores.keep_fetched and any(done):
            _released(runtime.publish(span.prompt, pages, have=span.have, tokens=result.tokens))
        return done

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        # The publish that ends a prompt marks all of it as used. SGLang goes on after a full batch.
        more, stores = len(keys) == STORAGE_BATCH_SIZE, self._stores
        if stores is None or (span := _span(stores, keys, extra_info, more=more)) is None:
            return [False] * len(keys)
        pages, started = _table(stores, span, host_indices), time.monotonic()
        publish = _runtime(stores).publish(span.prompt, pages, have=span.have, tokens=span.tokens)
        return self._conclude(stores, span, _released(publish), started, fetched=False)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> PoolTransferResult:
        pages = self.batch_exists(keys, extra_info)
        return PoolTransferResult(pages, {each.name: pages for each in pool_transfers or ()})

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        """Leave these pools' pages to the call for the main pool, whose answer decides."""
        return {each.name: [True] * len(each.keys) for each in transfers}

    batch_set_v2 = batch_get_v2

    def exists(self, key: str) -> bool:
        """Whether the stores have the first page of a prompt. A later page needs its prefix."""
        return self.batch_exists([key]) == 1

    def get(self, *_: Any, **__: Any) -> NoReturn:
        raise akv.ConfigError("akv's storage back end has only SGLang's zero-copy interface")

    set = batch_get = batch_set = get

    def get_stats(self) -> StorageMetrics:
        """Report the calls since the last report. SGLang's scheduler asks at each step."""
        report = StorageMetrics()
        while self._samples:
            fetched, pages, speed = self._samples.popleft()
            (report.prefetch_pgs if fetched else report.backup_pgs).append(pages)
            (report.prefetch_bandwidth if fetched else report.backup_bandwidth).append(speed)
        if self._stores is not None and self._stores.metrics is not None:
            ended, self._ended = self._ended, False
            self._stores.metrics.record(ended=ended)
        return report

    def _with_hint(self, extra_info: Any, call: Callable[[str | None], _T]) -> _T:
        """Call with the server that the request's `kv_hints` name, if akv may ask that one."""
        hints = ((extra_info and extra_info.extra_info) or {}).get("kv_hints")
        actions = (
            [each for each in hints.actions if each.action_type == "kv.fetch"] if hints else []
        )
        if actions and isinstance(source := actions[0].payload.get("source_control_endpoint"), str):
            with suppress(akv.AddressError, akv.UntrustedPeerError):  # nothing has been started
                return call(None if source in self._late else source)
        return call(None)

    async def _lookup(self, prompt: akv.Prompt, hint: str | None, runtime: akv.Runtime) -> int:
        """Wait only briefly for a hinted server, since all requests' lookups share one thread."""
        if hint is None:
            return await runtime.lookup(prompt)
        self._late[hint] = hinted = asyncio.create_task(runtime.lookup(prompt, source=hint))
        hinted.add_done_callback(lambda _: self._late.pop(hint, None))
        await asyncio.wait([hinted], timeout=_HINT_PATIENCE)
        found = 0 if hinted.done() else await runtime.lookup(prompt)
        return max(found, hinted.result()) if hinted.done() else found

    def _conclude(
        self,
        stores: HostStores,
        span: _CallSpan,
        result: akv.Result,
        started: float,
        *,
        fetched: bool,
    ) -> list[bool]:
        """Say of each page whether it was fetched or stored."""
        stops = range(span.have + stores.page_tokens, span.tokens + 1, stores.page_tokens)
        done = [stop <= result.tokens for stop in stops]
        if result.bytes:
            speed = result.bytes / 1e9 / (time.monotonic() - started)
            self._samples.append(_Sample(fetched, sum(done), speed))
        self._ended = True
        return done


def _runtime(stores: HostStores) -> akv.BlockingRuntime:
    if (runtime := stores.worker.runtime) is None:
        raise akv.ClosedError("akv's storage back end has been detached")
    return runtime


def _span(
    stores: HostStores, keys: Sequence[str], extra_info: Any, *, more: bool = False
) -> _CallSpan | None:
    """Name a call's pages, or return `None` if the weights have no name."""
    if (weights := stores.weights.stored_as) is None:
        return None
    before, size = (extra_info and extra_info.prefix_keys) or [], stores.page_tokens
    prompt = prompt_of([*before, *keys], size, weights, more=more)
    return _CallSpan(prompt, len(before) * size, (len(before) + len(keys)) * size)


def _table(stores: HostStores, span: _CallSpan, host_indices: torch.Tensor) -> NDArray[np.int64]:
    """Turn SGLang's index of each token into a page table, with no pages before the span."""
    rows = host_indices.numpy().reshape(-1, stores.page_size)
    pages = rows[:, 0] // stores.page_size
    if (rows != pages[:, None] * stores.page_size + np.arange(stores.page_size)).any():
        raise akv.PageError("SGLang gave host indices that are not whole pages")
    return np.concatenate([np.full(span.have // stores.page_tokens, akv.NO_PAGE), pages])


def _released(transfer: akv.BlockingTransfer) -> akv.Result:
    """Wait for a transfer's outcome, and for as long as akv may touch its pages."""
    try:
        with suppress(akv.ClosedError):
            transfer.wait()
    finally:
        while not transfer.is_released():
            time.sleep(_RECHECK)
    return transfer.result()
