"""Windows, state and drafters: how they are described, allocated and moved."""

import itertools

import pytest
import torch

import akv
from akv import NO_PAGE
from tests.support.engines import engine

AXES = "page token dim"


def buffers(layer, pages=16, page_tokens=4, **options):
    return akv.Buffers({layer: torch.zeros(pages, page_tokens, 2)}, AXES, **options)


def hybrid(pages=16, **options):
    groups = {
        "full": akv.Group(buffers(0, pages)),
        "window": akv.Group(buffers(1, pages), window=6, sinks=2),
        "state": akv.Group(akv.Buffers({2: torch.zeros(2, 5)}, "page dim"), state=True),
    }
    return akv.Cache(groups, **options)


async def test_a_page_is_allocated_exactly_if_the_next_query_sees_some_of_it():
    for size, window, sinks in itertools.product([1, 3, 4], [1, 2, 4, 9], [0, 1, 5]):
        group = akv.Group(buffers(0, 32, size), window=window, sinks=sinks)
        pool = akv.PagePool(akv.Cache(group))
        for tokens in range(25):
            seen = {t // size for t in range(tokens + 1) if t < sinks or t > tokens - window}
            pool.free(table := await pool.allocate(tokens))
            assert [page != NO_PAGE for page in table] == [
                position in seen for position in range(-(-tokens // size))
            ], (size, window, sinks, tokens)


async def test_stale_pages_are_neither_leased_nor_moved():
    ours, theirs = hybrid(), hybrid()
    async with engine([ours]) as (sender,), engine([theirs]) as (taker,):
        ticket = akv.Ticket("r", source=sender.endpoint, tokens=24)
        sender.send(ticket, {"full": range(6), "window": range(6), "state": [1]})
        assert ours.leased_pages == 6 + 3 + 1
        pages = await akv.PagePool(theirs).allocate(24)
        assert pages["window"] == [0, NO_PAGE, NO_PAGE, NO_PAGE, 1, 2]
        assert (await taker.receive(ticket, pages)).bytes == (6 + 3) * 32 + 20


async def test_a_window_of_the_maximum_length_is_full_attention():
    ours = akv.Cache(akv.Group(buffers(0), window=12, sinks=1), max_tokens=12)
    async with engine([ours]) as (sender,), engine([akv.Cache(akv.Group(buffers(0)))]) as (taker,):
        assert sender.digest == taker.digest
        ticket = akv.Ticket("r", source=sender.endpoint, tokens=12)
        sender.send(ticket, [0, 1, 2])
        assert (await taker.receive(ticket, [0, 1, 2])).bytes == 3 * 32
        with pytest.raises(akv.TicketError, match="max_tokens is 12"):
            sender.send(akv.Ticket("long", source=sender.endpoint, tokens=13), range(4))


@pytest.mark.parametrize(
    ("pages", "have", "cause"),
    [
        ([0, 1], 0, "must map each of the groups"),
        ({"full": [0, 1], "window": [0, 1]}, 0, r"needs the groups \['state'\]"),
        ({"full": [0, 1], "window": [0], "state": [0]}, 0, "too few pages of group 'window'"),
        ({"full": [0, 1], "window": [0, NO_PAGE], "state": [0]}, 0, "position 1 of group 'window'"),
        ({"full": [0, 1], "window": [0, 1], "state": [2]}, 0, "of group 'state' is out of range"),
        (
            {"full": [0, 1], "window": [0, 1], "state": [0]},
            {"full": 3},
            "have=3 is not on a boundary",
        ),
        ({"full": [0, 1], "window": [0, 1], "state": [0]}, {"ful": 4}, r"have names \['ful'\]"),
    ],
)
async def test_tables_that_do_not_fit_the_groups_are_refused(pages, have, cause):
    async with engine([hybrid()]) as (taker,):
        with pytest.raises(akv.PageError, match=cause):
            taker.receive(akv.Ticket("r", source=taker.endpoint, tokens=8), pages, have=have)


async def test_tables_grow_by_chunks_drop_what_is_stale_and_shrink_after_rejected_drafts():
    pool = akv.PagePool(hybrid())
    pages = await pool.allocate(12, history=0)
    assert pages == {"full": [0, 1, 2], "window": [0, 1, 2], "state": [0]}
    pages = await pool.resize(pages, 24, history=16)
    assert pages["window"] == [0, NO_PAGE, 2, 1, 3, 4]
    pages = await pool.resize(pages, 17, history=17)
    assert pages == {"full": [0, 1, 2, 3, 4], "window": [0, NO_PAGE, NO_PAGE, 1, 3], "state": [0]}
    with pytest.raises(akv.PageError, match="its contents are gone"):
        await pool.resize(pages, 10, history=10)
    pool.free(pages)
    assert pool.free_pages == 34


async def test_an_allocation_takes_nothing_if_any_group_is_short():
    pool = akv.PagePool(hybrid())
    held = [await pool.allocate(4), await pool.allocate(4)]
    with pytest.raises(akv.OverloadedError, match="1 of group 'state'"):
        await pool.allocate(4, wait=False)
    pool.free(held.pop())
    pages = await pool.allocate(48)
    before = pool.free_pages
    with pytest.raises(akv.OverloadedError):
        await pool.resize(pages, 64, history=64, wait=False)
    assert pool.free_pages == before
    pool.free(pages)  # the old tables stand


def drafted(interleaved):
    """A target of two wide layers, and a drafter of one narrow one in the same pages."""
    if interleaved:  # in the very bytes of the target's pages
        block = torch.full((12, 2, 4, 6), -1.0)
        target, drafter = block.unbind(1), block.view(12, 48)[:, :24].view(12, 8, 3)
    else:
        block = torch.full((3, 12, 4, 6), -1.0)
        target, drafter = block[:2].unbind(), block[2].view(12, 8, 3)
    groups = {
        "target": akv.Group(akv.Buffers(target, AXES)),
        "drafter": akv.Group(akv.Buffers({2: drafter}, AXES), shares="target"),
    }
    return akv.Cache(groups), {"target": target, "drafter": [drafter]}


@pytest.mark.parametrize("interleaved", [False, True])
async def test_a_drafter_draws_on_its_targets_pages_and_travels_with_them(interleaved, gate):
    (ours, sources), (theirs, targets) = drafted(interleaved), drafted(not interleaved)
    pool = akv.PagePool(ours)
    pages, into = await pool.allocate(16), {"target": [11, 0, 5, 2], "drafter": [7, 1]}
    assert (pages, pool.free_pages) == ({"target": [0, 1, 2, 3], "drafter": [4, 5]}, 6)
    for name, tensors in sources.items():
        for tensor in tensors:
            tensor[pages[name]] = torch.rand_like(tensor[pages[name]])
    async with engine([ours]) as (sender,), engine([theirs]) as (taker,):
        ticket = akv.Ticket("r", source=sender.endpoint, tokens=16)
        send = sender.send(ticket, pages)
        pool.free(pages)
        assert pool.free_pages == 6
        with pytest.raises(akv.PageError, match="page 5 of group 'target' is listed twice"):
            taker.receive(ticket, into | {"drafter": [7, 5]})
        await taker.receive(ticket, into)
        await send.released()
        assert pool.free_pages == 12
    for name, tensors in sources.items():
        for source, target in zip(tensors, targets[name], strict=True):
            assert torch.equal(source[pages[name]], target[into[name]])


def shared(second, shares="a"):
    block = torch.zeros(9, 4, 2)
    first, other = akv.Buffers({0: block[:8]}, AXES), akv.Buffers({1: second(block)}, AXES)
    return akv.Cache({"a": akv.Group(first), "b": akv.Group(other, shares=shares)})


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: akv.Group(), "one or more"),
        (lambda: akv.Group(buffers(0), window=0), "window must be"),
        (lambda: akv.Group(buffers(0), shares=["a"]), "name of one group"),
        (lambda: akv.Group(buffers(0), domains=[0, [1]]), "each of 16 pages"),
        (lambda: akv.Group(buffers(0), sinks=4), "without a window"),
        (lambda: akv.Group(buffers(0), state=True), "no token axis"),
        (lambda: akv.Group(buffers(0), page_tokens=8), "token axis has size 4"),
        (lambda: akv.Group(buffers(0), domains=[0, 1]), "each of 16 pages"),
        (lambda: buffers(0, shards={"dim": (3, 4)}), "only 4"),
        (lambda: buffers(0, shards={"page": (0, 32)}), "cannot be sharded"),
        (lambda: buffers(0, shards={"token": (6, 8)}), "4 tokens from token 6 of every 8"),
        (lambda: buffers(0, shards={"token": (0, 2**20)}), "at most 131072"),
        (lambda: buffers(0, shards={"token": (0, 6)}, interleave=3), "does not divide the 4"),
        (lambda: buffers(0, shards={"token": (0, 8)}, interleave=0), "interleave must be"),
        (lambda: buffers(0, interleave=2), "interleave means nothing"),
        (lambda: buffers(0, shards={"token": (1, 16)}, tokens_per_row=2), "cuts its rows of 2"),
        (lambda: buffers(0, tokens_per_row=0.5), "tokens_per_row must be"),
        (lambda: akv.Buffers([torch.zeros(4, 2)], "page subpage"), "need a 'token' axis"),
        (lambda: akv.Buffers([torch.zeros(4)], "page", tokens_per_row=2), "need a 'token' axis"),
        (lambda: akv.Group(buffers(0, tokens_per_row=2**30)), "page_tokens must be"),
        (
            lambda: akv.Group(buffers(0), buffers(1, shards={"token": (0, 8)})),
            "size 4 in layer 0 latent and 8 in layer 1 latent, counting the tokens of all ranks",
        ),
        (lambda: buffers(0, shards={"dim": 4}), r"\(first, total\)"),
        (lambda: akv.Cache([buffers(0)]), "akv.Group"),
        (
            lambda: akv.Cache({n: akv.Group(buffers(0)) for n in "ab"}),
            "layer 0 latent is given twice",
        ),
        (lambda: shared(lambda block: block[:8], None), "overlap in memory"),
        (lambda: shared(lambda block: block[1:]), "pages of different numbers"),
        (lambda: shared(lambda block: block.clone()), "as many pages"),
        (lambda: shared(lambda block: block[:8], "c"), "earlier group"),
    ],
)
def test_a_description_that_contradicts_itself_is_refused(build, cause):
    with pytest.raises(akv.LayoutError, match=cause):
        build()
