"""The serving example, in real processes, as the official `openai` client sees it."""

import asyncio
import os
import signal
from contextlib import ExitStack, closing

import openai
import pytest
import torch

from akv.runtime.control import keys
from tests.chaos.network import Network, UnavailableError
from tests.support.serving import (
    CONTEXT,
    PAGES,
    Command,
    Model,
    inside,
    is_connected,
    is_listening,
    turn,
    until,
)

PROMPT, TOKENS = "Hello, 世界", 24  # two pages of prompt, and four with the reply


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, more are many times slower
    yield Model(tmp_path_factory.mktemp("model"))
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=["asyncio", "uvloop"])
def shared(request, model, tmp_path_factory):
    with Command(model, tmp_path_factory.mktemp("run"), "--loop", request.param) as command:
        command.loop = request.param
        yield command


@pytest.fixture
async def cluster(shared):
    """Two prefill workers and one decode worker, which no test may leave a page short."""
    yield await shared.started()
    for gate in shared.gates.values():
        gate.open()
    await shared.all_pages_return(workers=3)
    assert "Traceback" not in shared.output()


async def chat(command, prompt=PROMPT, max_tokens=TOKENS, **options):
    """Return what `Model.expected` does."""
    return (await turn(command, prompt, max_tokens, **options))[0]


async def held_up(command, kind, **options):
    """Start a request, and return it with the process in whose model it has stopped."""
    command.gates[kind].close()
    return asyncio.create_task(chat(command, **options)), await command.gates[kind].reached()


async def has_pages(command, pid, free, leased):
    async def reached():
        return await command.pages(pid) == (free, leased)

    await until(reached)


async def is_receiving(worker):
    return (await worker.own_health())["leased_pages"] > 0


async def uses_the_network(worker):
    """Its peers share its host, but cannot reach its Unix socket from another namespace."""
    return set((await worker.own_health())["paths"]) == {"nixl"}


async def leasing(command):
    return sum(each["leased_pages"] > 0 for each in (await command.health()).values())


async def test_more_requests_than_fit_get_transformers_own_answers(cluster, model):
    prompts = [f"{number} Grüße, 世界 " * (1 + number % 3) for number in range(10)]
    expected = [model.expected(prompt, 50) for prompt in prompts]
    assert {reason for _, reason, *_ in expected} == {"stop", "length"}
    assert any("\x7f" < letter != "\ufffd" for text, *_ in expected[::2] for letter in text)
    assert sum(prompt_tokens + 50 for _, _, prompt_tokens, *_ in expected) > PAGES * 16
    replies = [chat(cluster, each, 50, stream=n % 2 == 0) for n, each in enumerate(prompts)]
    assert await asyncio.gather(*replies) == expected
    assert "attempt" not in cluster.output()
    assert {each["loop"].split(".")[0] for each in (await cluster.health()).values()} == {
        cluster.loop
    }
    paths = [set(each["paths"]) for each in (await cluster.health()).values()]
    assert paths == [{"shared-slots"}] * 3


async def test_a_reply_may_have_one_token_or_fill_the_context(cluster, model):
    parts = [{"type": "text", "text": text} for text in (PROMPT[:3], PROMPT[3:])]
    neutral = {"temperature": 0.0, "n": 1, "stop": None, "seed": 3, "max_completion_tokens": 1}
    assert await chat(cluster, parts, None, **neutral) == model.expected(PROMPT, 1)
    assert (reply := await chat(cluster, "x" * 105, None)) == model.expected("x" * 105, 6)
    assert reply[-1] == CONTEXT


async def test_bad_requests_are_refused_as_openai_does(cluster):
    for param, request in [
        ("messages", {"messages": []}),
        ("messages.0.content", {"prompt": ""}),
        ("messages.0.content.type", {"prompt": [{"type": "image_url", "image_url": {}}]}),
        ("messages", {"prompt": "x" * CONTEXT, "max_tokens": None}),
        ("messages", {"max_tokens": CONTEXT}),
        ("max_tokens", {"max_tokens": 0}),
        ("temperature", {"temperature": 0.7}),
        ("n", {"n": 2}),
        ("stop", {"stop": ["."]}),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            await chat(cluster, **request)
        assert (refused.value.type, refused.value.param) == ("invalid_request_error", param)
    with pytest.raises(openai.NotFoundError) as refused:
        await chat(cluster, model="another")
    assert refused.value.code == "model_not_found"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_in_prefill_frees_no_page_under_the_compute_thread(cluster, stream):
    (decode,) = cluster.urls("decode")
    cluster.gates["last layer"].reset()
    request, prefill = await held_up(cluster, "prefill", stream=stream)
    await has_pages(cluster, prefill, PAGES - 2, 2)  # the first layer has been fed
    await has_pages(cluster, decode, PAGES - 4, 2)
    request.cancel()
    await has_pages(cluster, decode, PAGES, 0)
    await has_pages(cluster, prefill, PAGES - 2, 0)  # akv has let go, and the thread has not
    cluster.gates["prefill"].open()
    await cluster.all_pages_return(workers=3)
    assert cluster.gates["last layer"].passes() == []


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_in_decode_stops_it(cluster, model, stream):
    request, _ = await held_up(cluster, "decode", stream=stream)
    url, gate = *cluster.urls("decode").values(), cluster.gates["decode"]
    request.cancel()
    await until(lambda: not is_connected(url))
    await cluster.health()  # by this answer, the worker has seen that
    gate.open()
    await cluster.all_pages_return(workers=3)
    assert len(gate.passes()) == 1 < model.expected(PROMPT, TOKENS)[3] - 1


async def test_a_disconnect_while_waiting_for_pages_gives_up_the_offer(cluster, model):
    (decode,), gate = cluster.urls("decode"), cluster.gates["decode"]
    gate.close()
    full = [asyncio.create_task(chat(cluster, "x" * 105, 6)) for _ in range(4)]
    await has_pages(cluster, decode, 0, 0)
    for pid in cluster.urls("prefill"):
        await has_pages(cluster, pid, PAGES, 0)
    waiting, prefill = await held_up(cluster, "prefill")
    cluster.gates["prefill"].open()
    await has_pages(cluster, prefill, PAGES - 2, 2)
    waiting.cancel()
    await has_pages(cluster, prefill, PAGES, 0)
    gate.open()
    assert await asyncio.gather(*full) == [model.expected("x" * 105, 6)] * 4


async def test_requests_outlive_killed_workers_until_none_is_left(model, tmp_path):
    with Command(model, tmp_path, "--workers", 2, 2) as cluster:
        await cluster.started()

        async def kill_during(kind):
            async def ready():  # halfway through the transfer, or after it
                return await leasing(cluster) == (2 if kind == "prefill" else 0)

            request, pid = await held_up(cluster, kind)
            await until(ready)
            os.kill(pid, signal.SIGKILL)
            await until(lambda: not is_listening(cluster.urls()[pid]))
            cluster.gates[kind].open()
            return await request

        for left, kind in (3, "prefill"), (2, "decode"):
            assert await kill_during(kind) == model.expected(PROMPT, TOKENS)
            await cluster.all_pages_return(workers=left)
        with pytest.raises(openai.APIError, match="the worker at") as failed:
            await kill_during("decode")
        assert not isinstance(failed.value, openai.APIStatusError)  # it came in the stream
        with pytest.raises(openai.InternalServerError, match="503"):
            await chat(cluster)
        await cluster.all_pages_return(workers=1)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_sigterm_lets_the_request_in_flight_finish(model, tmp_path, loop):
    with Command(model, tmp_path, "--workers", 1, 1, "--loop", loop) as cluster:
        request, _ = await held_up(await cluster.started(), "prefill")
        cluster.process.terminate()
        await until(lambda: not is_listening(cluster.url))
        cluster.gates["prefill"].open()
        assert await request == model.expected(PROMPT, TOKENS)
        assert await cluster.exit_status() == 0
        assert not any(os.path.exists(f"/proc/{pid}") for pid in cluster.urls())  # noqa: ASYNC240


async def test_workers_in_two_namespaces_need_the_same_key_and_drain_alone(model, tmp_path):
    try:
        network = Network(2)
    except UnavailableError as error:
        pytest.skip(f"this machine does not allow network namespaces: {error}")
    with closing(network), ExitStack() as stack:

        def start(name, role, side, *options):
            namespace = network.namespaces[side]
            command = Command(model, tmp_path / name, role, *options, namespace=namespace)
            return stack.enter_context(command).started(role)

        def worker(name, role, side, key):
            host, trust = f"10.77.0.{side + 1}", ["--peers", *network.options["peers"]]
            return start(name, role, side, "--host", host, "--key", key, *trust)

        keys.generate(tmp_path / "other.key")
        prefill, decode, stranger = await asyncio.gather(
            worker("prefill", "prefill", 0, network.options["key"]),
            worker("decode", "decode", 1, network.options["key"]),
            worker("stranger", "decode", 1, tmp_path / "other.key"),
        )
        workers = ["--prefill", prefill.url, "--decode", stranger.url, decode.url]
        router = await start("router", "router", 1, *workers)

        prefill.gates["prefill"].close()
        request = asyncio.create_task(inside(network.namespaces[1], chat(router)))
        await until(lambda: inside(network.namespaces[1], is_receiving(decode)))
        await until(lambda: inside(network.namespaces[1], uses_the_network(decode)))
        for each in prefill, decode:
            each.process.terminate()
            await until(lambda it=each: not is_listening(it.url, it.process.pid))
        prefill.gates["prefill"].open()
        assert await request == model.expected(PROMPT, TOKENS)
        assert [await each.exit_status() for each in (prefill, decode)] == [0, 0]
        assert "peer_refused" in stranger.output()
        assert "attempt 0 of" in router.output()
