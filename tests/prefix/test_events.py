"""What a router is told of each tier."""

import random
from collections import defaultdict

import pytest

import akv
from akv.prefix import events
from tests.prefix.prompts import PROMPT, THEIRS, memory, other, publish
from tests.prefix.test_prefixes import HYBRID, ranks_of
from tests.support.engines import engine
from tests.support.models import Family, Part, Topology
from tests.support.stores import files_of
from tests.support.workers import until


class Router(defaultdict):
    """The names in each store and group. No page is stored twice, or removed unless it is there."""

    def __init__(self, runtime):
        super().__init__(set)
        self.consistent = True
        self.stop = runtime.watch(self._hear)

    def _hear(self, event):
        known = self[event.store, event.group]
        self.consistent &= all((name in known) == (event.kind == "removed") for name in event.names)
        known ^= set(event.names)

    def longest(self, store, prompt):
        names = [*prompt.page_names(8), None]
        return 8 * next(n for n, name in enumerate(names) if name not in self[store, ""])


@pytest.mark.parametrize("kind", ["memory", "directory"])
async def test_a_router_that_follows_the_events_knows_what_a_lookup_will_find(
    start, tmp_path, kind
):
    store = memory(12) if kind == "memory" else f"{tmp_path.as_uri()}?max_bytes={24 * 4096}"
    worker, rng = await start(path="plain", stores=[store]), random.Random(0)
    router, (name,) = Router(worker.runtime), worker.runtime.statistics().stores
    prompts = [akv.Prompt([*range(16), *range(n * 100, n * 100 + 24)]) for n in range(1, 6)]
    for _ in range(25):
        await publish(worker, rng.choice(prompts), tokens=rng.choice([8, 24, 40]))
        found = [await worker.runtime.lookup(prompt) for prompt in prompts]
        await until(lambda found=found: [router.longest(name, each) for each in prompts] == found)
    assert 0 < len(router[name, ""]) < 17  # some have been evicted
    assert router.consistent
    assert Router(worker.runtime) == router  # a late one is told what there is


async def test_a_fetch_reports_what_it_copies_up_and_what_it_finds_gone(start, tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"
    await publish(source := await start(path="plain", stores=[far]))
    await source.runtime.drain(10)
    worker = await start(path="plain", stores=[near, akv.StoreSettings(far, publish=False)])
    router = Router(worker.runtime)
    await worker.runtime.fetch(PROMPT, THEIRS)
    await until(lambda: router.longest(str(near), PROMPT) == 40)
    for path in *files_of(near), *files_of(far):
        path.unlink()
    await worker.runtime.fetch(PROMPT, THEIRS)
    assert (router[str(near), ""], router.consistent) == (set(), True)


async def test_each_group_is_reported_under_the_names_of_its_own_pages():
    (rank,), prompt = ranks_of(HYBRID, Topology(), 0), akv.Prompt(range(16))
    async with engine([rank.cache], stores=["memory://?max_bytes=1MiB"]) as (runtime,):
        router = Router(runtime)
        await runtime.publish(prompt, rank.draw_tables(16))
        window = prompt.page_names(2)
        assert {group: names for (_, group), names in router.items()} == {
            "full": set(prompt.page_names(4)),
            "window": {window[0], *window[-3:]},
            "state": {window[-1]},
        }
    assert not any(router.values())  # closing empties the tier


async def test_a_rank_reports_the_pages_that_its_twin_has_written_for_it(tmp_path):
    model = [Family("mla", [0], [Part("", {"dim": 6})], page_tokens=8)]
    ranks = ranks_of(model, Topology(2), 0)
    async with engine([rank.cache for rank in ranks], stores=[tmp_path]) as runtimes:
        router = Router(runtimes[0])
        for runtime in runtimes:
            await runtime.publish(PROMPT, {"mla": range(5)})
        assert router == {(str(tmp_path), "mla"): set(PROMPT.page_names(8))}


async def test_the_oldest_pages_of_a_store_that_never_evicts_are_reported_as_removed(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(events, "_MOST_REPORTED", 7)
    router = Router((worker := await start(path="plain", stores=[tmp_path])).runtime)
    for number in range(3):
        await publish(worker, other(number))
    assert (len(router[str(tmp_path), ""]), router.longest(str(tmp_path), other(2))) == (7, 40)


async def test_a_callback_that_fails_or_has_stopped_changes_nothing(start, caplog):
    worker = await start(path="plain", stores=[memory()])
    worker.runtime.watch(lambda _: 1 / 0)
    stopped, router = Router(worker.runtime), Router(worker.runtime)
    stopped.stop()
    assert (await publish(worker)).tokens == router.longest("memory://", PROMPT) == 40
    assert not stopped
    assert "watcher_failed" in caplog.text
    with pytest.raises(akv.ConfigError, match="watch takes a function"):
        worker.runtime.watch([])
    with pytest.raises(akv.ConfigError, match="page_tokens must be"):
        PROMPT.page_names(0)
