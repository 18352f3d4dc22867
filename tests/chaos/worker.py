"""A worker process: it moves pages as told, and checks every page that passes through it.

It keeps no counts. Each fact goes to the supervisor at once, where a kill cannot take it back.
"""

import asyncio
import ctypes
import faulthandler
import gc
import itertools
import logging
import os
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from unittest import mock

import numpy as np
import torch
import zmq

import akv
from tests.chaos import bugs, network
from tests.chaos.config import SETTLE_WITHIN, TIER_PAGES
from tests.chaos.device_memory import DeviceMemory
from tests.chaos.memory import AXES, PAGE_BYTES, PAGE_TOKENS, Allocator, Memory, stamps_of
from tests.chaos.processes import Line
from tests.chaos.prompts import HEAD_PAGES, Text
from tests.chaos.tier import TierProbe
from tests.support import devices
from tests.support.caches import SCOPE
from tests.support.slowdown import SLOWDOWN
from tests.support.workers import options_for

_PEER_STORE_TIMEOUT = 2.0 * SLOWDOWN  # so that faults outlast it. That of a hint is akv's own.


def main(end, config, memory_path):
    faulthandler.enable()
    for name in "UCX_TLS", "UCX_NET_DEVICES":  # these would override the path
        os.environ.pop(name, None)
    if config.namespace is not None:
        network.enter(config.namespace)
    threading.excepthook = lambda info: _crash(info.exc_value)
    sys.unraisablehook = lambda info: _crash(info.exc_value)
    os.environ[devices.VARIABLE] = config.device
    for name, value in config.constants.items():
        mock.patch(name, value).start()
    if config.bug is not None:
        getattr(bugs, config.bug)()
    if devices.on_host():
        tensor = torch.from_numpy((memory := Memory(memory_path)).words.view(np.int64))
    else:
        tensor = (memory := DeviceMemory(memory_path, config.device)).tensor
    asyncio.run(_serve(end, config, memory, tensor))


def _crash(error):
    traceback.print_exception(error)
    os._exit(1)


class _MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def _heap_in_use():
    """What glibc's malloc has handed out. It is first made to return what it can of the rest."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _MallocInfo
    sizes = libc.mallinfo2().sizes
    return sizes[4] + sizes[7]  # hblkhd and uordblks


def _clear_bounded_caches():
    """These gain a few entries with each new peer, and would take a long run to fill."""
    sys._clear_type_cache()
    re.purge()
    for value in range(4096):  # this one is filled instead: pyzmq keeps each value of an event
        zmq.Event(value)
    for module in [each for name, each in sys.modules.items() if name.startswith("akv")]:
        for function in vars(module).values():
            if hasattr(type(function), "cache_clear") and function.cache_info().maxsize:
                function.cache_clear()


class _Log(logging.StreamHandler):
    """Reports paths, rotations, and errors that akv or asyncio would only log."""

    def __init__(self, line, name):
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(monotonic).3f {name} %(message)s"))
        self._line = line

    def emit(self, record):
        record.monotonic = time.monotonic()
        super().emit(record)
        if record.levelno >= logging.ERROR:
            self._line.post(event="failure", text=self.format(record))
        elif "rotation_started" in record.getMessage():
            self._line.post(event="rotation")
        elif connected := re.search("peer_connected.* path='(.+?)'", record.getMessage()):
            maybe_tier = bool(re.search("/memory#|role='receiver'", connected[0]))
            self._line.post(event="connected", path=connected[1], maybe_tier=maybe_tier)


async def _serve(end, config, memory, tensor):
    line = Line(end)
    logging.basicConfig(level=logging.INFO, handlers=[_Log(line, config.name)])
    memory.poison(np.arange(memory.pages))
    cache = akv.Cache.from_tensors(tensor.view(torch.int32), AXES)
    options = options_for(config.path) | config.options
    options["stores"] = [f"memory://?max_bytes={TIER_PAGES * PAGE_BYTES}"] + [
        akv.StoreSettings(address.replace("tcp", "peer"), timeout=_PEER_STORE_TIMEOUT)
        for address in config.peers
    ]
    settings = akv.Settings(**config.settings)
    async with akv.Runtime(
        cache, SCOPE, listen=config.listen, settings=settings, **options
    ) as runtime:
        await Worker(config, line, memory, cache, runtime).serve()


def _told(error):
    return {"error": error and type(error).__name__, "text": error and str(error)}


class Worker:
    def __init__(self, config, line, memory, cache, runtime):
        self._config, self._line, self._memory = config, line, memory
        self._cache, self._runtime = cache, runtime
        self._allocator = Allocator(memory.pages)
        self._tasks = set()
        self._open = {}  # transfers that have no outcome yet, by their calls
        self._holds = (f"{runtime.endpoint} {number}" for number in itertools.count())
        self._tier = TierProbe(runtime)
        self._tier.watch_sends(self._tier_sends, self._tier_changed)

    async def serve(self):
        self._line.post(event="ready", endpoint=self._runtime.endpoint)
        async for order in self._line:
            if (name := order.pop("order")) == "stop":
                break
            self._spawn(getattr(self, name), **order)
        await asyncio.sleep(0)  # the last orders start before admission closes
        await self._runtime.drain(order["drain"])
        await self.settle(None)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        if not devices.on_host():  # otherwise the supervisor does
            self._check(np.arange(self._memory.pages), "pages changed by its end")

    async def send(self, call, ticket, *, scattered, cancel_after=None, watched=False, **options):
        ticket = akv.Ticket.from_dict(ticket)
        if (table := self._allocate(call, ticket.tokens // PAGE_TOKENS, scattered)) is None:
            return
        self._memory.write(table, stamps_of(ticket.key, ticket.attempt, len(table)))
        transfer = self._runtime.send(ticket, table, aux=[ticket.key, ticket.attempt], **options)
        if watched:
            self._line.post(event="started", call=call)
        error = await self._outcome(call, transfer, cancel_after)
        self._line.post(event="ended", call=call, kind="send", **_told(error))
        await self._retire(transfer, table)

    async def receive(
        self, call, ticket, *, scattered, timeout, cancel_after=None, watched=False, linger=0
    ):
        ticket = akv.Ticket.from_dict(ticket)
        if (table := self._allocate(call, ticket.tokens // PAGE_TOKENS, scattered)) is None:
            return
        self._memory.disown(table)
        if watched:
            some = self._announce(call, table)
        transfer = self._runtime.receive(ticket, table, timeout=timeout)
        if watched:
            await self._memory.show(some, transfer)
        if (error := await self._outcome(call, transfer, cancel_after)) is None:
            self._memory.expect(table, stamps_of(ticket.key, ticket.attempt, len(table)))
            self._check(table, f"{ticket} succeeded with wrong bytes")
            if transfer.result().aux != [ticket.key, ticket.attempt]:
                self._line.post(event="corrupt", text=f"{ticket} succeeded with a wrong payload")
        self._line.post(event="ended", call=call, kind="receive", **_told(error))
        await self._retire(transfer, table, linger=0 if error else linger)

    async def publish(self, call, text, *, scattered, cancel_after=None):
        text = Text(*text)
        if (table := self._allocate(call, text.pages, scattered)) is None:
            return
        self._memory.write(table, text.stamps())
        transfer = self._runtime.publish(akv.Prompt(text.tokens()), table)
        error = await self._prefix_outcome(call, transfer, cancel_after)
        self._prefix_ended(call, "publish", transfer, error)
        await self._retire(transfer, table, kind="publish", peer=None)

    async def lookup(self, call, text, source):
        text = Text(*text)
        tokens = await self._runtime.lookup(akv.Prompt(text.tokens()), source=source)
        if tokens not in range(0, text.length + 1, PAGE_TOKENS):
            self._line.post(event="failure", text=f"a lookup of {text} offered {tokens} tokens")
        self._line.post(event="ended", call=call, error=None, pages=tokens // PAGE_TOKENS)

    async def fetch(
        self,
        call,
        text,
        source,
        *,
        pages,
        scattered,
        timeout,
        have=0,
        cancel_after=None,
        watched=False,
    ):
        """`pages` and `have` count pages. Those outside that range must not change."""
        text = Text(*text)
        if (table := self._allocate(call, text.pages, scattered)) is None:
            return
        stamps, prompt = text.stamps(), akv.Prompt(text.tokens())
        self._memory.write(table[:have], stamps[:have])
        self._memory.disown(table[have:pages])
        if watched:  # its own tier has the head, which says nothing of the peer's write
            some = self._announce(call, table[HEAD_PAGES:])
        extent = {"tokens": pages * PAGE_TOKENS, "have": have * PAGE_TOKENS}
        transfer = self._runtime.fetch(prompt, table, **extent, timeout=timeout, source=source)
        self._spawn(self._time_from_timeout, transfer=transfer, timeout=timeout, source=source)
        if watched:
            self._spawn(self._memory.show, table=some, transfer=transfer)
        if (error := await self._prefix_outcome(call, transfer, cancel_after)) is None:
            result = transfer.result()
            reached = result.tokens // PAGE_TOKENS
            self._memory.expect(table[have:reached], stamps[have:reached])
            self._check(table, f"a fetch of {text} reported {result.tokens} tokens, some wrong")
            if not have <= reached <= pages or not transfer.is_released():
                self._line.post(event="failure", text=f"{transfer} of {extent} gave {result}")
            self._line.post(
                event="tally", counts={"fetches": 1, "cut_short": bool(result.shortfall)}
            )
        self._prefix_ended(call, "fetch", transfer, error)
        await self._retire(transfer, table, kind="fetch", peer=source)

    async def cancel(self, call):
        if call in self._open:
            self._open[call].cancel()

    async def settle(self, call, within=SETTLE_WITHIN):
        """Wait a bounded time for all memory to come back, and say what has not."""
        deadline = time.monotonic() + within
        while self._outstanding() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        held = list(map(str, self._runtime.held()))
        held.append(f"{self._tier.pinned_bytes()} bytes of its memory tier are pinned")
        self._line.post(event="settled", call=call, bytes=self._outstanding(), held=held)

    async def census(self, call):
        _clear_bounded_caches()
        gc.collect()
        counts = {"python_blocks": sys.getallocatedblocks(), "tasks": len(asyncio.all_tasks())}
        self._line.post(event="census", call=call, counts={"heap_bytes": _heap_in_use()} | counts)

    def _spawn(self, method, **arguments):
        self._tasks.add(task := asyncio.create_task(self._answer(method, arguments)))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, method, order):
        try:
            await method(**order)
        except Exception as error:
            _crash(error)

    def _outstanding(self):
        held = self._runtime.held()
        pages = sum(each.bytes for each in held if each.memory == "pages")
        slots = sum(each.bytes for each in held if each.memory != "pages")
        leased = self._cache.leased_pages * self._cache.page_bytes + self._tier.pinned_bytes()
        return max(pages, leased) + slots

    def _announce(self, call, table):
        """Tell the supervisor which pages to watch for the first bytes, and return those."""
        some = table[::16].tolist()
        poison = self._memory.glimpse(some).tolist()
        self._line.post(event="started", call=call, table=some, glimpse=poison)
        return some

    def _allocate(self, call, pages, scattered):
        table = self._allocator.take(pages, scattered=scattered)
        if table is None:
            self._line.post(event="ended", call=call, kind="neither", error="NoFreePages")
        else:
            self._check(table, "free pages changed")
        return table

    async def _outcome(self, call, transfer, cancel_after):
        """Return the error, or nothing for a success."""
        self._open[call] = transfer
        if cancel_after is not None:
            with suppress(akv.AkvError, TimeoutError):  # cancels this task's wait, and so the work
                async with asyncio.timeout(cancel_after):
                    await transfer
        try:
            await transfer
        except akv.AkvError as error:
            if error.retry == "give_up":  # no fault explains one of these
                self._line.post(event="failure", text=repr(error))
            elif cancel_after is not None and isinstance(error, akv.TransferCancelledError):
                self._line.post(event="cancellation")
            if self._config.fail_together:
                for other in list(self._open.values()):
                    other.cancel()
            return error
        finally:
            del self._open[call]
        return None

    async def _prefix_outcome(self, call, transfer, cancel_after):
        """No fault may fail a fetch or a publish. Only the caller's own cancellation does."""
        error = await self._outcome(call, transfer, cancel_after)
        cancelled = cancel_after is not None or self._config.fail_together
        if error and not (cancelled and isinstance(error, akv.TransferCancelledError)):
            self._line.post(event="failure", text=f"a fetch or a publish failed: {error!r}")
        return error

    def _prefix_ended(self, call, kind, transfer, error):
        result = None if error else transfer.result()
        done = {"tokens": result.tokens, "shortfall": result.shortfall} if result else {}
        self._line.post(event="tally", counts=self._tier.tally())
        self._line.post(event="ended", call=call, kind=kind, **_told(error), **done)

    async def _time_from_timeout(self, transfer, timeout, source):
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await transfer.released()
        if not transfer.done():
            await self._time_release(transfer, kind="fetch", peer=source)

    def _tier_sends(self, transfer):
        async def time_release():
            with suppress(akv.AkvError):
                await transfer
            await self._time_release(transfer, **self._hold(transfer))

        self._spawn(time_release)

    def _tier_changed(self, pages):
        self._line.post(
            event="corrupt", text=f"a tier's pages changed under a send ({pages} pages)"
        )

    async def _time_release(self, transfer, **about):
        if not transfer.is_released():
            hold = next(self._holds)
            self._line.post(event="held", hold=hold, at=time.monotonic(), **about)
            await transfer.released()
            self._line.post(event="released", hold=hold, at=time.monotonic())

    async def _retire(self, transfer, table, linger=0, **about):
        """Poison the pages as soon as they are released, and free them."""
        if not transfer.is_released():
            if self._config.free_on_timeout:
                # Its next owner writes to them now. They stay off the free list only because akv
                # would refuse to lease them again.
                self._memory.poison(table)
            await self._time_release(transfer, **about or self._hold(transfer))
        if linger:  # as a decode would
            await asyncio.sleep(linger)
        self._check(table, "pages changed under their owner")
        self._memory.poison(table)
        self._allocator.give_back(table)

    def _hold(self, transfer):
        ticket = transfer.ticket
        peers = [held.peer for held in self._runtime.held() if held.ticket == ticket]
        if ticket.source == self._runtime.endpoint or "/memory#" in ticket.source:
            return {"kind": "send", "peer": peers[0] if peers else None}
        return {"kind": "receive", "peer": ticket.source}

    def _check(self, table, text):
        if spoiled := self._memory.spoiled(table):
            self._line.post(event="corrupt", text=f"{text} ({len(spoiled)} pages)")
