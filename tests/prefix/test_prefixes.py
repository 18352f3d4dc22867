"""Lookup, fetch and publish, on a real directory."""

import asyncio
import random

import pytest
import torch

import akv
from akv.copy.copier import copier_for
from akv.copy.device import DeviceCopier
from akv.prefix import stores
from tests.support.caches import Kv
from tests.support.engines import agree, engine
from tests.support.models import Family, Part, Rank, Topology, attention, draw_model, logical
from tests.support.stores import files_of

PROMPT = akv.Prompt(range(100, 143))  # five pages of 8, and three tokens
OURS, THEIRS = [9, 3, 4, 20, 1, 7], [2, 30, 11, 5, 6, 63]


@pytest.fixture
def stocked(start, tmp_path):
    async def stocked(prompt=PROMPT, stores=(tmp_path,), **options):
        worker = await start(path="plain", stores=stores, **options)
        worker.kv.fill(OURS, len(prompt))
        await worker.runtime.publish(prompt, OURS)
        return worker

    return stocked


async def test_a_prefix_that_one_worker_has_published_is_fetched_by_another(
    start, stocked, tmp_path
):
    decode = await start(Kv(axes="page head kv token dim", pad=1), path="plain", stores=[tmp_path])
    assert await decode.runtime.lookup(PROMPT) == 0
    await (await stocked()).runtime.drain(10)
    stamps = [path.stat().st_mtime_ns for path in files_of(tmp_path)]
    assert [await decode.runtime.lookup(PROMPT, tokens=n) for n in (None, 39, 7)] == [40, 32, 0]
    assert await decode.runtime.lookup(akv.Prompt([*range(100, 120), 0, *range(121, 143)])) == 16
    assert (decode.leased, decode.kv.written()) == (0, 0)
    assert [path.stat().st_mtime_ns for path in files_of(tmp_path)] == stamps
    assert len(stamps) == 5 * 2  # a head is a slice

    result = await (fetch := decode.runtime.fetch(PROMPT, THEIRS, tokens=40))
    assert (result.tokens, result.bytes, fetch.is_released()) == (40, decode.kv.bytes_of(40), True)
    assert decode.kv.holds(THEIRS, 40)
    assert decode.kv.written() == result.bytes


@pytest.mark.parametrize(
    ("pages", "have", "tokens"),
    [(THEIRS[:2], 0, 16), ([akv.NO_PAGE, *THEIRS[1:4]], 8, 32), ([], 0, 0), (THEIRS[:1], 16, 16)],
)
async def test_a_fetch_takes_as_much_as_there_are_pages_for(
    start, stocked, tmp_path, pages, have, tokens
):
    await stocked()
    decode = await start(path="plain", stores=[tmp_path])
    assert (await decode.runtime.fetch(PROMPT, pages, have=have)).tokens == tokens
    assert decode.kv.holds(THEIRS, tokens, have=have)
    assert decode.kv.written() == decode.kv.bytes_of(tokens - have)


async def test_chunks_are_published_as_they_complete_and_nothing_is_written_twice(start, tmp_path):
    worker = await start(path="plain", stores=[tmp_path])
    page = worker.kv.bytes_of(8)
    for have, tokens, pages in (0, 13, 1), (13, 30, 2), (0, 43, 2), (0, 43, 0):
        worker.kv.fill(OURS, tokens)
        publish = worker.runtime.publish(PROMPT, OURS, tokens=tokens, have=have)
        assert worker.leased == tokens // 8 - have // 8
        assert ((await publish).bytes, publish.result().tokens) == (pages * page, tokens // 8 * 8)
    await worker.runtime.fetch(PROMPT, THEIRS)
    assert worker.kv.holds(THEIRS, 40)


def named(names):
    return {path.name for path in names}


async def test_each_field_of_the_scope_and_of_the_prompt_changes_every_name(stocked, tmp_path):
    ids, base = list(range(100, 143)), {"model": "toy", "revision": "1"}
    cases = [{}] + [{"scope": akv.Scope(**base | {f: "x"})} for f in akv.Scope.__dataclass_fields__]
    cases += [{"kv": Kv(page_tokens=10)}, {"kv": Kv(dim=4)}, {"kv": Kv(first_layer=1)}]
    prompts = [
        {"salt": "x"},
        {"adapter": "x"},
        {"media": {0: "x"}},
        {"media": {0: "y"}},
        {"media": {1: "x"}},
    ]
    cases += [{"prompt": akv.Prompt(ids, **own)} for own in prompts]
    cases += [{"prompt": akv.Prompt([0, *ids[1:]])}]  # the later pages' own tokens are the same
    for case in cases:
        before = len(files_of(tmp_path))
        worker = await stocked(**case)
        assert len(files_of(tmp_path)) - before == 2 * (43 // worker.kv.page_tokens), case
    before = named(files_of(tmp_path))
    await stocked(akv.Prompt(torch.tensor(ids, dtype=torch.int32), key="another request"))
    assert named(files_of(tmp_path)) == before


async def test_an_input_changes_only_the_pages_from_its_own_on(stocked):
    worker = await stocked(akv.Prompt(range(43), media={24: "cat"}))
    others = [akv.Prompt(range(43), media=media) for media in ({24: "cat"}, {24: "dog"}, {})]
    assert [await worker.runtime.lookup(prompt) for prompt in others] == [40, 24, 24]


@pytest.mark.parametrize("own", [{"adapter": akv.UNNAMED}, {"media": {42: akv.UNNAMED}}])
async def test_a_prompt_that_cannot_name_its_own_bypasses_the_stores(stocked, faulty, own):
    worker = await stocked(stores=[(store := faulty()).url])
    prompt, calls = akv.Prompt(range(100, 143), **own), store.calls["has"]
    assert await worker.runtime.lookup(prompt) == 0
    transfers = worker.runtime.fetch(prompt, THEIRS), worker.runtime.publish(prompt, OURS)
    assert [(each.result().tokens, each.is_released()) for each in transfers] == [(0, True)] * 2
    assert (store.calls["has"], store.calls["read"]) == (calls, 0)


async def test_with_no_store_everything_is_a_miss(decode):
    assert await decode.runtime.lookup(PROMPT) == 0
    assert (await decode.runtime.fetch(PROMPT, THEIRS, have=8)).tokens == 8
    assert (await decode.runtime.publish(PROMPT, OURS)).bytes == 0


async def test_a_lower_tier_serves_what_a_higher_lacks_and_refills_it(start, stocked, tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"
    await (await stocked(stores=[far])).runtime.drain(10)
    await stocked(akv.Prompt(range(100, 116)), stores=[near])
    before = [(path, path.stat().st_mtime_ns) for path in files_of(far)]
    decode = await start(path="plain", stores=[near, akv.StoreSettings(far, publish=False)])
    assert decode.runtime.routes == {
        ("send", "cpu"): ("tcp",),
        ("receive", "cpu"): ("tcp",),
        ("fetch", "cpu"): (str(near), str(far)),
        ("publish", "cpu"): (str(near),),
    }
    assert await decode.runtime.lookup(PROMPT) == 40
    assert (await decode.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert decode.kv.holds(THEIRS, 40)
    await decode.runtime.drain(10)
    assert [each.hits for each in decode.runtime.statistics().stores.values()] == [4, 6]
    assert named(files_of(near)) == named(files_of(far))
    assert [(path, path.stat().st_mtime_ns) for path in files_of(far)] == before


async def test_a_full_store_keeps_the_head_of_a_prefix(stocked, tmp_path):
    store = akv.StoreSettings(tmp_path, options={"max_bytes": str(14 * 4096)})
    first = await stocked(akv.Prompt(range(100, 116)), stores=[store])
    await first.runtime.publish(PROMPT, OURS, have=16)
    await first.runtime.drain(10)
    second = await stocked(akv.Prompt(range(32)), stores=[store])
    assert await second.runtime.lookup(PROMPT) == 24


@pytest.mark.parametrize("batch", [65536, 128])
async def test_a_long_prompt_is_looked_up_in_a_few_round_trips(start, faulty, batch):
    store, prompt = faulty(), akv.Prompt(range(32_000))
    worker = await start(Kv(pages=80, page_tokens=16), path="plain", stores=[store.url])
    await worker.runtime.publish(prompt, range(77), tokens=77 * 16)
    store.batch, before = batch, store.calls["has"]
    assert await worker.runtime.lookup(prompt) == 77 * 16
    assert store.calls["has"] - before == (1 if batch > 4000 else 2)


class Even(Rank):
    """Engines share entries when their pages are of one size, and their inner axes in one order."""

    def _buffers(self, family, part, layers, page_tokens):
        shuffle, self._rng.shuffle = self._rng.shuffle, lambda axes: None
        try:
            return super()._buffers(family, part, layers, page_tokens)
        finally:
            self._rng.shuffle = shuffle


def ranks_of(model, topology, seed):
    return [Even(model, topology, rank, seed) for rank in range(topology.size)]


async def publish_all(folder, ranks, prompt, tensors):
    async with engine([rank.cache for rank in ranks], stores=[folder]) as runtimes:
        publishes = []
        for runtime, rank in zip(runtimes, ranks, strict=True):
            rank.store(tensors, tables := rank.draw_tables(len(prompt)))
            publishes.append(runtime.publish(prompt, tables))
        return sum(result.bytes for result in await asyncio.gather(*publishes))


@pytest.mark.parametrize(
    "copier", [pytest.param(copier_for, marks=pytest.mark.host_only), DeviceCopier]
)
async def test_any_model_is_published_at_one_parallel_size_and_fetched_at_another(
    tmp_path, monkeypatch, copier
):
    monkeypatch.setattr(stores, "copier_for", copier)
    for seed in range(12):
        rng, folder = random.Random(f"{copier.__name__}/{seed}"), tmp_path / str(seed)
        model, tokens = draw_model(rng), rng.choice([16, 32, 48])
        for family in model:
            row = max(part.tokens_per_row for part in family.parts)
            family.page_tokens = family.page_tokens or max(row, rng.choice([1, 2, 4, 8, 16]))
        prompt, tensors, cuts = (
            akv.Prompt(range(tokens)),
            logical(model, tokens),
            Topology.draw(rng, model).cuts,
        )
        ours, theirs = (
            ranks_of(model, Topology(rng.randint(1, 4), cuts), n) for n in (seed, -seed - 1)
        )
        written = await publish_all(folder, ours, prompt, tensors)
        assert written == sum(path.stat().st_size - 32 for path in files_of(folder)), seed
        async with engine([rank.cache for rank in theirs], stores=[folder]) as runtimes:
            assert await rng.choice(runtimes).lookup(akv.Prompt(range(99))) == tokens, seed
            for runtime, rank in zip(runtimes, theirs, strict=True):
                result = await runtime.fetch(prompt, tables := rank.draw_tables(tokens))
                assert (result.tokens, result.bytes) == (
                    tokens,
                    rank.check(tensors, tables, tokens),
                )


async def test_what_one_rank_lacks_shortens_the_prefix_for_all(tmp_path):
    model = [Family("full", [0, 1], [attention(heads=2)], page_tokens=4)]
    prompt, ranks = akv.Prompt(range(24)), ranks_of(model, Topology(2, [1]), 0)
    await publish_all(tmp_path, ranks, prompt, logical(model, 24))
    async with engine([rank.cache for rank in ranks], stores=[tmp_path]) as runtimes:
        for path in files_of(tmp_path):
            saved = path.read_bytes()
            path.unlink()
            offers = {await runtime.lookup(prompt) for runtime in runtimes}
            fetches = [runtime.fetch(prompt, {"full": range(6)}) for runtime in runtimes]
            results = sorted(result.tokens for result in await asyncio.gather(*fetches))
            (verdict,) = await agree(runtimes, [[fetch] for fetch in fetches])
            assert offers == {verdict.tokens} == {results[0]} != {24} == set(results[1:])
            path.write_bytes(saved)


async def test_ranks_that_fetch_different_lengths_do_not_agree_on_the_shorter(tmp_path):
    model = [Family("window", [0], [attention(heads=2)], window=6, page_tokens=4)]
    prompt, ranks = akv.Prompt(range(48)), ranks_of(model, Topology(2), 0)
    await publish_all(tmp_path, ranks, prompt, logical(model, 48))
    async with engine([rank.cache for rank in ranks], stores=[tmp_path]) as runtimes:
        fetches = [
            r.fetch(prompt, {"window": range(n)}) for r, n in zip(runtimes, (12, 6), strict=True)
        ]
        await asyncio.gather(*fetches)
        verdicts = await agree(runtimes, [[fetch] for fetch in fetches])
        assert [(verdict.tokens, bool(verdict.error)) for verdict in verdicts] == [(0, True)] * 2


HYBRID = [
    Family("full", [0], [attention(heads=1)], page_tokens=4),
    Family("window", [1], [attention(heads=1)], window=6, sinks=2, page_tokens=2),
    Family("state", [2], [Part("conv", {"channel": 4}, unit="request")]),
]


@pytest.mark.parametrize("batch", [65536, 4])
@pytest.mark.parametrize("kinds", [2, 3], ids=["a window", "and state"])
async def test_windows_and_state_are_served_only_where_they_were_saved(faulty, kinds, batch):
    store, (rank,), prompt = (
        faulty(),
        ranks_of(HYBRID[:kinds], Topology(), 0),
        akv.Prompt(range(48)),
    )
    store.batch = batch
    async with engine([rank.cache], stores=[store.url]) as (runtime,):
        for tokens in 20, 36, 42:  # the last is no boundary
            await runtime.publish(prompt, rank.draw_tables(tokens), tokens=tokens)
        offers = [await runtime.lookup(prompt, tokens=most) for most in (48, 39, 35, 19, 3)]
        assert offers == ([40, 36, 20, 0, 0] if kinds == 2 else [36, 36, 20, 0, 0])


async def test_a_hole_leaves_only_prefixes_whose_window_and_state_have_arrived(tmp_path):
    for kinds, tokens in (2, 8), (2, 24), (3, 8):
        model, prompt, folder = (
            HYBRID[:kinds],
            akv.Prompt(range(tokens)),
            tmp_path / f"{kinds}-{tokens}",
        )
        (rank,), tensors, lengths = ranks_of(model, Topology(), 0), logical(model, tokens), set()
        await publish_all(folder, [rank], prompt, tensors)
        async with engine([rank.cache], stores=[folder]) as (runtime,):
            for path in files_of(folder):
                path.rename(hidden := path.with_suffix(".hidden"))
                rank._take()
                lengths.add(
                    got := (await runtime.fetch(prompt, tables := rank.draw_tables(tokens))).tokens
                )
                found = rank._take()
                rank.store(tensors, tables, lambda name, token, got=got: token < got)
                for actual, expected in zip(found, rank._take(), strict=True):
                    assert (actual == expected)[expected != -1].all()
                hidden.rename(path)
        assert lengths == ({0, 4} if (kinds, tokens) == (2, 8) else {0})


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda _: akv.Prompt("text"), akv.ConfigError, "flat sequence of token ids"),
        (lambda _: akv.Prompt([[1, 2]]), akv.ConfigError, "flat sequence of token ids"),
        (lambda _: akv.Prompt([1], adapter=""), akv.ConfigError, "adapter must be a string of 1"),
        (lambda _: akv.Prompt([1], media={0: None}), akv.ConfigError, "a media digest"),
        (lambda _: akv.Prompt([1], media={1: "x"}), akv.ConfigError, "outside the 1 tokens"),
        (lambda _: akv.Prompt([1], salt="\ud800"), akv.ConfigError, "not valid Unicode"),
        (lambda r: r.fetch([1, 2], THEIRS), akv.ConfigError, "expected an akv.Prompt"),
        (lambda r: r.fetch(PROMPT, THEIRS, tokens=44), akv.PageError, "from 0 to 43"),
        (lambda r: r.fetch(PROMPT, THEIRS, have=3), akv.PageError, "not on a boundary"),
        (lambda r: r.fetch(PROMPT, [1, 1]), akv.PageError, "listed twice"),
        (lambda r: r.publish(PROMPT, OURS[:2]), akv.PageError, "too few pages"),
        (lambda r: r.publish(PROMPT, OURS, tokens=8, history=9), akv.PageError, "history must be"),
    ],
)
async def test_bad_input_is_refused_with_nothing_leased(start, tmp_path, call, kind, cause):
    worker = await start(path="plain", stores=[tmp_path])
    with pytest.raises(kind, match=cause):
        call(worker.runtime)
    assert worker.leased == 0
