"""Single transfers with a purpose: to show that a pair works, or to give a fault a write to hit."""

import asyncio
import itertools
import time

import numpy as np

from tests.chaos.config import LONG_PAGES
from tests.chaos.excuses import Patient
from tests.chaos.member import WorkerError
from tests.chaos.memory import PAGE_TOKENS
from tests.support.slowdown import SLOWDOWN

_STARTS_WITHIN = 0.8 * SLOWDOWN
_HEALS_WITHIN = 30.0 * SLOWDOWN  # TCP backs off for about as long again as a link was cut


def ticket_for(sender, key, pages, attempt=0):
    tokens = pages * PAGE_TOKENS
    return {"key": key, "attempt": attempt, "source": sender.endpoint, "tokens": tokens}


async def reach(sender, receiver, key):
    """Raise unless a transfer between two healthy workers soon succeeds."""
    deadline = time.monotonic() + _HEALS_WITHIN
    options = {"scattered": False, "timeout": 2 * SLOWDOWN}
    for attempt in itertools.count():
        ticket = ticket_for(sender, key, 8, attempt)
        send = sender.order("send", ticket=ticket, **options)
        receive = receiver.order("receive", ticket=ticket, **options)
        await asyncio.wait([send.ended, receive.ended], timeout=_HEALS_WITHIN)
        if send.succeeded and receive.succeeded:
            return
        if time.monotonic() > deadline or not (sender.serving and receiver.serving):
            names = f"from {sender.config.name} to {receiver.config.name}"
            logs = f"{sender.child.last_words()}\n{receiver.child.last_words()}"
            raise WorkerError(f"nothing succeeds {names}\n{logs}")
        await asyncio.sleep(0.1)


async def run_patiently(sender, receiver, key, *, pages, scattered, delay):
    """Return how a patient request went, or nothing if a worker had no pages for it."""
    ticket, start = ticket_for(sender, key, pages), time.monotonic()
    options = {"ticket": ticket, "scattered": scattered, "timeout": _HEALS_WITHIN}
    calls = {receiver: receiver.order("receive", **options)}
    await asyncio.sleep(delay)
    calls[sender] = sender.order("send", claim_timeout=_HEALS_WITHIN, **options)
    error = None
    for ended in asyncio.as_completed([call.ended for call in calls.values()]):
        reply = await ended or {"error": "Gone", "text": "its worker has gone"}
        if reply["error"] is not None:
            for member, call in calls.items():  # the other side might wait out its timeout
                member.cancel(call)
            if reply["error"] == "NoFreePages":
                return None
            error = f"{reply['error']}: {reply['text']}"
            break
    return Patient(key, (sender.endpoint, receiver.endpoint), start, time.monotonic(), error)


async def start_long_write(sender, receiver, key, *, scattered, timeout):
    """Return as soon as bytes are seen to arrive, with a function that tells if some still lack.

    Return nothing if the write did not start, or was over before it was seen.
    """
    common = {"ticket": ticket_for(sender, key, LONG_PAGES), "scattered": scattered}
    send = sender.order("send", **common, timeout=2 * timeout, watched=True)
    if not await has_started(send):
        return None
    receive = receiver.order("receive", **common, timeout=timeout, watched=True)
    return await first_bytes(receiver, receive) if await has_started(receive) else None


async def first_bytes(receiver, receive):
    """Watch the pages of a receive or a fetch that has started. See `start_long_write`."""
    started = receive.started.result()
    poison, deadline = np.array(started["glimpse"], np.uint64), time.monotonic() + _STARTS_WITHIN

    def untouched():
        return receiver.memory.glimpse(started["table"]) == poison

    while not receive.ended.done() and time.monotonic() < deadline:
        if not (seen := untouched()).all():
            return (lambda: bool(untouched().any())) if seen.any() else None
        await asyncio.sleep(0.0005 * SLOWDOWN)
    return None


async def has_started(call):
    await asyncio.wait([call.started], timeout=_STARTS_WITHIN)
    return call.started.done() and call.started.result() is not None
