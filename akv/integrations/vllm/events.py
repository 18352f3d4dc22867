"""Reporting what the tiers store and remove, as vLLM's own KV events."""

import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Any
from weakref import WeakKeyDictionary

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

import akv
from akv.integrations.vllm import layout
from akv.integrations.vllm.messages import RankEvents

_MEMORY = "memory://"
_SPARE_BLOCKS = 4096  # descriptions that are kept, beyond those of two whole caches

_Page = tuple[str, int, bytes]
"""A medium, the number of one of vLLM's groups, and akv's name for a page."""


def events_are_on(config: Any) -> bool:
    events = config.kv_events_config
    return events is not None and bool(events.enable_kv_cache_events)


@dataclass(eq=False)
class _Description:
    """What vLLM's events say of some consecutive blocks of one group. It outlasts their request."""

    first: int  # the position of the first block in its request
    size: int
    hashes: list[Any]  # the parent's, and then one for each block
    tokens: "array.array[int]"  # those of the blocks, and then of the lookahead
    extra_keys: list[Any]
    lora: Any


class Events:
    """Turns the ranks' events into vLLM's. The scheduler has one only if events are on.

    A tier has a block when every rank with a part of that block has reported it, and until any of
    them reports its removal. The ranks know only akv's name for a block, so each fetch and publish
    is first described here in vLLM's terms.

    The descriptions are limited by the size of vLLM's cache. Everything else is limited by what the
    ranks have reported as stored, which their tiers limit.
    """

    def __init__(self, config: Any, manager: Any) -> None:
        self._pool, self._caches = manager.block_pool, manager.kv_cache_config
        self._sizes, self._ranks = (
            layout.page_tokens(config, self._caches),
            config.parallel_config.world_size,
        )
        self._lookahead = layout.lookahead_of(config)
        self._names = WeakKeyDictionary[akv.Prompt, dict[int, list[bytes]]]()  # by page size
        self._described = OrderedDict[tuple[int, bytes], tuple[_Description, int]]()
        self._shifts: dict[str, int] = {}  # where each store's bits start in `_reported`
        self._parts: dict[int, int] = {}  # a bit for each rank that has layers of the group
        self._reported: dict[_Page, int] = {}  # a bit for each store and rank
        self._announced: dict[_Page, Any] = {}  # the hash that routers were given
        self._to_repeat: dict[_Page, Any] = {}  # the same, from before vLLM cleared its cache
        self._outbox: list[BlockStored | BlockRemoved] = []

    def describe(
        self, request: Any, prompt: akv.Prompt, have: int, stop: int, history: int
    ) -> None:
        """Note the blocks that a tier may be about to store. The numbers are those of a publish."""
        names, pages = self._names.setdefault(prompt, {}), list[_Page]()
        for group, spec in layout.numbered(self._caches):
            window = layout.window_of(spec)
            start = max(have, history + 1 - window) if window else have
            if (size := self._sizes[group]) not in names:
                names[size] = prompt.page_names(size, self._lookahead)
            if some := names[size][start // size : stop // size]:
                # A description lives as long as any of its blocks, so it leaves out a known head.
                if new := self._undescribed(group, some):
                    span = self._span(request, size, start // size + len(some) - len(new), len(new))
                    self._described.update(((group, n), (span, at)) for at, n in enumerate(new))
                for name in reversed(some):  # the head is forgotten last
                    self._described.move_to_end((group, name))
                pages += ((each, group, n) for each in (MEDIUM_CPU, MEDIUM_STORAGE) for n in some)
        self._announce(pages)  # a tier that has them already will not report them again
        while len(self._described) > 2 * self._caches.num_blocks + _SPARE_BLOCKS:
            self._described.popitem(last=False)

    def hear(self, message: RankEvents) -> None:
        if message.groups is not None:
            self._restarted(message.rank, message.groups)
        for event in message.events:
            shift = self._shifts.setdefault(event.store, len(self._shifts) * self._ranks)
            medium = MEDIUM_CPU if event.store == _MEMORY else MEDIUM_STORAGE
            pages = [(medium, int(event.group), name) for name in event.names]
            bit = 1 << shift + message.rank
            if event.kind == "removed":
                self._remove(pages, bit)
            else:
                self._reported |= {page: self._reported.get(page, 0) | bit for page in pages}
                self._announce(pages)

    def take(self) -> list[BlockStored | BlockRemoved]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def cache_cleared(self) -> None:
        """Announce each block again at its next use, since a router may now forget them all."""
        self._to_repeat |= self._announced
        self._announced = {}

    def weights_changed(self) -> None:
        """Withdraw every block. vLLM's hashes stay the same, but these can serve no request now."""
        self._described.clear()
        self._withdraw([*self._announced, *self._to_repeat])

    def _undescribed(self, group: int, names: list[bytes]) -> list[bytes]:
        return list(dropwhile(lambda name: (group, name) in self._described, names))

    def _span(self, request: Any, size: int, first: int, count: int) -> _Description:
        hashes = kv_cache_utils.resolve_block_hashes(
            request.block_hashes, self._pool.hash_block_size, size
        )
        start, stop, media, extra_keys = first * size, (first + count) * size, 0, []
        for at in range(start, stop, size):
            keys, media = self._pool.generate_event_extra_keys(request, at, at + size, media)
            extra_keys.append(keys)
        return _Description(
            first,
            size,
            [hashes[first - 1] if first else None, *hashes[first : first + count]],
            array.array("q", request.all_token_ids[start : stop + self._lookahead]),
            extra_keys,
            request.lora_request,
        )

    def _restarted(self, rank: int, groups: Iterable[str]) -> None:
        """A new runtime will report nothing of the pages that an earlier one has reported."""
        for group in map(int, groups):
            self._parts[group] = self._parts.get(group, 0) | 1 << rank
        self._remove(list(self._reported), sum(1 << at + rank for at in self._shifts.values()))

    def _is_whole(self, page: _Page) -> bool:
        if not (bits := self._reported.get(page)):
            return False
        parts = self._parts[page[1]]
        return any(bits >> shift & parts == parts for shift in self._shifts.values())

    def _announce(self, pages: Iterable[_Page]) -> None:
        new: dict[tuple[str, int, _Description], list[int]] = {}
        for page in pages:
            medium, group, name = page
            known = self._described.get((group, name))
            if known and page not in self._announced and self._is_whole(page):
                span, at = known
                self._announced[page] = _external(span.hashes[at + 1])
                self._to_repeat.pop(page, None)
                new.setdefault((medium, group, span), []).append(at)
        # A router drops a block whose parent it has not seen.
        for medium, group, span in sorted(new, key=lambda key: key[2].first):
            for run in _runs(new[medium, group, span]):
                self._outbox += self._stored(medium, group, span, run)

    def _remove(self, pages: list[_Page], bits: int) -> None:
        for page in pages:
            if rest := self._reported.pop(page, 0) & ~bits:
                self._reported[page] = rest
        self._withdraw(page for page in pages if not self._is_whole(page))

    def _withdraw(self, pages: Iterable[_Page]) -> None:
        gone: dict[tuple[str, int], list[Any]] = {}
        for page in pages:
            for told in self._announced, self._to_repeat:
                if page in told:
                    gone.setdefault(page[:2], []).append(told.pop(page))
        self._outbox += (BlockRemoved(hashes, *where) for where, hashes in gone.items())

    def _stored(
        self, medium: str, number: int, span: _Description, run: range
    ) -> list[BlockStored]:
        group, size = self._caches.kv_cache_groups[number], span.size
        parent, *hashes = map(_external, span.hashes[run.start : run.stop + 1])
        kind = get_kv_cache_kind(group.manager_config, group.kv_cache_specs.values())
        window = getattr(group.manager_config.params, "sliding_window", None)
        common = {"medium": medium, "group_idx": number, "kv_cache_spec_kind": kind.value}
        common["kv_cache_spec_sliding_window"] = window
        if layout.window_of(group):  # as vLLM's offloading does, since it alone is not a prefix
            return [
                BlockStored([each], None, [], 0, None, lora_name=None, **common) for each in hashes
            ]
        ends = [(at + 1) * size for at in run]
        lookahead = [span.tokens[end : end + self._lookahead].tolist() for end in ends]
        event = BlockStored(
            block_hashes=hashes,
            parent_block_hash=parent,
            token_ids=span.tokens[run.start * size : run.stop * size].tolist(),
            block_size=size,
            lora_id=span.lora.adapter_id if span.lora else None,
            lora_name=span.lora.name if span.lora else None,
            extra_keys=kv_cache_utils.to_event_extra_keys(span.extra_keys[run.start : run.stop]),
            lookahead_token_ids=lookahead if self._lookahead else None,
            **common,
        )
        return [event]


def _external(block_hash: Any) -> Any:
    return None if block_hash is None else kv_cache_utils.maybe_convert_block_hash(block_hash)


def _runs(numbers: Iterable[int]) -> Iterable[range]:
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)
