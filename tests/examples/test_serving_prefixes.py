"""The serving example's reuse of prefixes: conversations, routing, and the events behind both."""

import asyncio
import os
import signal
import socket
from argparse import Namespace
from contextlib import aclosing, asynccontextmanager

import pytest
import torch
import transformers

import akv
from examples.serving import engine, fleet, prefill, router, wire
from tests.support.serving import CONTEXT, Command, Model, is_connected, messages, turn, until

TIER_PAGES, MEMORY = 16, "96KiB"
FRAME = len("user: \nassistant: ")  # the tokens that the template adds to a first prompt


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, more are many times slower
    yield Model(tmp_path_factory.mktemp("model"), plain=True)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    with Command(model, tmp_path_factory.mktemp("run"), "--memory", MEMORY) as command:
        yield command


@pytest.fixture
async def cluster(shared):
    """Two prefill workers and one decode worker. Each test's prompts start differently."""
    yield await shared.started()
    for gate in shared.gates.values():
        gate.open()
    await shared.all_pages_return(workers=3)
    assert "Traceback" not in shared.output()
    assert "attempt" not in shared.output()


def prompt_of(start, tokens):
    return start.ljust(tokens - FRAME, ".")


async def reused(command, prompt, max_tokens, earlier=(), **options):
    """Check the reply against transformers' own, and return it with how many tokens were reused."""
    expected = command.model.expected(prompt, max_tokens, earlier)
    reply, cached = await turn(command, prompt, max_tokens, earlier, **options)
    assert reply == expected
    return reply[0], cached


async def served(command):
    health = await command.health()
    return [health[pid]["served"] for pid in command.urls("prefill")]


@asynccontextmanager
async def second_router(cluster):
    """A router in this process, which has seen none of the workers' requests."""
    other = router.Router(*(list(cluster.urls(role).values()) for role in ("prefill", "decode")))
    async with other.http, other.events, asyncio.TaskGroup() as group:
        tasks = [group.create_task(worker.follow(other.events)) for worker in other.workers]
        await until(lambda: all(worker.address for worker in other.workers))
        yield other
        for task in tasks:
            task.cancel()


def ids_of(model, *texts):
    return model.tokenizer.apply_chat_template(messages(*texts))["input_ids"]


def engine_of(model, **options):
    common = {"model": model.name, "revision": "1", "context": CONTEXT, "memory": MEMORY}
    network = {"host": "127.0.0.1", "key": None, "peers": None}
    return engine.Engine(Namespace(**common | network | options))


async def publish(worker, ids):
    async with worker.pages(len(ids), history=0) as pages:
        await worker.next_token(ids, pages)
        await worker.runtime.publish(akv.Prompt(ids), pages, tokens=len(ids))
    return [name.hex() for name in akv.Prompt(ids).page_names(16)]


@pytest.mark.parametrize(("reply_tokens", "cached"), [(35, 64), (34, 48)])
async def test_turn_two_reuses_all_that_turn_one_computed(cluster, reply_tokens, cached):
    """The last token of a reply has no cache, so a page that ends with it is not complete."""
    first, stream = prompt_of(f"turns {cached}", 30), cached == 64
    reply, cold = await reused(cluster, first, reply_tokens, stream=stream)
    assert (len(reply), cold) == (reply_tokens, 0)
    assert (await reused(cluster, "And?", 12, (first, reply), stream=stream))[1] == cached


async def test_a_client_that_hangs_up_leaves_even_the_token_that_was_being_computed(cluster, model):
    first, gate = prompt_of("hang up", 47), cluster.gates["decode"]
    gate.close()
    request = asyncio.create_task(turn(cluster, first, 20))
    url = cluster.urls()[await gate.reached()]
    request.cancel()
    await until(lambda: not is_connected(url))
    await cluster.health()  # by this answer, the worker has seen that
    gate.open()
    names = akv.Prompt(ids_of(model, first, reply := model.expected(first, 1)[0])).page_names(16)
    await cluster.all_pages_return(workers=3)
    async with second_router(cluster) as other:
        assert other.decodes[0].prefix(names) == 3
    assert (await reused(cluster, "And?", 8, (first, reply)))[1] == 48


async def test_a_reply_ends_only_once_the_router_has_heard_of_its_pages(
    cluster, model, monkeypatch
):
    async def late(*arguments):
        async with aclosing(wire.call(*arguments)) as events:
            async for message in events:
                await asyncio.sleep(0.3)
                yield message

    monkeypatch.setattr(fleet, "call", late)
    monkeypatch.setattr(fleet, "CATCH_UP_WITHIN", 60)
    ids = ids_of(model, prompt_of("late events", 30))
    async with second_router(cluster) as other:
        ids += [step["token"] async for step in other.generate("late", ids, 3)]
        assert other.choose(ids, [])[2] == other.decodes[0].address


async def test_a_prompt_goes_to_its_prefix_until_that_worker_is_overloaded(cluster):
    system, before = prompt_of("system", 48 + FRAME), await served(cluster)
    assert (await reused(cluster, system, 8))[1] == 0
    await cluster.all_pages_return(workers=3)  # prefill publishes in the background
    for number in range(3):
        assert (await reused(cluster, f"{system}{number}", 8))[1] == 48
    after = await served(cluster)
    assert sorted(now - then for now, then in zip(after, before, strict=True)) == [0, 4]

    (gate := cluster.gates["prefill"]).close()
    burst = [asyncio.create_task(reused(cluster, f"{system}x{n}", 2)) for n in range(4)]
    await until(lambda: len(set(gate.passes())) == 2)
    gate.open()
    assert [cached for _, cached in await asyncio.gather(*burst)] == [48] * 4


async def test_a_router_forgets_evicted_pages_and_a_new_one_is_told_the_rest(cluster, model):
    prompts = [prompt_of(f"evict {number}", 113) for number in range(8)]  # of seven pages each
    names = [akv.Prompt(ids_of(model, prompt)).page_names(16) for prompt in prompts]
    async with second_router(cluster) as old:
        for prompt in prompts:
            await turn(cluster, prompt, 1)
        await cluster.all_pages_return(workers=3)
        async with second_router(cluster) as new:
            await until(lambda: [w.pages for w in old.workers] == [w.pages for w in new.workers])
    assert len(new.decodes[0].pages) == TIER_PAGES
    assert [new.decodes[0].prefix(each) for each in names] == [0] * 5 + [2, 7, 7]


async def test_a_killed_worker_costs_only_its_hit_with_a_sliding_window_too(tmp_path, model):
    model = Model(tmp_path / "model", plain=True, window=24)
    with Command(model, tmp_path / "run", "--workers", 1, 2) as cluster:
        await cluster.started()
        first = prompt_of("kept", 40)
        reply, _ = await reused(cluster, first, 30)
        assert (await reused(cluster, "And?", 4, (first, reply)))[1] == 64

        first = prompt_of("lost", 40)
        cluster.gates["decode"].reset()
        reply, _ = await reused(cluster, first, 30)
        await cluster.all_pages_return(workers=3)
        os.kill(pid := cluster.gates["decode"].passes()[0], signal.SIGKILL)
        await until(lambda: f"lost the events of {cluster.urls()[pid]}" in cluster.output())
        assert (await reused(cluster, "And?", 4, (first, reply)))[1] == 32  # prefill's own
        assert "attempt" not in cluster.output()
        assert "store_failed" not in cluster.output()
        await cluster.all_pages_return(workers=2)


async def test_a_router_that_falls_behind_is_cut_off_and_then_told_everything(model, monkeypatch):
    monkeypatch.setattr(engine, "MOST_EVENTS", 2)
    async with (worker := engine_of(model)).runtime:
        events = worker.events(lambda: False)
        assert (await anext(events))["pages"] == {}
        names = await publish(worker, [0] * 16)
        assert (await anext(events))["pages"] == dict.fromkeys(names, True)
        for token in 1, 2, 3:
            names += await publish(worker, [token] * 16)
        assert await anext(events, None) is None
        async with aclosing(worker.events(lambda: False)) as events:
            assert (await anext(events))["pages"] == dict.fromkeys(names, True)


async def test_a_hint_that_is_not_among_the_peers_costs_only_its_hit(model, caplog):
    async with (worker := engine_of(model, peers=["127.0.0.1"])).runtime:
        await publish(worker, [1] * 16)
        with socket.create_server(("127.0.0.2", 0)) as stranger:
            source = f"tcp://127.0.0.2:{stranger.getsockname()[1]}"
            async with worker.pages(40, history=0) as pages:
                assert (
                    await prefill.reuse(worker.runtime, akv.Prompt([1] * 40), pages, source) == 16
                )
    assert "ignoring the router's hint" in caplog.text


async def test_recurrent_state_is_not_reused_since_transformers_would_drop_it(model, tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.JambaConfig(
        **sizes, attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1
    )
    transformers.JambaForCausalLM(config).save_pretrained(tmp_path)
    async with (worker := engine_of(Namespace(name=str(tmp_path)), memory="1MiB")).runtime:
        await publish(worker, [1] * 16)
        async with worker.pages(40, history=0) as pages:
            assert await prefill.reuse(worker.runtime, akv.Prompt([1] * 40), pages, None) == 0


async def test_decode_refuses_a_prompt_that_is_not_its_tickets(cluster):
    async with second_router(cluster) as other:
        offer = wire.call(other.http, other.prefills[0].url, key="wrong", attempt=0, ids=[1, 2])
        async with aclosing(offer):
            job = {"ticket": await anext(offer), "ids": [1, 3], "max_tokens": 1}
            with pytest.raises(akv.TicketError, match="for another prompt"):
                await anext(wire.call(other.http, other.decodes[0].url, **job))
