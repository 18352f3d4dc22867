"""A prompt of five pages, and ways to look at the worker that stores it."""

import akv
from tests.support.workers import until

PROMPT = akv.Prompt(range(40))
OURS, THEIRS = [9, 3, 4, 20, 1], [2, 30, 11, 5, 63]


def other(number, tokens=40):
    """A prompt that shares no page with `PROMPT`, or with another of these."""
    return akv.Prompt(range(tokens), salt=str(number))


def counts(worker):
    return next(iter(worker.runtime.statistics().stores.values()))


def tier_of(worker):
    return worker.runtime._lifetime.stores.tiers[0]


async def settled(worker):
    await until(lambda: not tier_of(worker)._calls)


def memory(pages=64, kv=None):
    """The URL of a memory tier with room for so many pages of `kv`, or of the usual cache."""
    return f"memory://?max_bytes={pages * (kv.cache.page_bytes if kv else 2048)}"


async def publish(worker, prompt=PROMPT, salt=0, **options):
    """Compute a prompt in the worker's first pages, and publish it."""
    pages = range(-(-len(prompt) // worker.kv.page_tokens))
    worker.kv.fill(pages, len(prompt), salt)
    return await worker.runtime.publish(prompt, pages, **options)
