"""Keeping the start of a sliding window for a little longer than vLLM does."""

import math
from typing import Any

from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext

_Blocks = dict[tuple[int, int], Any]  # by group, and by position in the group's table


class KeptWindows:
    """Pins the few blocks that a reply's last publish may need after they have left their window.

    A stored prefix ends at the end of a block, and needs its whole window there. A reply ends some
    tokens later, when vLLM may have freed the first block of that window.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._context, config = context, context.config
        self._sizes = layout.page_tokens(config, context.caches)
        self._reaches: dict[int, int] = {
            number: window - 1
            for number, group in layout.numbered(context.caches)
            if (window := layout.window_of(group))
        }
        # How far a request can get past one boundary before `keep` is called for the next.
        burst = (1 + config.num_speculative_tokens) * config.max_concurrent_batches
        self._ahead: int = math.lcm(*self._sizes) + layout.lookahead_of(config) + burst
        self._kept: dict[str, tuple[str, _Blocks]] = {}  # by request, with the name of the pin

    def safe_until(self, stored: int) -> float:
        """Return a length up to which a request loses no block after its first `stored` tokens."""
        return stored + min(self._reaches.values(), default=math.inf) - self._ahead

    def keep(self, request_id: str, stored: int, boundary: int) -> None:
        """Pin what is unpublished in the window at `boundary`, and may go before the next call."""
        tables, blocks, pins = self._tables(request_id), _Blocks(), self._context.pins
        for number, reach in self._reaches.items():
            table, size = tables[number], self._sizes[number]
            first, last = max(stored, boundary - reach), boundary + self._ahead - reach
            for at in range(first // size, min(last // size + 1, len(table))):
                blocks[number, at] = table[at]
        kept = (pins.add(blocks.values()), blocks) if blocks else None
        self.release(request_id)  # only now, or a block that stays would be free for a moment
        if kept:
            self._kept[request_id] = kept

    def tables(self, request_id: str, stored: int) -> tuple[list[list[Any]], int]:
        """Return a request's blocks, and the `history` that asks for none that has been freed."""
        tables, history = self._tables(request_id), 0
        for number, reach in self._reaches.items():
            table, size = tables[number], self._sizes[number]
            freed = (at for at in range(stored // size, len(table)) if table[at].is_null)
            if (last := max(freed, default=None)) is not None:
                history = max(history, (last + 1) * size + reach)
        return tables, history

    def release(self, request_id: str) -> None:
        if kept := self._kept.pop(request_id, None):
            self._context.pins.release(kept[0])

    def release_all(self) -> bool:
        """Unpin everything, and return whether there was anything."""
        requests = list(self._kept)
        for request_id in requests:
            self.release(request_id)
        return bool(requests)

    def _tables(self, request_id: str) -> list[list[Any]]:
        tables = list(map(list, self._context.manager.get_blocks(request_id).blocks))
        for (number, at), block in self._kept.get(request_id, ("", {}))[1].items():
            if at < len(tables[number]) and not block.is_null:
                tables[number][at] = block
        return tables
