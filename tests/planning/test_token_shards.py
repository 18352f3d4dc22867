"""Context parallelism and compressed rows, where the seeded tests of whole engines do not reach."""

import msgspec
import pytest
import torch

import akv
from akv.cache.layout import Layout
from tests.support.caches import SCOPE
from tests.support.engines import engine
from tests.support.workers import fails, until


def shard(first, total, *, interleave=1, heads=None, rows=4, **options):
    shards = {"token": (first, total)} | ({"head": heads} if heads else {})
    tensor = torch.zeros(8, rows, 1, 2)
    described = akv.Buffers(
        [tensor], "page token head dim", shards=shards, interleave=interleave, **options
    )
    return akv.Cache(akv.Group(described))


async def test_ranks_take_tokens_in_turn_and_the_rest_of_the_last_page_is_left():
    ours = torch.arange(12.0).view(3, 4)
    theirs = [torch.full((2, 4), -1.0) for _ in range(2)]
    halves = [
        akv.Cache(akv.Group(akv.Buffers([t], "page token", shards={"token": each}, interleave=2)))
        for t, each in zip(theirs, [(0, 4), (2, 4)], strict=True)
    ]
    assert (halves[0].page_tokens, halves[0].page_bytes) == (8, 16)
    async with (
        engine([akv.Cache.from_tensors([ours], "page token")]) as (sender,),
        engine(halves) as takers,
    ):
        ticket = akv.Ticket("r", source=sender.endpoint, tokens=11)
        sender.send(ticket, [0, 1, 2])
        for receive in [taker.receive(ticket, [1, 0]) for taker in takers]:
            await receive
    assert theirs[0].tolist() == [[8, 9, -1, -1], [0, 1, 4, 5]]
    assert theirs[1].tolist() == [[10, -1, -1, -1], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("caches", "cause"),
    [
        (lambda: [shard(0, 2), shard(0, 2)], r"ranks \[0, 1\] has token 1 of every 2"),
        (
            lambda: [shard(0, 2, heads=(0, 2)), shard(1, 2, heads=(1, 2))],
            r"ranks \[0\], which have the same tokens, has head 1 of 2",
        ),
    ],
    ids=["both take the first turn", "each has other heads of its tokens"],
)
async def test_ranks_that_lack_some_tokens_do_not_start(caches, cause):
    with pytest.raises(akv.ConfigError, match=cause):
        await engine(caches()).__aenter__()


async def test_sources_that_lack_some_tokens_or_have_them_twice_are_refused_at_first_contact():
    ours = [shard(0, 2), shard(1, 2), shard(0, 4, interleave=2), shard(2, 4, interleave=2)]
    async with engine(ours) as senders, engine([shard(0, 1)]) as (taker,):
        sources = senders[0].sources
        await taker.connect(sources[:2])
        await fails(akv.IncompatiblePeerError, taker.connect(sources[:1]), "have only 50% of it")
        await fails(akv.IncompatiblePeerError, taker.connect(sources[1:3]), "overlap")


async def test_stores_refuse_a_token_shard_by_name(tmp_path):
    with pytest.raises(akv.ConfigError, match="stores do not support context parallelism"):
        async with akv.Runtime(shard(0, 2), SCOPE, stores=[f"file://{tmp_path}"]):
            pass


@pytest.mark.parametrize(
    "change",
    [{"shard": [1, 2, 2]}, {"shard": [0, 1, 3]}, {"tokens_per_row": 3}, {"subpage": [3, 64]}],
    ids=str,
)
def test_a_peers_layout_whose_pages_do_not_add_up_is_not_decoded(change):
    layout = shard(0, 2).internals.layout
    data, fields = msgspec.to_builtins(layout), layout.buffers[0].__struct_fields__
    data = msgspec.json.decode(msgspec.json.encode(data))
    assert msgspec.convert(data, Layout) == layout
    for name, value in change.items():
        data[0][0][-1][0][fields.index(name)] = value
    with pytest.raises(msgspec.ValidationError, match=r"past its total|whole runs"):
        msgspec.convert(data, Layout)


def compressed(tensor, tokens_per_row=4):
    return akv.Cache(akv.Group(akv.Buffers([tensor], "page token", tokens_per_row=tokens_per_row)))


async def test_a_row_of_several_tokens_moves_only_once_all_of_them_are_fed():
    ours, theirs = torch.tensor([[1.0, -1], [-1, -1]]), torch.zeros(1, 4)
    async with engine([compressed(ours)]) as (sender,), engine([compressed(theirs)]) as (taker,):
        ticket = akv.Ticket("r", source=sender.endpoint, tokens=9)
        stream, receive = sender.stream(ticket), taker.receive(ticket, [0], tokens=6)
        stream.feed([0, 1], tokens=7)
        await until(lambda: theirs[0, 0] == 1)
        ours.view(-1)[1:] = torch.tensor([2.0, 3, 4])
        stream.finish([0, 1])
        await receive
    assert theirs.tolist() == [[1, 2, 0, 0]]


async def test_rows_of_another_size_are_refused():
    ours, theirs = compressed(torch.zeros(1, 4), 2), compressed(torch.zeros(1, 2), 4)
    async with engine([ours]) as (sender,), engine([theirs]) as (taker,):
        contact = taker.connect(sender.endpoint)
        await fails(akv.IncompatiblePeerError, contact, "for each 2 tokens on the sender")
