"""Publishes and fetches: as a router's load, to show that peers serve, or for a fault to hit."""

import asyncio
import itertools
import time
from collections import deque

from tests.chaos.config import LONG_PAGES, TIER_PAGES
from tests.chaos.member import WorkerError
from tests.chaos.prompts import HEAD_PAGES, Text
from tests.chaos.traffic import first_bytes, has_started
from tests.support.slowdown import SLOWDOWN

_HEADS = 3
_RECENT = 4  # new prompts that a later one may repeat, shorten or continue
_CROWD_PAGES = TIER_PAGES // 2
_SERVES_WITHIN = 45.0 * SLOWDOWN  # a peer that has failed again and again is rested for 30 s
_tails = itertools.count(_HEADS)


def new_text(pages):
    """A prompt that shares its head with others, and nothing more."""
    tail = next(_tails)
    return Text(tail % _HEADS, tail, pages)


async def publish(member, text, **options):
    """Return how many of the tokens its tier now has."""
    reply = await member.order("publish", text=text, **{"scattered": False} | options).ended
    return reply.get("tokens", 0) if reply else 0


class Conversations:
    """Routes requests whose prompts often continue a recent one. Each fetches, then publishes.

    Args:
        most_pages: The length of the longest prompt.
        limits: Gives a fetch's `timeout` and `cancel_after`.
    """

    def __init__(self, chance, most_pages, limits):
        self._chance, self._most_pages, self._limits = chance, most_pages, limits
        self._recent = deque(maxlen=_RECENT)

    async def turn(self, member, other):
        """Serve a request on `member`, and say if it was published. A stale hint names `other`."""
        chance, holder = self._chance, other.config.listen
        text = new_text(chance.randint(1, self._most_pages))
        new = not self._recent or chance.random() < 0.4
        if not new:
            earlier, holder = chance.choice(self._recent)
            text = earlier._replace(pages=chance.choice([earlier.pages, text.pages]))
        (hint,) = chance.choices([holder, other.config.listen, None], [4, 1, 2])
        asked = {"text": text, "source": hint}
        pages, scattered = text.pages, chance.random() < 0.5
        if chance.random() < 0.5:
            reply = await member.order("lookup", **asked).ended
            pages = reply["pages"] if reply else 0
        if pages:
            extent = {"pages": pages, "have": chance.choice([0, 0, chance.randrange(pages)])}
            fetch = member.order("fetch", **asked, **extent, scattered=scattered, **self._limits())
            await fetch.ended
        cancel_after = self._limits()["cancel_after"]
        tokens = await publish(member, text, scattered=scattered, cancel_after=cancel_after)
        if tokens and new:
            self._recent.append((text, member.config.listen))
        return bool(tokens)


async def fill(member):
    """Publish a prompt as large as the tier, which fits only if every page can be evicted."""
    text = new_text(TIER_PAGES)
    if (tokens := await publish(member, text)) != text.length:
        raise WorkerError(f"{member.config.name}'s tier took {tokens} of {text.length} tokens")
    return text


async def fetch_from(source, reader, text=None, *, within=_SERVES_WITHIN):
    """Return a prompt that only `source` has, once `reader` has fetched it. Raise if that is late.

    It is given a hint only if `source` is not one of its `peer://` entries. With no `text`, the
    source publishes a new prompt for each try, since other traffic may evict it.
    """
    deadline, address = time.monotonic() + within, source.config.listen
    hint = None if address in reader.config.peers else address
    options = {"source": hint, "scattered": False, "timeout": 2 * SLOWDOWN}
    while True:
        if (wanted := text) is None:
            await publish(source, wanted := new_text(HEAD_PAGES + 4))
        reply = await reader.ask("fetch", text=wanted, pages=wanted.pages, **options)
        if reply.get("tokens") == wanted.length:
            return wanted
        if time.monotonic() > deadline:
            names = f"{source.config.name} does not serve {reader.config.name}"
            raise WorkerError(f"{names}: {reply}\n{reader.child.last_words()}")
        await asyncio.sleep(0.1 * SLOWDOWN)


async def start_long_fetch(source, reader, **options):
    """Do as `start_long_write` does, with a write from the memory tier of `source`."""
    text = new_text(LONG_PAGES)
    publishing = source.order("publish", text=text, scattered=False)
    await asyncio.wait([publishing.ended], timeout=SLOWDOWN)
    if not publishing.succeeded:
        return None
    asked = {"text": text, "source": source.config.listen, "pages": text.pages}
    fetch = reader.order("fetch", **asked, **options, watched=True)
    return await first_bytes(reader, fetch) if await has_started(fetch) else None


async def crowd(member):
    """Keep publishing new prompts, so that the tier soon evicts every page that it may."""
    while True:
        await publish(member, new_text(_CROWD_PAGES))
        await asyncio.sleep(0.3 * SLOWDOWN)
