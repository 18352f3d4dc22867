"""Receives that take less than is offered, or less than their cache could hold."""

import itertools
from contextlib import asynccontextmanager

import pytest

import akv
from tests.support.engines import engine
from tests.support.models import Family, Part, Topology, attention, logical
from tests.support.workers import fails


def hybrid(full=4, window=4):
    return [
        Family("full", [0], [attention()], page_tokens=full),
        Family("window", [1], [attention()], window=10, sinks=2, page_tokens=window),
        Family("state", [2], [Part("conv", {"channel": 4}, unit="request")]),
    ]


def target(*drafters):
    """Its drafter's buffers have the same page table, and another shape."""
    parts = [Part(name, {"head": 3, "dim": 2}, optional=True) for name in drafters]
    return [Family("full", [0, 1], [attention(), *parts])]


class Pair:
    def __init__(self, model, source, sender, sink, taker):
        self.model, self.source, self.sink = model, source, sink
        self.sender, self.taker, self._attempts = sender, taker, itertools.count()

    def ticket(self, tokens):
        attempt = next(self._attempts)
        self.tensors = logical(self.model, tokens, attempt)
        return akv.Ticket("r", source=self.sender.endpoint, tokens=tokens, attempt=attempt)

    def send(self, tokens):
        ticket = self.ticket(tokens)
        self.source.store(self.tensors, tables := self.source.draw_tables(tokens))
        self.sender.send(ticket, tables)
        return ticket

    async def receive(self, ticket, tokens=None, have=None):
        """Return the result, after checking every byte of the receiver's cache."""
        count = ticket.tokens if tokens is None else tokens
        tables = self.sink.draw_tables(count)
        result = await self.taker.receive(ticket, tables, have=have or 0, tokens=tokens)
        assert self.sink.check(self.tensors, tables, count, have) == result.bytes
        return result


@asynccontextmanager
async def pair(ours, theirs, path="plain"):
    (source,), (sink,) = Topology().build(ours, 0), Topology().build(theirs, 1)
    async with engine([source.cache], path) as (sender,), engine([sink.cache], path) as (taker,):
        yield Pair([*theirs, *ours], source, sender, sink, taker)


@pytest.mark.parametrize(("ours", "theirs"), [((4, 4), (8, 2)), ((16, 3), (4, 8))], ids=str)
async def test_each_group_of_a_hybrid_skips_its_own_local_hit(ours, theirs):
    async with pair(hybrid(*ours), hybrid(*theirs)) as both:
        for hits in (16, 0, 0), (0, 24, 16), (24, 8, 24), (29, 29, 0), (8, 29, 29):
            have = dict(zip(["full", "window", "state"], hits, strict=True))
            await both.receive(both.send(29), have=have)


@pytest.mark.parametrize("path", ["plain", "local"])  # shared slots grant before the offer
async def test_a_receive_takes_a_prefix_and_says_how_long_it_is(path):
    async with pair(target(), target(), path) as both:
        for tokens in 30, 17, 0:
            result = await both.receive(both.send(30), tokens)
            assert (result.tokens, result.bytes) == (tokens, tokens * 128)


async def test_a_prefix_is_refused_exactly_if_it_needs_what_the_window_has_left_behind():
    window = hybrid()[1]
    (sink,) = Topology().build([window], 0)
    async with engine([sink.cache]) as (taker,):
        for offered, tokens, have in itertools.product([11, 12, 13, 15], range(16), [0, 4, 8]):
            if not have <= tokens <= offered:
                continue
            needed = [token for token in range(have, tokens) if window.attends(token, tokens)]
            ticket = akv.Ticket("r", source=taker.endpoint, tokens=offered)
            if all(window.attends(token, offered) for token in needed):
                (receive := taker.receive(ticket, range(4), have=have, tokens=tokens)).cancel()
                await receive.released()
            else:
                with pytest.raises(akv.PageError, match="window of group 'window' has left tokens"):
                    taker.receive(ticket, range(4), have=have, tokens=tokens)


async def test_a_prefix_that_cannot_be_served_raises_and_leaves_the_send_to_another_receive():
    async with pair(hybrid(), hybrid()) as both:
        ticket = both.send(9)
        for tokens, cause in (8, "state of group 'state' is that after all 9"), (10, "from 0 to 9"):
            with pytest.raises(akv.PageError, match=cause):
                await both.receive(ticket, tokens)
        assert both.sink.cache.leased_pages == 0
        await both.receive(ticket, 8, have={"state": 8})


@pytest.mark.parametrize(
    ("ours", "theirs", "drafted"),
    [("", "a", False), ("a", "", False), ("a", "b", False), ("a", "a", True)],
    ids=["on decode only", "on prefill only", "two different ones", "the same one"],
)
async def test_an_optional_drafter_moves_only_if_both_sides_have_it(ours, theirs, drafted):
    async with pair(target(*ours), target(*theirs)) as both:
        if not drafted:  # the oracle then expects its bytes to be left as they were
            both.sink._views = {key: view for key, view in both.sink._views.items() if not key[2]}
        result = await both.receive(both.send(10))
        assert result.bytes == 10 * (128 + 48 * drafted)


async def test_buffers_that_both_have_are_compared_although_one_side_has_a_drafter():
    wider = [Family("full", [0, 1], [attention(dim=8)])]
    async with pair(wider, target("a")) as both:
        contact = both.taker.connect(both.sender.endpoint)
        await fails(akv.IncompatiblePeerError, contact, "layers 0 to 1 key: .* on the sender")


@pytest.mark.parametrize("path", ["plain", "local"])
async def test_a_group_that_the_sender_lacks_fails_only_a_receive_that_asks_for_it(path):
    drafted = [*target(), Family("drafter", [2], [attention(heads=3)], page_tokens=4)]
    async with pair(target(), drafted, path) as both:
        await both.taker.connect(both.sender.sources)
        ticket = both.send(10)
        refused = both.receive(ticket, have={"drafter": 8})
        await fails(akv.IncompatiblePeerError, refused, "lacks the buffers of group 'drafter'")
        assert both.sink.check(both.tensors, {}, 0) == 0
        assert (await both.receive(ticket, have={"drafter": 10})).bytes == 10 * 128
