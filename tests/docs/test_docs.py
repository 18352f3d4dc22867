"""Every Python and TOML block of the README and the docs runs, and leaks no page.

A block runs on a `Stage`. One that needs more, or that only defines something, has a scene below,
which is chosen by a piece of its code. A name that nothing supplies fails the test.
"""

import asyncio
import itertools
import re
import sys
import tomllib
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import openai
import prometheus_client
import pytest
import torch

import akv
import akv_nixl
from akv.cache import device_memory, reservation
from akv.conformance.rig import Rig
from tests.support import serving
from tests.support.caches import SCOPE
from tests.support.cuda_driver import Driver
from tests.support.servers import HOST, redis_server  # noqa: F401
from tests.support.snippets import PAGES, TOKENS, InjectedError, Stage, blocks
from tests.support.workers import fails

pytestmark = pytest.mark.host_only

BLOCKS = blocks()
SCENES = {}


def scene(*pieces):
    return lambda function: SCENES.update(dict.fromkeys(pieces, function)) or function


def scene_of(block):
    if found := next((SCENES[piece] for piece in SCENES if piece in block.code), None):
        return found
    return plain if block.language == "python" else options_file


def block_with(piece):
    return next(block for block in BLOCKS if piece in block.code)


@pytest.fixture
def staged(request, tmp_path_factory):
    def redis_url():
        return f"redis://{HOST}:{request.getfixturevalue('redis_server').port}"

    @asynccontextmanager
    async def staged():
        with pytest.MonkeyPatch.context() as patch:
            stage = Stage(tmp_path_factory.mktemp("docs"), patch, redis_url)
            async with stage.stack:
                yield stage
                await stage.check_nothing_leaked()

    return staged


async def plain(stage, block):
    await stage.supply(block)
    await stage.run(block)
    for runtime in [each for each in stage.runtimes if not each._entered]:
        await stage.stack.enter_async_context(runtime)


async def options_file(stage, block):
    (path := stage.folder / "akv.toml").write_text(stage.localized(block.code))
    async with akv.Runtime(stage.cache, SCOPE, **akv.load_options(path)) as runtime:
        assert runtime.address


@scene('backend = "LIBFABRIC"')
async def options_beyond_loopback(stage, block):
    """Building a runtime checks them, and binds nothing. `make test-libfabric` starts one."""
    (path := stage.folder / "akv.toml").write_text(block.code)
    options = akv.load_options(path)
    akv.Runtime(stage.cache, SCOPE, **options)
    assert options["transport_options"] == {"backend": "LIBFABRIC"}


@scene("asyncio.run(main())")
async def whole_program(stage, block):
    """A whole program must import and define every name that it uses."""
    said = []
    stage.names = {"print": lambda *words: said.extend(map(str, words))}
    await stage.run(block)
    assert " ".join(said) == "786432 bytes, first token 17"


@scene("load_options(")
async def loading_options(stage, block):
    file = next(each for each in BLOCKS if (each.page, each.language) == (block.page, "toml"))
    (stage.folder / "akv.toml").write_text(stage.localized(file.code))
    await plain(stage, block)


@scene("peers = {")
async def keys_of_peers(stage, block):
    await stage.run(block)
    stage.localized('"own.key"')
    akv.Runtime(stage.cache, SCOPE, key="own.key", peers=stage.names["peers"], transport="tcp")


@scene("def lifespan(")
async def lifespan(stage, block):
    await stage.run(block)
    async with stage.names["lifespan"](app := SimpleNamespace(state=SimpleNamespace())):
        assert app.state.runtime.address
    assert app.state.runtime.closed_clean


@scene("def on_layer(")
async def compute_thread(stage, block):
    sender, receiver = await stage.start(stage.cache), await stage.start()
    stream = sender.stream(akv.Ticket("r", source=sender.endpoint, tokens=TOKENS))
    receive = receiver.receive(stream.ticket, [0, 1, 2])
    stage.names |= {"stream": stream, "loop": asyncio.get_running_loop()}
    await stage.run(block)
    for layer in stage.names["layers"]:
        await asyncio.to_thread(stage.names["on_layer"], layer)
        await receive.layer(layer)
    stream.finish()
    await receive


@scene("state=True")
async def hybrid_cache(stage, block):
    """The runtime that sends needs the cache, which the block makes in its first part."""
    stage.names |= {"conv": torch.zeros(PAGES, 4, 3), "ssm": torch.zeros(PAGES, 4, 2)}
    description, sending = re.split(r"(?m)^(?=runtime\.send)", block.code)
    await stage.run(block._replace(code=description))
    runtime = await stage.start(cache := stage.names["cache"])
    ticket = akv.Ticket("r", source=runtime.endpoint, tokens=TOKENS)
    stage.names |= {"runtime": runtime, "ticket": ticket}
    await stage.run(block._replace(code=sending))
    assert cache.leased_pages == 6
    runtime.decline(ticket)


@scene("akv.Ranks(")
async def ranks(stage, block):
    stage.patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    stage.stack.callback(torch.distributed.destroy_process_group)
    stage.names |= {"rank": 0, "size": 1, "heads": 2, "first": 0, "data_parallel_rank": 0}
    await stage.run(block)
    assert stage.names["ticket"].tokens == TOKENS


@scene(".agree(")
async def scheduling(stage, block):
    runtime, peer, scheduled, freed = await stage.start(stage.cache), await stage.start(), [], []
    send = peer.send(akv.Ticket("r", source=peer.endpoint, tokens=TOKENS), [0, 1, 2])
    pending = {receive := runtime.receive(send.ticket, [4, 9, 2])}
    stage.names |= {"runtime": runtime, "pending": pending, "free_pages_of": freed.append}
    stage.names["schedule_or_abort"] = lambda *verdict: scheduled.append(verdict)
    while pending:
        await stage.run(block)
    assert (set(scheduled), freed) == ({(receive, None)}, [receive])


@scene("akv.Reservation(")
async def reservations(stage, block):
    """With one layer, to spare the memory. A GPU's driver has host memory behind it."""
    if '"cuda"' in block.code:
        stage.patch.setattr(reservation, "_usable", lambda _: torch.device("cpu"))
        stage.patch.setattr(reservation, "_memory_for", device_memory.DeviceMemory)
        stage.patch.setattr(device_memory, "_driver", lambda: Driver(granules=8))
    await stage.run(
        block._replace(code=re.sub(r"for _ in range\(\d+\)", "for _ in [0]", block.code))
    )
    assert stage.names["layers"][0].page_stride


@scene("RuntimeCollector(")
async def metrics(stage, block):
    stage.patch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    await plain(stage, block)
    assert b"\nakv_" in prometheus_client.generate_latest(prometheus_client.REGISTRY)


@scene("openai.OpenAI(")
async def served(stage, block):
    model = serving.Model(stage.folder / "model")
    stage.patch.setenv("no_proxy", "*")
    with serving.Command(model, stage.folder / "run", "--workers", 1, 1) as command:
        await command.started()
        code = re.sub(r'model="[^"]*"', f"model={model.name!r}", block.code)
        code = re.sub(r"http://[^/]*", command.url, code)
        said = []
        stage.names |= {"openai": openai, "print": lambda text, **_: said.append(text)}
        await stage.run(block._replace(code=code))
        assert "".join(said)
        await command.all_pages_return(workers=2)


@scene("akv.transports", "def create(spec: TransportSpec", "(TransportSuite)")
async def own_transport(stage, block):
    """The three blocks make one package, which NIXL's classes fill in."""
    await stage.run(block_with("def create(spec: TransportSpec"))

    def create(spec):
        (path,) = akv_nixl.create(spec).paths
        stage.names |= {"MyInlet": path.open_inlet, "MyOutlet": path.open_outlet}
        return stage.names["create"](spec)

    project = tomllib.loads(block_with("akv.transports").code)["project"]
    ((group, entries),) = project["entry-points"].items()
    ((name, target),) = entries.items()
    (installed := stage.folder / "mine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    module, function = target.split(":")
    stage.patch.syspath_prepend(stage.folder)
    stage.patch.setitem(sys.modules, module, SimpleNamespace(**{function: create}))

    if "(TransportSuite)" in block.code:
        await stage.run(block)
        suite = stage.names["TestMine"]()
        with Rig(suite.subject, name) as rig:
            suite.test_scattered_blocks_land_and_nothing_else_changes(rig)
    else:
        runtime = akv.Runtime(stage.cache, SCOPE, transport=name)
        await stage.stack.enter_async_context(runtime)
        send = runtime.send(akv.Ticket("r", source=runtime.endpoint, tokens=1), [0])
        assert (await runtime.receive(send.ticket, [1])).bytes


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.name)
async def test_a_block_runs_and_leaks_no_page(staged, block):
    async with staged() as stage:
        await scene_of(block)(stage, block)


def test_every_scene_has_a_block():
    assert [piece for piece in SCENES if not any(piece in b.code for b in BLOCKS)] == []


def fail():
    raise InjectedError


def cancel():
    asyncio.current_task().cancel()


@pytest.mark.parametrize("fault", [fail, cancel])
@pytest.mark.parametrize(
    "block",
    [each for each in BLOCKS if re.search(r"\.allocate\(|allocator\.|\.stream\(", each.code)],
    ids=lambda block: block.name,
)
async def test_a_block_that_owns_pages_leaks_none_whichever_step_goes_wrong(staged, block, fault):
    for wrong in itertools.count(1):
        async with staged() as stage:
            stage.fault = lambda step, wrong=wrong: step == wrong and fault()
            with suppress(InjectedError, asyncio.CancelledError):
                await plain(stage, block)
            if stage.peer is not None:  # it waits for a call that the block may not have made
                stage.peer.cancel()
        if stage.steps < wrong:
            break
    assert wrong > 1


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda stage: stage.names["pages"].pop(), akv.PageError),
        (lambda stage: stage.peer.cancel(), akv.TicketExpiredError),
    ],
    ids=["receive raises", "the transfer fails"],
)
async def test_an_engine_with_its_own_allocator_gets_its_pages_back(staged, spoil, error):
    async with staged() as stage:
        await stage.supply(block := block_with("allocator.free("))
        spoil(stage)
        await fails(error, stage.run(block))
        stage.peer.cancel()
