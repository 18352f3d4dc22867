"""`akv status` and `akv confirm-dead`: looking into a worker, and telling it of a peer's exit."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from akv.cli.calls import Caller, calling
from akv.cli.terminal import print_json, printable, progress
from akv.errors import AkvError, ConfigError, PeerLostError
from akv.protocol import operator
from akv.protocol.operator import OperatorRequest, PeerRow, RuntimeStatus

_CLEAR = "\x1b[H\x1b[2J"
_WARNING = """
You are vouching that this process has EXITED. Unreachable, frozen, paused or being killed is not
enough: if it can ever run again, it can write into pages that other requests have been given, and
corrupt their output with no error. Check on its own host, or with whatever supervises it.
"""


class Target(msgspec.Struct):
    address: str
    key: str | None
    runtime_key: str | None
    timeout: float


async def show(target: Target, *, every: float | None, as_json: bool) -> int:
    while True:
        try:
            with calling(target.address, target.key, target.runtime_key) as caller:
                status = await _ask(caller, OperatorRequest(), target)
        except PeerLostError as error:
            if every is None:
                raise
            progress(f"akv status: {error}")  # a worker that restarts is worth watching for
        else:
            if as_json:
                print_json(msgspec.to_builtins(status))
            else:
                clear = _CLEAR if every is not None and sys.stdout.isatty() else ""
                print(clear + "\n".join(_lines(status)), flush=True)
            if every is None:
                return 0
        await asyncio.sleep(every)


def confirm_dead(target: Target, peer: str, *, confirmed: bool, as_json: bool) -> int:
    """Run `akv confirm-dead`. It prompts outside any event loop, so that Ctrl-C works there."""

    async def ask(question: OperatorRequest) -> RuntimeStatus:
        with calling(target.address, target.key, target.runtime_key) as caller:
            return await _ask(caller, question, target)

    status, name = asyncio.run(ask(OperatorRequest())), peer.rpartition("#")[2]
    if not re.fullmatch("[0-9a-f]{16}", name):
        raise ConfigError(
            f"{peer!r} names no incarnation: give a peer as `akv status` shows it, with the part "
            "after its '#'. An address alone may be a live worker's by now"
        )
    held = sum(size for each, size in status.held_by_peer.items() if each.endswith(f"#{name}"))
    progress(f"{status.endpoint} holds {held:,} bytes for {peer}.")
    if rows := [row for row in status.peers if row.endpoint.endswith(f"#{name}")]:
        row = min(rows, key=lambda row: row.silent_seconds)
        progress(f"It calls itself process {row.pid}, and is {row.where}.")
        progress(f"It was last heard from {row.silent_seconds:.0f} s ago.")
        if row.where.endswith("this PID namespace") and row.state != "dead":
            progress("akv normally sees such a process exit, so it is probably STILL RUNNING.")
    progress(_WARNING)
    if not confirmed:
        if not sys.stdin.isatty():
            raise ConfigError("there is no terminal to ask on: pass --yes to vouch for it")
        print("Type 'exited' to vouch for it: ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip() != "exited":
            progress("Nothing was changed.")
            return 1
    asyncio.run(ask(OperatorRequest(confirm_dead=name)))
    if as_json:
        print_json({"confirmed_dead": peer, "held_bytes": held})
    else:
        print("Confirmed. Its memory returns once the rotation is over: see `akv status`.")
    return 0


async def _ask(caller: Caller, question: OperatorRequest, target: Target) -> RuntimeStatus:
    answer = operator.decode_reply(await caller.ask(operator.encode(question), target.timeout))
    if answer.status is None:
        raise AkvError(f"{target.address} refuses: {answer.refusal}")
    return answer.status


def _lines(status: RuntimeStatus) -> Iterator[str]:
    yield printable(f"{status.endpoint}, with the {status.transport} transport")
    yield (
        f"{status.open_transfers:,} open transfers, {status.leased_bytes:,} bytes leased, "
        f"{status.quarantined_bytes:,} in quarantine, {status.rotations:,} rotations"
    )
    ended = ", ".join(f"{count:,} {what}" for what, count in status.outcomes.items())
    yield printable(f"Ended: {ended or 'none'}")
    if status.lookups:
        found, asked = status.lookup_found_tokens, status.lookup_asked_tokens
        yield f"Lookups: {status.lookups:,}, which found {found:,} of {asked:,} tokens"
    peers = [
        (p.endpoint, p.role, p.state, p.path, _way(p), f"{p.silent_seconds:.1f}", p.pid, p.where)
        for p in status.peers
    ]
    header = "ENDPOINT", "ROLE", "STATE", "PATH", "NETWORK", "SILENT", "PID", "WHERE"
    yield from _table("Peers", header, peers)
    for cause, count in Counter(p.fallback for p in status.peers if p.fallback).items():
        yield f"  WARNING: {count} of these use TCP and not RDMA, because {_cell(cause)}"
    transfers = [
        (t.kind, t.request, t.attempt, t.state, f"{t.seconds:.1f}", f"{t.leased_bytes:,}", t.peer)
        for t in status.transfers
    ]
    partial = len(transfers) < status.open_transfers
    title = "Transfers" + f", the oldest {len(transfers)}" * partial
    yield from _table(
        title, ("KIND", "REQUEST", "ATTEMPT", "STATE", "AGE", "BYTES", "PEER"), transfers
    )
    held = [
        (h.request, h.attempt, f"{h.seconds:.1f}", f"{h.bytes:,}", h.memory, h.peer, h.missing)
        for h in status.held
    ]
    partial = sum(row.bytes for row in status.held) < status.quarantined_bytes
    title = "Held memory" + f", the oldest {len(held)}" * partial
    yield from _table(title, ("REQUEST", "ATTEMPT", "AGE", "BYTES", "IN", "PEER", "AWAITING"), held)


def _way(peer: PeerRow) -> str | None:
    return f"{peer.network} ({', '.join(peer.lanes)})" if peer.lanes else peer.network


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    yield f"\n{title}" + ": none" * (not rows)
    cells = [[_cell(value) for value in row] for row in (header, *rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value).replace("\n", "\\n").replace("\t", "\\t"))
