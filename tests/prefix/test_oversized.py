"""A prompt that is larger than a store, with windows, recurrent state and several ranks."""

import asyncio

import pytest

import akv
from tests.prefix.test_prefixes import ranks_of
from tests.support.engines import engine
from tests.support.models import Family, Part, Topology, attention, logical
from tests.support.stores import files_of

TOKENS, PROMPT = 192, akv.Prompt(range(192))
FULL = Family("full", [0, 1], [attention()], page_tokens=4)
WINDOW = Family("window", [2], [attention()], window=10, page_tokens=4)
SINKS = Family("window", [0], [attention()], window=10, sinks=4, page_tokens=4)
STATE = Family("state", [2], [Part("conv", {"channel": 4}, unit="request", sharded="channel")])
ROOM = 64  # entries, of which the full attention of the prompt alone has 96


async def publish(folder, model, topology, chunk, **options):
    """Return the tokens that the last chunk reports, and those that can be fetched afterwards."""
    ranks, tensors = ranks_of(model, topology, 0), logical(model, TOKENS)
    store = akv.StoreSettings(folder, timeout=60, options={"max_bytes": str(ROOM * 4096)})
    async with engine([rank.cache for rank in ranks], stores=[store]) as runtimes:
        tables = [
            {name: range(TOKENS // (size or TOKENS)) for name, (_, size) in rank.families.items()}
            for rank in ranks
        ]
        for rank, own in zip(ranks, tables, strict=True):
            rank.store(tensors, own)
        pairs = list(zip(runtimes, tables, strict=True))
        for have in range(0, TOKENS, chunk):
            span = {"tokens": have + chunk, "have": have} | options
            results = await asyncio.gather(*(r.publish(PROMPT, own, **span) for r, own in pairs))
        offer = await runtimes[0].lookup(PROMPT)
        fetched = await asyncio.gather(*(r.fetch(PROMPT, own, tokens=offer) for r, own in pairs))
        return min(each.tokens for each in results), min(each.tokens for each in fetched)


@pytest.mark.parametrize("chunk", [TOKENS, 16])
@pytest.mark.parametrize("topology", [Topology(2), Topology(1, [1]), Topology(2, [1])], ids=str)
async def test_all_ranks_together_keep_the_head(tmp_path, topology, chunk):
    _, served = await publish(tmp_path, [FULL], topology, chunk)
    assert served == 4 * (ROOM * 7 // 8) // (2 * (len(topology.cuts) + 1))


@pytest.mark.parametrize("topology", [Topology(), Topology(2), Topology(1, [2])], ids=str)
@pytest.mark.parametrize("other", [WINDOW, STATE], ids=["window", "state"])
async def test_the_windows_and_states_of_earlier_chunks_do_not_evict_the_head(
    tmp_path, other, topology
):
    assert (await publish(tmp_path, [FULL, other], topology, 16))[1] >= 80


async def test_a_window_keeps_its_sinks(tmp_path):
    assert await publish(tmp_path, [SINKS], Topology(), 16) == (TOKENS, TOKENS)


async def test_pages_behind_the_window_are_counted_if_they_are_published(tmp_path):
    assert await publish(tmp_path, [FULL, WINDOW], Topology(), TOKENS, history=0) == (56, 56)


@pytest.mark.parametrize("other", [WINDOW, STATE], ids=["window", "state"])
async def test_a_head_that_could_not_be_served_is_not_written(tmp_path, other):
    assert await publish(tmp_path, [FULL, other], Topology(), TOKENS) == (0, 0)
    assert not files_of(tmp_path)
