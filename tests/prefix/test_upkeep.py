"""Showing, verifying and removing what the tiers hold, by call and by `akv store`."""

import asyncio
import json

import pytest

import akv
from akv.cli.main import main
from akv.integrations.common import Content, Weights
from tests.prefix.prompts import PROMPT, THEIRS, memory, other, publish
from tests.prefix.test_events import Router
from tests.prefix.test_prefixes import HYBRID, ranks_of
from tests.support.caches import Kv
from tests.support.engines import engine
from tests.support.gate import Gate
from tests.support.models import Topology
from tests.support.stores import files_of
from tests.support.workers import until

ENTRY = 32 + 1024  # a header, and one head of a page


@pytest.fixture
async def worker(start, tmp_path):
    return await start(path="plain", stores=[memory(), tmp_path])


@pytest.fixture
def command(capsys):
    async def run(*arguments):
        status = await asyncio.to_thread(main, ["store", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


async def publish_with_a_blank_page(worker):
    worker.kv.fill(range(5), 40)
    for layer in worker.kv.logical:
        layer[:, 1] = 0
    await worker.runtime.publish(other(1), range(5))


async def test_a_poisoned_prompt_is_removed_and_can_then_be_published_again(worker, tmp_path):
    router = Router(worker.runtime)
    await publish(worker, salt=666)
    await publish(worker, other(1))
    assert await worker.runtime.stores.remove(PROMPT, have=20) == {"memory://": 3, str(tmp_path): 6}
    assert [router.longest(name, PROMPT) for name in ("memory://", str(tmp_path))] == [16, 16]
    assert list((await worker.runtime.stores.remove(PROMPT)).values()) == [2, 4]
    assert [await worker.runtime.lookup(each) for each in (PROMPT, other(1))] == [0, 40]
    await publish(worker)
    assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == 40
    assert worker.kv.holds(THEIRS, 40)
    assert list((await worker.runtime.stores.clear()).values()) == [10, 20]
    assert (files_of(tmp_path), any(router.values()), router.consistent) == ([], False, True)


async def test_every_window_and_state_of_every_rank_is_removed(tmp_path):
    ranks, prompt = ranks_of(HYBRID, Topology(1, [1]), 0), akv.Prompt(range(48))
    stores = ["memory://?max_bytes=1MiB", tmp_path]
    async with engine([rank.cache for rank in ranks], stores=stores) as runtimes:
        for runtime, rank in zip(runtimes, ranks, strict=True):
            for tokens in 20, 36:
                await runtime.publish(prompt, rank.draw_tables(tokens), tokens=tokens)
        assert await runtimes[0].lookup(prompt) == 36
        await runtimes[0].stores.remove(prompt)
        assert files_of(tmp_path) == []
        assert (await runtimes[1].stores.remove(prompt))["memory://"] > 0
        for runtime in runtimes:
            assert set((await runtime.stores.contents()).values()) == {akv.StoreContents(0, 0)}


async def test_a_page_that_is_removed_under_a_reader_stays_until_it_has_been_read(start):
    source = await start(path="plain", stores=[memory(5)], staging_bytes=0, gate=Gate())
    await publish(source)
    reader = await start(path="plain")
    source.gate.shut()
    fetch = reader.runtime.fetch(PROMPT, THEIRS, source=source.runtime.address)
    await until(source.gate.reached.is_set)
    assert await source.runtime.stores.clear() == {"memory://": 5}
    assert (await publish(source, other(1), 1)).tokens == 0
    source.gate.open()
    assert (await fetch).tokens == 40
    assert reader.kv.holds(THEIRS, 40)
    while (await publish(source, other(1), 1)).tokens < 40:
        assert not source.runtime.held()


async def test_verify_counts_damaged_and_blank_entries_of_any_size(start, worker, tmp_path):
    await publish(worker)
    await worker.runtime.drain(10)
    first, second, third = files_of(tmp_path)[:3]
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    second.write_bytes(b"")
    third.write_bytes(third.read_bytes() * 5000)  # more than a slot
    worker = await start(Kv(dim=4), path="plain", stores=[memory(), tmp_path])
    await publish_with_a_blank_page(worker)
    size = sum(path.stat().st_size for path in files_of(tmp_path))
    found = [akv.StoreContents(5, 5 * 1024, 0, 1), akv.StoreContents(20, size, 3, 2)]
    for repair in False, True:
        assert list((await worker.runtime.stores.verify(repair=repair)).values()) == found
    after = await worker.runtime.stores.verify()
    assert [(each.entries, each.damaged, each.blank) for each in after.values()] == [
        (4, 0, 0),
        (15, 0, 0),
    ]


async def test_a_repair_says_what_it_had_to_leave(start, worker, tmp_path):
    await publish_with_a_blank_page(worker)
    reader = await start(path="plain", stores=[akv.StoreSettings(tmp_path, publish=False)])
    with pytest.raises(akv.StoreError, match="its 2 damaged or blank entries were not removed"):
        await reader.runtime.stores.verify(repair=True)
    assert len(files_of(tmp_path)) == 10


async def test_a_store_that_fails_is_named_and_the_others_are_still_done(start, store, tmp_path):
    kept = akv.StoreSettings(tmp_path / "kept", publish=False)
    await publish(await start(path="plain", stores=[kept.url]))
    worker = await start(path="plain", stores=[memory(), store.url, kept])
    await publish(worker)
    store.errors["delete"] = OSError("it is read-only")
    with pytest.raises(akv.StoreError, match=r"'faulty://store' could not be changed: .*read-only"):
        await worker.runtime.stores.remove(PROMPT)
    with pytest.raises(akv.StoreError, match="cannot list its entries"):
        await worker.runtime.stores.clear()
    assert worker.runtime.statistics().stores["memory://"].stored_bytes == 0
    assert len(files_of(kept.url)) == 10


async def test_the_command_shows_verifies_and_clears_a_store(worker, command, tmp_path):
    await publish_with_a_blank_page(worker)
    line = f"{tmp_path}: 10 entries, {10 * ENTRY:,} bytes"
    assert await command("show", tmp_path) == (0, f"{line}\n", "")
    assert (await command("verify", tmp_path))[:2] == (1, f"{line}, 0 damaged, 2 blank\n")
    assert (await command("verify", tmp_path, "--repair"))[0] == 0
    status, _, complaint = await command("clear", tmp_path)
    assert (status, "pass --yes" in complaint, len(files_of(tmp_path))) == (2, True, 8)
    _, out, _ = await command("clear", tmp_path.as_uri(), "--yes", "--json")
    assert (list(json.loads(out).values()), files_of(tmp_path)) == ([{"removed": 8}], [])


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(list(range(40))),
        json.dumps({"count": 40, "tokens": list(range(40))}),
        "\ufeff" + "\r\n".join(map(str, range(40))) + "\r\n",
        ", ".join(map(str, range(40))),
    ],
    ids=["a list", "from /tokenize", "saved on Windows", "commas"],
)
async def test_the_command_removes_a_prompt_from_every_rank(command, tmp_path, text):
    ranks, folder = [Kv(), Kv(first_layer=2)], tmp_path / "store"
    prompt = Content("request", range(40), salt="tenant").prompt(Weights())
    (tokens := tmp_path / "tokens").write_text(text)
    async with engine([kv.cache for kv in ranks], stores=[memory(), folder]) as runtimes:
        await asyncio.gather(*(runtime.publish(prompt, THEIRS) for runtime in runtimes))
        address = runtimes[1].address
        assert (await command("show", address))[1].startswith("memory://: 10 entries, 20,480 bytes")
        status, _, complaint = await command("remove", address, "--tokens", tokens)
        assert (status, "No tier had this prompt" in complaint) == (1, True)
        done = await command("remove", address, "--tokens", tokens, "--cache-salt", "tenant")
        assert done == (0, f"memory://: removed 10 entries\n{folder}: removed 20 entries\n", "")


async def test_only_an_operator_may_use_the_command_on_a_worker(start, command, key):
    options = {"key": key("fleet")[0], "operators": [key("operator")[1]]}
    worker = await start(path="plain", stores=[memory()], **options)
    await publish(worker)
    clear = "clear", worker.runtime.address, "--yes", "--runtime-key", key("fleet")[1], "--key"
    status, _, complaint = await command(*clear, key("fleet")[0])
    assert (status, "operator's key" in complaint, await worker.runtime.lookup(PROMPT)) == (
        2,
        True,
        40,
    )
    assert (await command(*clear, key("operator")[0]))[:2] == (0, "memory://: removed 5 entries\n")


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        ("show FOLDER", "", "there is no store in"),
        ("show memory://?max_bytes=1Gi", "", "give its address"),
        ("show localhost:5600", "", "A worker's address starts with tcp://"),
        ("remove FOLDER --tokens FILE", "1", "give the address of a worker"),
        ("remove WORKER --tokens FILE", "Hello world", "should hold token ids"),
        ("remove WORKER --tokens FILE", "[[1, 2]]", "should hold token ids"),
        ("remove WORKER --tokens FILE", "", "should hold 1 to"),
        ("remove WORKER --tokens FOLDER", "", "cannot read --tokens"),
        ("remove WORKER --tokens FILE --have 9", "1 2", "have must be an integer from 0 to 2"),
        ("remove WORKER --tokens FILE --media 2=cat", "1 2", "outside the 2 tokens"),
    ],
)
async def test_a_mistake_is_named(start, command, tmp_path, arguments, text, cause):
    worker = await start(path="plain", stores=[memory()])
    (file := tmp_path / "tokens").write_text(text)
    known = {"FOLDER": tmp_path, "FILE": file, "WORKER": worker.runtime.address}
    status, _, complaint = await command(*(known.get(word, word) for word in arguments.split()))
    assert (status, cause in complaint) == (2, True), complaint
    assert [path.name for path in tmp_path.iterdir()] == ["tokens"]
