"""What a very long request costs to plan: two real protocol cores, and addresses with no memory."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import akv
from akv.backends import Revokes
from akv.cache.layout import Tables
from akv.cache.pages import destination_tables, source_tables
from akv.planning.leg import DESTINATION, SOURCE
from akv.protocol import actions
from akv.protocol.core import Core
from akv.protocol.messages import Intent, Profile, Staging, Team
from akv.registry import Registry
from akv.settings import slots_per_direction

_LAYERS, _PAGE_TOKENS, _HEAD_DIM = 80, 16, 128  # one of eight ranks of a 70B model: a head each


class _End:
    """One side's core, with a clock on what would run on its loop and what on its threads."""

    def __init__(self, port: int, pages: int) -> None:
        shape, settings = (pages, 2, _PAGE_TOKENS, _HEAD_DIM), akv.Settings()
        layers = [akv.Reservation(shape, torch.bfloat16) for _ in range(_LAYERS)]
        self.cache = akv.Cache.from_tensors(layers, "page kv token dim")
        self.lender, self.layout = self.cache._lender, self.cache._layout
        self.lender.spaces[0].usable[:] = True  # no byte is ever touched
        self.address, name = f"tcp://127.0.0.1:{port}", str(port)
        profile = Profile(
            *(name, f"{self.address}#{name}", "none", {}, self.layout),
            Staging(0, settings.slot_bytes, slots_per_direction(settings)),
            *(settings.peer_timeout, None, Team(name, 0, 1, [b.key for b in self.layout.buffers])),
        )
        self.core = Core(profile, settings, Registry(), shared=True)
        self.spent = Counter[str]()

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter_ns()
        yield
        self.spent[what] += time.perf_counter_ns() - started


class _Pair:
    def __init__(self, tokens: int) -> None:
        self._tokens, self._pages = tokens, tokens // _PAGE_TOKENS
        self._ends = self._sender, self._receiver = [_End(n, 2 * self._pages) for n in (1, 2)]
        self._moves: deque[tuple[_End, actions.StartWrite | actions.Scatter]] = deque()
        self._moved = 0

    def request(self, number: int) -> dict[str, float]:
        """Take one request from its two calls to its outcome. Return the busier side's times."""
        sender, receiver, tokens = self._sender, self._receiver, self._tokens
        ticket = akv.Ticket(str(number), source=sender.address, tokens=tokens)
        rng = np.random.default_rng(number)
        ours, theirs = (rng.permutation(2 * self._pages)[: self._pages].tolist() for _ in range(2))
        with sender.timing("plan"):
            tables: Tables = source_tables(ours, sender.layout, tokens)
            leases = [sender.lender.lease(tables, writes=False)]
            send = sender.core.send(ticket, receivers=1, claim_timeout=60, timeout=None)
            sender.core.offer(send, tables, sender.layout.layers, tokens, b"")
        with receiver.timing("plan"):
            spaces = receiver.lender.spaces
            tables, have = destination_tables(theirs, receiver.layout, spaces, tokens, 0)
            leases.append(receiver.lender.lease(tables, writes=True))
            receiver.core.receive(ticket, tables, have=have, intent=Intent.TAKE, timeout=None)
        self._converse("plan")
        while self._moves:
            self._move(*self._moves.popleft())
            self._converse("messages")
        if self._moved != 2 * self._pages * sender.cache.page_bytes:
            raise RuntimeError(
                f"the two sides planned {self._moved} bytes, which is not the request"
            )
        times = {
            f"{what}_ms": max(end.spent.pop(what) for end in self._ends) / 1e6
            for what in ("plan", "messages", "ranges")
        }
        self._moved = 0
        for end, lease in zip(self._ends, leases, strict=True):
            end.lender.release(lease)
        return times

    def _converse(self, phase: str) -> None:
        """Let both cores act until all that they wait for is bytes."""
        events: list[tuple[_End, Callable[[Core], None]]] = [(e, Core.flush) for e in self._ends]
        while events:
            end, event = events.pop(0)
            with end.timing(phase):
                event(end.core)
                end.core.flush()
            while action := end.core.next_action():
                events += self._answer(end, action)

    def _answer(
        self, end: _End, action: actions.Action
    ) -> list[tuple[_End, Callable[[Core], None]]]:
        match action:
            case actions.Transmit(data=data) if end is self._receiver:
                return [(self._sender, lambda core: core.packet(b"receiver", data))]
            case actions.Transmit(data=data):
                return [(self._receiver, lambda core: core.packet(end.address, data))]
            case actions.OpenGateway(gateway=number):
                return [(end, lambda core: core.gateway_opened(number, b"", Revokes.ANY_WRITER))]
            case actions.OpenConnection(connection=number):
                return [(end, lambda core: core.connected(number, None))]
            case actions.StartWrite() | actions.Scatter():
                self._moves.append((end, action))
        return []

    def _move(self, end: _End, job: actions.StartWrite | actions.Scatter) -> None:
        side = SOURCE if end is self._sender else DESTINATION
        with end.timing("ranges"):
            rows = job.leg.rows(side, job.piece, job.pages)
        self._moved += sum(len(row.buffers) * len(row.offsets) * row.width for row in rows)
        with end.timing("messages"):
            if isinstance(job, actions.Scatter):
                end.core.scattered(job.grant)
            elif end.core.may_submit(job.write):
                end.core.submitted(job.write)
                end.core.write_done(job.write)


def measure(tokens: int, rounds: int) -> dict[str, Any]:
    pair = _Pair(tokens)
    _, *runs = map(pair.request, range(1 + rounds))  # the first makes first contact
    return {"tokens": tokens} | {key: statistics.median(r[key] for r in runs) for key in runs[0]}
