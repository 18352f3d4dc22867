"""A worker's whole cache."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

import akv
from akv.integrations.vllm.layout import attention, groups, recurrent
from akv.integrations.vllm.layout.layer import Layer


def cache_of(config: Any, caches: Any, tensors: Mapping[str, torch.Tensor]) -> akv.Cache:
    """Describe the tensors that vLLM registers. All groups draw on one pool of blocks."""
    sizes, described = groups.page_tokens(config, caches), dict[str, akv.Group]()
    for number, group, layers in _layers(config, caches, tensors):
        state = groups.is_state(group)
        described[str(number)] = akv.Group(
            *(buffers for layer in layers for buffers in _buffers_of(layer, state=state)),
            window=groups.window_of(group),
            state=state,
            page_tokens=None if state else sizes[number],
            shares=next(iter(described), None),
        )
    return akv.Cache(described, lookahead=groups.lookahead_of(config))


class BlockZeroer:
    """Zeroes the parts of a request's blocks that a load may leave unwritten.

    Where groups keep different types in the same blocks, one group's old bytes can be a NaN to
    another, and a kernel that masks a token by multiplying with zero spreads that NaN. So vLLM
    zeroes new blocks, except those that are being loaded. But a load writes nothing after its last
    token or before a window, and nothing for a drafter that its source lacks.
    """

    def __init__(self, config: Any, caches: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        self._groups = []
        sizes = groups.page_tokens(config, caches)
        for number, group, layers in _layers(config, caches, tensors):
            drafts = [layer for layer in layers if layer.module.is_draft_layer]
            others = [layer for layer in layers if not layer.module.is_draft_layer]
            if groups.is_state(group) or not caches.needs_kv_cache_zeroing:
                others = []
            size = None if groups.is_state(group) else sizes[number]
            window = groups.window_of(group)
            self._groups.append((str(number), size, window, _bytes(drafts), _bytes(others)))

    @torch.inference_mode()
    def zero(self, tables: groups.Tables, have: Mapping[str, int], tokens: int) -> None:
        """Call this just before the load starts, on the stream that the load then waits for."""
        for name, size, window, drafts, others in self._groups:
            if not (drafts or others) or have[name] == tokens:
                continue
            table, size = tables[name], size or tokens
            loaded = range(have[name] // size, -(-tokens // size))
            # A source with smaller blocks has freed more of what is behind the window.
            seen = -(-max(0, tokens + 1 - window) // size) if window else 0
            edges = [at for at in loaded if at < seen or (at + 1) * size > tokens]
            _zero(drafts, (table[at] for at in loaded))
            _zero(others, (table[at] for at in edges))


def _layers(
    config: Any, caches: Any, tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[int, Any, list[Layer]]]:
    """Leave out layers that read another's cache, and groups that only other stages have."""
    owners = {name for tensor in caches.kv_cache_tensors for name in tensor.layers}
    for number, group in groups.numbered(caches):
        specs = {name: spec for name, spec in group.kv_cache_specs.items() if name in owners}
        layers = [Layer(config, n, s, tensors[n], caches.num_blocks) for n, s in specs.items()]
        if layers:
            yield number, group, layers


def _buffers_of(layer: Layer, *, state: bool) -> Iterable[akv.Buffers]:
    if isinstance(layer.spec, MambaSpec):
        return recurrent.buffers_of(layer)
    if not isinstance(layer.spec, AttentionSpec):
        raise akv.ConfigError(f"akv cannot move the {type(layer.spec).__name__} of {layer.name}")
    if type(layer.module).__name__ == "PrefillPrefixLMAttention":
        # Its keys depend on later tokens, and a ticket or an entry names only the earlier ones.
        raise akv.ConfigError(f"akv cannot move the non-causal attention of {layer.name}")
    return [attention.ring_of(layer)] if state else attention.buffers_of(layer)


def _bytes(layers: Iterable[Layer]) -> list[torch.Tensor]:
    return [layer.pages.view(torch.uint8) for layer in layers]


def _zero(tensors: list[torch.Tensor], pages: Iterable[int]) -> None:
    if tensors and (present := [page for page in pages if page != akv.NO_PAGE]):
        index = torch.tensor(present).to(tensors[0].device, non_blocking=True)
        for tensor in tensors:
            tensor.index_fill_(0, index, 0)
