"""Keeping blocks from reuse while a send or a publish reads them."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any


class Pins:
    """References to blocks in vLLM's pool, by the name of the order that reads them.

    A pin outlasts its request, and holds if the request is preempted or its window moves on.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._blocks: dict[str, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def add(self, blocks: Iterable[Any]) -> str:
        """Pin blocks, and return a name for the order that reads them."""
        name, real = secrets.token_hex(16), [block for block in blocks if not block.is_null]
        self._pool.touch(real)
        self._blocks[name] = real
        return name

    def release(self, name: str) -> None:
        """Unpin an order's blocks. Call this only when every rank has released the order.

        The blocks are freed last to first, so that vLLM evicts the end of a prefix before its
        start.
        """
        self._pool.free_blocks(reversed(self._blocks.pop(name, [])))
