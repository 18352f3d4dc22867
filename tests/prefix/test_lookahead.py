"""A drafter's cache of a position depends on the next token, and so must its name."""

import asyncio

import pytest
import torch

import akv
from tests.support.caches import Kv
from tests.support.engines import engine
from tests.support.stores import files_of

OURS, THEIRS = [9, 3, 4, 20, 1, 7], [2, 30, 11, 5, 6, 63]


def scope(speculation):
    return akv.Scope(model="toy", revision="1", speculation=speculation)


def branching(at, tokens=41, **options):
    """A prompt that leaves the published one after `at` tokens."""
    return akv.Prompt([*range(at), *range(1000, 1000 + tokens - at)], **options)


def kv_with(lookahead=None, optional=False, first_layer=0):
    kv = Kv(first_layer=first_layer)
    axes, options = "kv page token head dim", {"first_layer": first_layer, "optional": optional}
    kv.cache = akv.Cache(akv.Group(akv.Buffers(kv.storage, axes, **options)), lookahead=lookahead)
    return kv


@pytest.fixture(params=["directory", "memory"])
def stores(request, tmp_path):
    return [tmp_path if request.param == "directory" else "memory://?max_bytes=1MiB"]


@pytest.fixture
def stocked(start, stores):
    async def stocked(kv=None, speculation=None, tokens=41):
        worker = await start(kv, scope(speculation), path="plain", stores=stores)
        worker.kv.fill(OURS, tokens)
        return worker, await worker.runtime.publish(akv.Prompt(range(tokens)), OURS)

    return stocked


async def test_a_drafters_page_is_served_only_for_the_same_next_token(stocked):
    worker, _ = await stocked(speculation={"method": "eagle"})
    prompts = [branching(16), branching(17), branching(41), branching(41, media={16: "cat"})]
    offers = await asyncio.gather(*(worker.runtime.lookup(each, tokens=16) for each in prompts))
    assert offers == [8, 16, 16, 8]
    assert [(await worker.runtime.fetch(each, THEIRS)).tokens for each in prompts] == [8, 16, 40, 8]
    assert worker.kv.holds(THEIRS, 40)


async def test_a_page_whose_next_token_is_unknown_is_left_out_with_no_shortfall(stocked):
    worker, published = await stocked(speculation="mtp", tokens=40)
    assert (published.tokens, published.shortfall) == (32, None)
    assert await worker.runtime.lookup(akv.Prompt(range(41))) == 32
    assert await worker.runtime.lookup(akv.Prompt(range(32))) == 24
    fetched = await worker.runtime.fetch(akv.Prompt(range(32)), THEIRS)
    assert (fetched.tokens, fetched.shortfall) == (24, None)
    assert (await worker.runtime.fetch(akv.Prompt(range(32)), THEIRS, have=32)).tokens == 32


@pytest.mark.parametrize(
    ("speculation", "cache", "lookahead"),
    [
        ({"method": "ngram", "tokens": 4}, {}, 0),
        ({"drafter": "distilbert/distilgpt2"}, {}, 0),
        ({"drafter": "org/EAGLE3-8B"}, {}, 1),
        ({"algorithm": "NEXTN"}, {}, 1),
        ({"method": "a new one"}, {}, 1),
        ({"drafter": "/models/head-9f3a"}, {}, 1),
        ({"speculative_algorithm": "another", "drafter": "gpt2"}, {}, 1),
        ({"model": "/models/9f3a"}, {}, 1),
        (None, {"optional": True}, 1),
        ("eagle", {"lookahead": 0}, 0),
        (None, {"lookahead": 3}, 3),
    ],
)
async def test_the_lookahead_is_stated_or_follows_the_scope(stocked, speculation, cache, lookahead):
    worker, _ = await stocked(kv_with(**cache), speculation)
    offers = [await worker.runtime.lookup(branching(16 + lookahead - n)) for n in (0, 1)]
    assert offers == [16, 8]


async def test_entries_that_were_named_with_no_lookahead_are_never_served(start, tmp_path):
    """With a lookahead of one page, a page would otherwise get the name of the next."""
    old, new = [await start(kv_with(n), path="plain", stores=[tmp_path]) for n in (0, 8)]
    old.kv.fill(OURS, 40)
    await old.runtime.publish(prompt := akv.Prompt(range(40)), OURS)
    assert len(files_of(tmp_path)) == 10
    assert await new.runtime.lookup(prompt) == 0
    assert (await new.runtime.fetch(prompt, THEIRS)).tokens == 0


async def test_one_stage_with_a_drafter_gives_every_rank_its_lookahead(stores):
    ranks = [Kv(), kv_with(optional=True, first_layer=2)]
    async with engine([kv.cache for kv in ranks], stores=stores) as runtimes:
        for kv, runtime in zip(ranks, runtimes, strict=True):
            kv.fill(OURS, 41)
            await runtime.publish(akv.Prompt(range(41)), OURS)
        assert [await runtime.lookup(branching(16)) for runtime in runtimes] == [8, 8]


@pytest.mark.parametrize("lookahead", [-1, True, "1"])
def test_a_lookahead_must_be_a_count(lookahead):
    group = akv.Group(akv.Buffers([torch.zeros(2, 4)], "page token"))
    with pytest.raises(akv.LayoutError, match="lookahead must be an integer"):
        akv.Cache(group, lookahead=lookahead)
