"""Listing, verifying and deleting the entries of a shared store."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TypeVar, cast

import anyio
import numpy as np

from akv.backends import Listable, Store
from akv.copy.host import host_bytes
from akv.errors import StoreError, error_text
from akv.outcomes import StoreContents
from akv.prefix import entries
from akv.prefix.batches import BATCH_BYTES
from akv.prefix.entries import HEADER_BYTES, HEADROOM
from akv.prefix.slots import StoreSlot
from akv.prefix.tier import DIRECTIONS, Direction, Tier
from akv.ticket import Ticket

_AT_ONCE = 256  # names in one call
_LARGEST = 1 << 30  # a larger value is not an entry, and is not read
_OWNER = Ticket("verify", source="tcp://localhost:1", tokens=0)  # of the slots, for `Held`

_T = TypeVar("_T")
_Listed = list[tuple[str, int]]


async def contents(tier: Tier) -> StoreContents:
    return (await _count(tier))[0]


async def verify(tier: Tier, *, repair: bool) -> StoreContents:
    """Read and check every entry, of whichever model. With `repair`, delete those that are bad."""
    found, largest = await _count(tier)
    flaws = Counter[str]()
    slot_bytes = max(BATCH_BYTES, HEADROOM + min(largest, _LARGEST))
    async with _apart(tier, slot_bytes) as own, aclosing(_scan(own)) as scan:
        async for listed in scan:
            for batch in _batches(listed, slot_bytes):
                bad = await _check(own, batch, slot_bytes)
                flaws.update(bad.values())
                if repair and bad:
                    await _delete(own, list(bad))
                    tier.pages.drop(bad)
    return StoreContents(found.entries, found.bytes, flaws["damaged"], flaws["blank"])


async def clear(tier: Tier) -> int:
    """Delete every entry, of whichever model, and return how many there were."""
    count = 0
    async with _apart(tier) as own, aclosing(_scan(own)) as scan:
        async for listed in scan:
            await _delete(own, names := [name for name, _ in listed])
            tier.pages.drop(names)
            count += len(names)
    return count


async def remove(tier: Tier, batches: AsyncIterator[list[str]]) -> int:
    """Delete the entries with these names, and return how many there were."""
    count = 0
    async with _apart(tier) as own:
        async for names in batches:
            for start in range(0, len(names), own.store.batch):
                some = names[start : start + own.store.batch]
                count += sum(await _call(own, "fetch", "read", partial(_has, some)))
            await _delete(own, names)
            tier.pages.drop(names)
    return count


@asynccontextmanager
async def _apart(tier: Tier, slot_bytes: int = HEADROOM) -> AsyncIterator[Tier]:
    """Open the store again. The runtime's own calls then keep their slots and their deadlines."""
    own = tier.again()
    try:
        await own.start(slot_bytes, DIRECTIONS)
        yield own
    finally:
        with anyio.CancelScope(shield=True):
            await own.close()


async def _call(
    tier: Tier,
    direction: Direction,
    what: str,
    work: Callable[[Store], Awaitable[_T]],
    slot: StoreSlot | None = None,
) -> _T:
    """Call a store. A fetch takes a failure for a miss, but a repair must hear of it."""

    async def call(store: Store) -> tuple[_T] | OSError:
        try:
            return (await work(store),)
        except OSError as error:
            return error

    if not isinstance(answer := await tier.call(direction, call, slot), tuple):
        cause = "it failed or did not answer in time" if answer is None else error_text(answer)
        raise StoreError(f"the store {tier.name!r} could not be {what}: {cause}")
    return answer[0]


async def _scan(tier: Tier) -> AsyncGenerator[_Listed]:
    if not hasattr(type(tier.store), "scan"):
        raise StoreError(f"the store {tier.name!r} cannot list its entries")
    cursor: bytes | None = None
    while True:
        listed, cursor = await _call(tier, "fetch", "listed", partial(_next, cursor))
        for start in range(0, len(listed), _AT_ONCE):
            yield listed[start : start + _AT_ONCE]
        if cursor is None:
            return


async def _count(tier: Tier) -> tuple[StoreContents, int]:
    """Return what the store holds, and the size of its largest entry."""
    count = total = largest = 0
    async with _apart(tier) as own, aclosing(_scan(own)) as scan:
        async for listed in scan:
            sizes = [size for _, size in listed]
            count, total, largest = count + len(sizes), total + sum(sizes), max(largest, *sizes)
    return StoreContents(count, total), largest


def _batches(listed: _Listed, slot_bytes: int) -> list[_Listed]:
    batches, room = list[_Listed](), 0
    for name, size in listed:
        if (room := room - _room_for(size, slot_bytes)) < 0:
            batches.append([])
            room = slot_bytes - _room_for(size, slot_bytes)
        batches[-1].append((name, size))
    return batches


def _room_for(size: int, slot_bytes: int) -> int:
    return min(slot_bytes, HEADROOM + max(size, HEADER_BYTES))


async def _check(tier: Tier, batch: _Listed, slot_bytes: int) -> dict[str, str]:
    """Return the flaw of each entry that has one. An entry that has gone meanwhile has none."""
    await tier.slots["fetch"].reserve()
    with tier.slots["fetch"].use(_OWNER) as slot:
        rest, rooms = host_bytes(slot.address, slot_bytes).data, []
        for _, size in batch:
            rooms.append(rest[: _room_for(size, slot_bytes)])
            rest = rest[len(rooms[-1]) :]
        names, values = [name for name, _ in batch], [room[HEADROOM:] for room in rooms]
        sizes = await _call(tier, "fetch", "read", lambda store: store.read(names, values), slot)

        def check(keep: Tier = tier) -> dict[str, str]:  # the thread keeps the slots allocated
            found = zip(names, map(_flaw, rooms, sizes, names), strict=True)
            return {name: flaw for name, flaw in found if flaw}

        return await anyio.to_thread.run_sync(check)


def _flaw(room: memoryview, size: int | None, name: str) -> str | None:
    if size is None:
        return None
    try:
        entries.check(room, size, name)
    except entries.DamagedError:
        return "damaged"
    return None if np.frombuffer(room[HEADROOM + HEADER_BYTES :], np.uint8).any() else "blank"


async def _delete(tier: Tier, names: Sequence[str]) -> None:
    await _call(tier, "publish", "changed", lambda store: store.delete(names))


async def _has(names: Sequence[str], store: Store) -> list[bool]:
    return await store.has(names)


async def _next(cursor: bytes | None, store: Store) -> tuple[_Listed, bytes | None]:
    return await cast(Listable, store).scan(cursor)
