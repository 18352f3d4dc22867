"""Describing a running runtime, for `Runtime.statistics`, and answering operators."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from akv.errors import AkvError
from akv.outcomes import Held, StoreContents
from akv.prefix.prompt import Prompt
from akv.prefix.upkeep.admin import StoreAdmin
from akv.protocol import operator
from akv.protocol.core import Core
from akv.protocol.operator import (
    MOST_ROWS,
    HeldRow,
    OperatorReply,
    PromptFields,
    RuntimeStatus,
    StoreRequest,
    TransferRow,
)
from akv.runtime.lifetime import Lifetime
from akv.telemetry.statistics import Statistics
from akv.transfers.table import TransferRecord


def statistics_of(lifetime: Lifetime) -> Statistics:
    """Add the state of now to the counts since the start. Call it on the runtime's loop."""
    cores, records = _cores(lifetime), lifetime.transfers.records
    peers = [row for core in cores for row in core.peers()]
    held, oldest = lifetime.held(), next(iter(records.values()), None)
    return replace(
        lifetime.transfers.counters.statistics(lifetime.stores.statistics()),
        open_transfers=len(records),
        oldest_open_seconds=oldest.observer.seconds if oldest else 0.0,
        quarantined_bytes=sum(each.bytes for each in held),
        oldest_quarantine_seconds=max((each.seconds for each in held), default=0.0),
        rotations=sum(core.rotations for core in cores),
        peers=len({row.endpoint for row in peers}),
        paths=dict(Counter(row.path for row in peers if row.path)),
        networks=dict(Counter(row.network for row in peers if row.network)),
        lanes=dict(Counter(lane for row in peers for lane in row.lanes)),
        tcp_fallbacks=sum(row.fallback is not None for row in peers),
    )


def answer_operator(
    lifetime: Lifetime,
    data: bytes,
    reply: Callable[[bytes], None],
    confirm_dead: Callable[[str], None],
) -> None:
    """Answer an operator's command, whose caller has been authorised."""
    try:
        if (request := operator.decode_request(data)).store is not None:
            admin = lifetime.stores.admin(shared=request.store.shared)
            lifetime.spawn(_look_after(admin, request.store, reply))
            return
        if request.confirm_dead is not None:
            confirm_dead(request.confirm_dead)
    except AkvError as error:
        reply(operator.encode(OperatorReply(refusal=str(error))))
    else:
        reply(_encoded_status(lifetime))


async def _look_after(
    admin: StoreAdmin, request: StoreRequest, reply: Callable[[bytes], None]
) -> None:
    found: Mapping[str, StoreContents | int]
    try:
        match request.action, request.prompt:
            case "show", _:
                found = await admin.contents()
            case "verify", _:
                found = await admin.verify(repair=request.repair)
            case "clear", _:
                found = await admin.clear()
            case _, fields:
                prompt = Prompt(**msgspec.structs.asdict(fields or PromptFields([])))
                found = await admin.remove(prompt, have=request.have)
        reply(operator.encode(OperatorReply(stores={_text(k): v for k, v in found.items()})))
    except Exception as error:
        reply(operator.encode(OperatorReply(refusal=_text(str(error) or repr(error)))))


def _text(text: str) -> str:
    """Escape bytes that are not UTF-8, as a store's path may have."""
    return text.encode(errors="backslashreplace").decode()


def _encoded_status(lifetime: Lifetime) -> bytes:
    try:
        return operator.encode(OperatorReply(_status_of(lifetime)))
    except Exception as error:  # looking at a worker must never stop it
        return operator.encode(OperatorReply(refusal=f"its status cannot be shown: {error!a}"))


def _status_of(lifetime: Lifetime) -> RuntimeStatus:
    assert lifetime.peers.core is not None
    core, records = lifetime.peers.core, lifetime.transfers.records
    counters, held, by_peer = lifetime.transfers.counters, lifetime.held(), Counter[str]()
    for each in held:
        by_peer[each.peer] += each.bytes
    return RuntimeStatus(
        endpoint=core.profile.endpoint,
        transport=core.profile.transport,
        open_transfers=len(records),
        leased_bytes=counters.leased_bytes,
        quarantined_bytes=by_peer.total(),
        rotations=sum(each.rotations for each in _cores(lifetime)),
        outcomes={
            f"{kind} {outcome}": count
            for kind, counts in sorted(counters.transfers.items())
            for outcome, count in sorted(counts.items())
        },
        held_by_peer=dict(by_peer),
        lookups=counters.lookups["lookups"],
        lookup_asked_tokens=counters.lookups["asked"],
        lookup_found_tokens=counters.lookups["found"],
        peers=[row for each in _cores(lifetime) for row in each.peers()],
        other_ranks=[
            each for each in lifetime.replica_ranks.endpoints if each != core.profile.endpoint
        ],
        transfers=list(map(_transfer_row, itertools.islice(records.values(), MOST_ROWS))),
        held=list(map(_held_row, heapq.nlargest(MOST_ROWS, held, lambda each: each.seconds))),
    )


def _cores(lifetime: Lifetime) -> list[Core]:
    return [service.core for service in lifetime.services if service.core is not None]


def _transfer_row(record: TransferRecord) -> TransferRow:
    ticket = record.ticket
    return TransferRow(
        *(record.kind, ticket.key, ticket.attempt, ticket.tokens, record.observer.peer),
        state="open" if record.outcome is None else "ended",
        leased_bytes=0 if record.released else record.leased_bytes,
        seconds=record.observer.seconds,
    )


def _held_row(held: Held) -> HeldRow:
    ticket = held.ticket
    return HeldRow(
        ticket.key, ticket.attempt, held.peer, held.memory, held.bytes, held.missing, held.seconds
    )
