"""Describing SGLang's memory to akv as a cache, and its indices as page tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

import akv
from akv.integrations.sglang.parts import parts_of
from akv.integrations.sglang.pools import PoolPart, buffers_of
from akv.integrations.sglang.regions import KV

Table = NDArray[np.int64]
Tables = dict[str, Table]

_NONE: Table = np.empty(0, np.int64)


@dataclass(frozen=True)
class _Indexing:
    """Turns one kind of SGLang's indices into a page table. This base class is for state slots."""

    def group(self, parts: Sequence[PoolPart]) -> akv.Group:
        return akv.Group(*buffers_of(parts), state=True)

    def table(self, indices: Table, tokens: int, have: int) -> Table:
        # With nothing to move, the sender still has to name a slot. Slot 0 is SGLang's padding.
        return indices if len(indices) else np.zeros(1, np.int64)

    def have(self, indices: Table, tokens: int, have: int) -> int:
        return 0 if len(indices) else tokens

    def first_needed(self, tokens: int) -> int:
        """The first token that cannot be fed without these indices."""
        return tokens


@dataclass(frozen=True)
class _PageIndexing(_Indexing):
    """Indexes the pages of all tokens, or of the last `tail`, that follow decode's own prefix."""

    page_size: int
    tail: int | None = None

    def group(self, parts: Sequence[PoolPart]) -> akv.Group:
        window = None if self.tail is None else self.tail + 1  # akv counts the next token too
        return akv.Group(*buffers_of(parts), page_tokens=self.page_size, window=window)

    def table(self, indices: Table, tokens: int, have: int) -> Table:
        first = max(have, self.first_needed(tokens)) // self.page_size
        if len(indices) != (wanted := -(-tokens // self.page_size) - first):
            raise akv.PageError(
                f"SGLang gave {len(indices)} pages of {self.page_size} for the tokens from "
                f"{first * self.page_size} to {tokens}, which take {wanted}"
            )
        return np.concatenate([np.full(first, akv.NO_PAGE), indices]) if first else indices

    def have(self, indices: Table, tokens: int, have: int) -> int:
        return have

    def first_needed(self, tokens: int) -> int:
        start = 0 if self.tail is None else max(0, tokens - self.tail)
        return start - start % self.page_size


@dataclass(frozen=True)
class _RingIndexing(_PageIndexing):
    """Indexes a ring of keys that a sparse indexer has not pooled yet. Peers' sizes may differ."""

    def group(self, parts: Sequence[PoolPart]) -> akv.Group:
        rows = [each._replace(tensor=each.tensor.flatten(0, 1), axes="page dim") for each in parts]
        return super().group(rows)

    def table(self, indices: Table, tokens: int, have: int) -> Table:
        positions = np.arange(self.first_needed(tokens), tokens)
        # With nothing to move, the ring of SGLang's padding request stands in.
        request, *_, slots = indices.tolist() or (0, len(positions))
        return super().table(request * slots + positions % slots, tokens, 0)

    def have(self, indices: Table, tokens: int, have: int) -> int:
        return 0 if len(indices) else tokens  # no prefix includes the ring


class PoolLayout:
    """One rank's cache, with a group for each kind of indices that SGLang has for it.

    In the methods, `tokens` is the length of the whole prompt, and `have` that of decode's own
    prefix. `pages` are SGLang's for the tokens from `have` on, and `states` its `state_indices`.

    Raises:
        ConfigError: SGLang is set up with a kind of memory that akv cannot move.
    """

    def __init__(self, scheduler: Any, kv_args: Any) -> None:
        self._page_size: int = scheduler.token_to_kv_pool_allocator.page_size
        parts: dict[str, list[PoolPart]] = {}
        for part in parts_of(scheduler, kv_args):
            parts.setdefault(part.kind, []).append(part)
        self._kinds = [kind.value for kind in kv_args.state_types]
        self._groups = {kind: _indexing(kind, scheduler) for kind in parts}
        self.cache = akv.Cache({kind: how.group(parts[kind]) for kind, how in self._groups.items()})

    def ready(self, pages: ArrayLike, *, tokens: int) -> tuple[Tables, int]:
        """Return the tables, and the count of tokens, to feed before the last chunk."""
        table = _flat(pages)
        waiting = [how.first_needed(tokens) for kind, how in self._groups.items() if kind != KV]
        ready = min(len(table) * self._page_size, tokens - 1, *waiting)
        return {kind: table if kind == KV else _NONE for kind in self._groups}, ready

    def tables(
        self, pages: ArrayLike, states: Sequence[Any] | None, *, tokens: int, have: int = 0
    ) -> Tables:
        """Return a whole request's page tables.

        Raises:
            PageError: The indices do not fit the counts of tokens.
        """
        given = self._by_kind(pages, states)
        return {kind: how.table(given[kind], tokens, have) for kind, how in self._groups.items()}

    def have(self, states: Sequence[Any] | None, *, tokens: int, have: int = 0) -> dict[str, int]:
        """Return how many tokens each group of a receive does not need."""
        given = self._by_kind(_NONE, states)
        return {kind: how.have(given[kind], tokens, have) for kind, how in self._groups.items()}

    def _by_kind(self, pages: ArrayLike, states: Sequence[Any] | None) -> Tables:
        given = {KV: pages} | {
            kind: indices
            for kind, indices in zip(self._kinds, states or (), strict=False)
            if indices is not None
        }
        if missing := [kind for kind in self._groups if kind not in given]:
            raise akv.PageError(f"SGLang gave no indices for the request's {missing}")
        return {kind: _flat(given[kind]) for kind in self._groups}


def _indexing(kind: str, scheduler: Any) -> _Indexing:
    allocator = scheduler.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    match kind:
        case "kv":
            return _PageIndexing(allocator.page_size)
        case "swa":
            storage = kv_storage_of(scheduler.req_to_token_pool, allocator)
            (tail,) = storage.retained_window_lengths().values()
            return _PageIndexing(allocator.page_size, tail)
        case "dsa_tail":
            return _RingIndexing(1, getattr(pool, "full_kv_pool", pool).index_kpool - 1)
        case "mamba" | "qsa_pending" | "request_row" | "c128_state":
            return _Indexing()
    raise akv.ConfigError(f"akv cannot move SGLang's state of the type {kind!r}")


def _flat(indices: ArrayLike) -> Table:
    return np.asarray(indices, np.int64).ravel()
