"""Every kind of cache between any two engines, through real runtimes and transports."""

import asyncio
import random

import pytest
import torch

import akv
from tests.support.caches import Kv
from tests.support.engines import agree, engine
from tests.support.models import Family, Part, Topology, attention, draw_have, draw_model, logical
from tests.support.workers import fails, pause, until

FULL = [Family("full", [0, 1, 2, 3], [attention(heads=4)])]
exposed = pytest.mark.parametrize("two_by_two", ["tcp"], indirect=True)  # pages await a writer


def caches(ranks):
    return [rank.cache for rank in ranks]


async def stream_at_random(rng, runtime, rank, ticket, tensors, aux):
    """Only what has been fed is stored, so a byte that is read early arrives as poison."""
    stream, tables = runtime.stream(ticket), rank.draw_tables(ticket.tokens)
    own = rank.cache.internals.layout.layers
    for _ in range(rng.randint(0, 4)):
        layers, tokens = rng.sample(own, rng.randint(1, len(own))), rng.randint(0, ticket.tokens)

        def written(name, token, tokens=tokens):
            return tokens == ticket.tokens if rank.families[name][0].state else token < tokens

        rank.store(tensors, tables, written, layers)
        stream.feed(tables, layers=layers, tokens=tokens)
        await asyncio.sleep(0.003)
    rank.store(tensors, tables)
    stream.finish(tables, aux=aux)
    await stream
    await stream.released()


def have_for(rng, rank, taken, tokens):
    """A prefix asks nothing of the groups in which the sender no longer has what it needs."""
    have = draw_have(rng, rank, taken)
    for name, (family, _) in rank.families.items():
        needed = (token for token in range(have[name], taken) if family.attends(token, taken))
        if (family.state and taken < tokens) or not all(family.attends(t, tokens) for t in needed):
            have[name] = taken
    return have


@pytest.mark.parametrize(("path", "seeds"), [("plain", 15), ("local", 2), ("tcp", 2)])
async def test_any_model_streams_between_any_two_engines(path, seeds):
    for seed in range(seeds):
        rng = random.Random(f"{path}/{seed}")
        model = draw_model(rng)
        topologies = (Topology.draw(rng, model, contexts=[1, 1, 2, 3]) for _ in range(2))
        ours, theirs = (topology.build(model, rng.random()) for topology in topologies)
        sizes = {"slot_bytes": 4096, "staging_bytes": 16384, "spare_bytes": 0}
        async with (
            engine(caches(ours), path, **sizes) as senders,
            engine(
                caches(theirs), path, **sizes, isolation=rng.choice(["off", "always"])
            ) as takers,
        ):
            for attempt in range(3):
                tokens, speaker = rng.randint(1, 48), rng.choice(senders)
                ticket = akv.Ticket("r", source=speaker.sources, tokens=tokens, attempt=attempt)
                tensors = logical(model, tokens, attempt)
                taken = rng.randint(1, tokens) if attempt == 2 else tokens
                asked = [(r.draw_tables(taken), have_for(rng, r, taken, tokens)) for r in theirs]
                receives = [
                    runtime.receive(ticket, tables, have=have, tokens=taken, checksum=attempt == 1)
                    for runtime, (tables, have) in zip(takers, asked, strict=True)
                ]
                for rank in ours:
                    rank._take()
                await asyncio.gather(
                    *(
                        stream_at_random(rng, each, rank, ticket, tensors, each is speaker or None)
                        for each, rank in zip(senders, ours, strict=True)
                    )
                )
                for rank, receive, (tables, have) in zip(theirs, receives, asked, strict=True):
                    result = await receive
                    assert result.aux is True, seed
                    assert rank.check(tensors, tables, taken, have) == result.bytes, seed


class Handoff:
    """One request of `FULL`, with each rank's part started when a test says so."""

    def __init__(self, senders, ours, tokens=20, **fields):
        self.ticket = akv.Ticket("r", source=senders[0].sources, tokens=tokens, **fields)
        self._senders, self._ours, self.tensors = senders, ours, logical(FULL, tokens)

    def send(self, **options):
        sends = []
        for runtime, rank in zip(self._senders, self._ours, strict=True):
            rank.store(self.tensors, tables := rank.draw_tables(self.ticket.tokens))
            sends.append(runtime.send(self.ticket, tables, **options))
        return sends

    def receive(self, runtime, rank, **options):
        rank.tables = rank.draw_tables(self.ticket.tokens)
        return runtime.receive(self.ticket, rank.tables, **options)

    def arrived(self, rank):
        return rank.check(self.tensors, rank.tables, self.ticket.tokens)


@pytest.fixture
async def two_by_two(request, gates):
    ours, theirs = Topology(2).build(FULL, 0), Topology(2).build(FULL, 1)
    path = getattr(request, "param", "plain")
    async with (
        engine(caches(ours), path) as senders,
        engine(caches(theirs), path, stage_below=0) as takers,
    ):
        yield Handoff(senders, ours), takers, theirs
        gates[0].open()


async def test_a_send_waits_for_every_rank_of_its_receiver(two_by_two):
    handoff, takers, theirs = two_by_two
    sends = handoff.send()
    await handoff.receive(takers[0], theirs[0])
    await pause()
    assert not any(send.done() for send in sends)
    await handoff.receive(takers[1], theirs[1])
    assert [(await send).receivers for send in sends] == [1, 1]


async def test_a_rank_that_never_comes_is_counted_when_the_send_expires(two_by_two):
    handoff, takers, theirs = two_by_two
    receive = handoff.receive(takers[0], theirs[0])
    await takers[0].connect(handoff.ticket.source)
    sends = handoff.send(claim_timeout=0.05)
    await receive
    for send in sends:
        await fails(akv.TicketExpiredError, send, "1 of its receiver's 2 ranks did not claim")
        await send.released()


async def test_one_ranks_decline_ends_the_request_for_all(two_by_two):
    handoff, takers, theirs = two_by_two
    sends = handoff.send()
    await takers[0].decline(handoff.ticket)
    for send in sends:
        await fails(akv.DeclinedError, send)
    await fails(akv.TicketExpiredError, handoff.receive(takers[1], theirs[1]), "declined")


async def test_a_retry_by_the_same_ranks_takes_the_second_place(two_by_two):
    handoff, takers, theirs = two_by_two
    first = [handoff.receive(*each) for each in zip(takers, theirs, strict=True)]
    await asyncio.gather(*(runtime.connect(handoff.ticket.source) for runtime in takers))
    first[0].cancel()
    await takers[0].connect(handoff.ticket.source)
    sends = handoff.send(receivers=2, claim_timeout=600)
    await asyncio.gather(*(receive.internals.when_ended.wait() for receive in first[1:]))
    for rank in theirs:
        rank._take()
    await asyncio.gather(*(handoff.receive(*each) for each in zip(takers, theirs, strict=True)))
    assert all(handoff.arrived(rank) for rank in theirs)
    assert [(await send).receivers for send in sends] == [1, 1]


async def test_ranks_with_nothing_to_send_are_released():
    model = [Family("mla", [0], [Part("", {"dim": 4})])]  # one buffer, and three replicas of it
    ours, (theirs,) = Topology(3).build(model, 0), Topology().build(model, 1)
    async with engine(caches(ours)) as senders, engine([theirs.cache]) as (taker,):
        ticket = akv.Ticket("r", source=senders[0].sources, tokens=9)
        sends = [s.send(ticket, r.draw_tables(9)) for s, r in zip(senders, ours, strict=True)]
        await taker.receive(ticket, theirs.draw_tables(9))
        assert sorted([(await send).bytes for send in sends]) == [0, 0, 9 * 16]
        await asyncio.gather(*(send.released() for send in sends))


async def test_each_replica_of_a_data_parallel_engine_serves_its_own_requests():
    ours = Topology(2).build(FULL, 0) + Topology(cuts=[1]).build(FULL, 1)
    theirs = Topology().build(FULL, 2) + Topology(2).build(FULL, 3)
    async with (
        engine(caches(ours), replicas=[0, 0, 1, 1]) as senders,
        engine(caches(theirs), replicas=[5, 2, 2]) as takers,
    ):
        assert [len(runtime.sources) for runtime in senders + takers] == [2, 2, 2, 2, 1, 2, 2]
        one, other = Handoff(senders[:2], ours[:2]), Handoff(senders[2:], ours[2:], tokens=7)
        sends = one.send() + other.send()
        parts = list(zip([other, one, one], takers, theirs, strict=True))
        receives = [handoff.receive(runtime, rank) for handoff, runtime, rank in parts]
        await asyncio.gather(*sends, *receives)
        assert all(handoff.arrived(rank) for handoff, _, rank in parts)
        verdicts = await asyncio.gather(*map(akv.Runtime.agree, takers, ([r] for r in receives)))
        assert [(v.ticket.tokens, v.released) for (v,) in verdicts] == [
            (7, True),
            (20, True),
            (20, True),
        ]

        mixed = akv.Ticket("m", source=[senders[0].endpoint, senders[3].endpoint], tokens=1)
        await fails(akv.TicketMismatchError, takers[0].receive(mixed, {"full": [0]}), "replicas")


async def test_a_verdict_waits_for_the_slowest_rank(two_by_two):
    handoff, takers, theirs = two_by_two
    receives = [[handoff.receive(*each)] for each in zip(takers, theirs, strict=True)]
    (verdict,) = await agree(takers, receives)
    assert (verdict.ended, verdict.released, verdict.transfer) == (False, False, receives[0][0])
    handoff.send()
    await asyncio.gather(*(receive for (receive,) in receives))
    (verdict,) = await agree(takers, receives)
    assert (verdict.ended, verdict.error, verdict.released) == (True, None, True)


@exposed
async def test_one_ranks_failure_ends_the_request_and_frees_no_other_ranks_pages(two_by_two, gate):
    handoff, takers, theirs = two_by_two
    gate.shut()
    handoff.send()
    stalled = handoff.receive(takers[0], theirs[0])
    await gate.reached.wait()
    failed = handoff.receive(takers[1], theirs[1], timeout=0)
    await fails(akv.TransferTimeoutError, failed)
    for _ in range(2):  # the second time, rank 0 has a failure of its own to report
        (verdict,) = await agree(takers, [[stalled], [failed]])
        assert (verdict.ended, verdict.released, stalled.done()) == (True, False, True)
        assert isinstance(verdict.error, akv.TransferTimeoutError)
        assert theirs[0].cache.leased_pages > 0
    gate.open()
    await asyncio.gather(stalled.released(), failed.released())
    (last,) = await agree(takers, [[stalled], [failed]])
    assert (last.released, str(last.error)) == (True, str(verdict.error))


async def test_a_retry_is_told_from_its_first_try_in_any_order_and_after_a_call_has_raised(
    two_by_two,
):
    handoff, takers, theirs = two_by_two
    handoff.send(receivers=2)
    first = handoff.receive(takers[0], theirs[0], timeout=0)
    with pytest.raises(akv.PageError):
        takers[1].receive(handoff.ticket, [])
    await fails(akv.TransferTimeoutError, first)
    await first.released()
    retries = [handoff.receive(*each) for each in zip(takers, theirs, strict=True)]
    await asyncio.gather(*retries)
    failed, retried = await agree(takers, [[first, retries[0]], [retries[1]]])
    assert (failed.transfer, type(failed.error)) == (first, akv.TransferTimeoutError)
    assert (retried.transfer, retried.error, retried.released) == (retries[0], None, True)


@exposed
async def test_a_rank_that_forgets_a_transfer_does_not_have_it_called_released(two_by_two, gate):
    handoff, takers, theirs = two_by_two
    gate.shut()
    handoff.send()
    forgotten = handoff.receive(takers[1], theirs[1])
    await gate.reached.wait()
    listed = handoff.receive(takers[0], theirs[0], have=20)
    await listed
    (verdict,) = await agree(takers, [[listed], []])
    assert (verdict.ended, verdict.released) == (True, False)
    assert "rank 1 has listed no such receive" in str(verdict.error)
    gate.open()
    await until(forgotten.is_released)
    (verdict,) = await agree(takers, [[listed], []])
    assert verdict.released


async def test_a_lone_runtime_agrees_with_itself(prefill, decode):
    ticket = prefill.ticket()
    prefill.send(ticket)
    await (receive := decode.receive(ticket))
    assert await decode.runtime.agree([receive]) == [
        akv.Verdict(ticket, True, None, True, 20, receive)
    ]
    assert decode.runtime.sources == (decode.runtime.endpoint,)
    with pytest.raises(akv.ConfigError, match="transfers of pages"):
        await decode.runtime.agree([ticket])


async def test_sources_that_cannot_fill_a_rank_are_refused_at_first_contact_with_every_reason():
    def shard(layers, first, heads):
        tensors = {layer: torch.zeros(4, 2, heads, 2) for layer in layers}
        buffers = akv.Buffers(tensors, "page token head dim", shards={"head": (first, 4)})
        return akv.Cache(akv.Group(buffers))

    ours = [shard([0, 1, 2], 0, 2), shard([0, 1, 2], 2, 2), shard([2], 1, 3)]
    async with engine(ours) as senders, engine([shard(range(5), 0, 4)]) as (taker,):
        with pytest.raises(akv.IncompatiblePeerError) as raised:
            await taker.connect(senders[0].sources[::2])
    for reason in (
        "layers 0 to 1 latent: the sources have only 50% of it",
        "layer 2 latent: two sources have shards of it that overlap",
        "layers 3 to 4 latent: none of the sources has it",
    ):
        assert reason in str(raised.value)


async def test_ranks_that_all_think_they_are_the_first_are_not_given_its_part():
    def first(topology):
        return [topology.build(FULL, seed)[0].cache for seed in range(2)]

    with pytest.raises(akv.ConfigError, match=r"none of the ranks \[0, 1\] has head 2 of 4"):
        await engine(first(Topology(2))).__aenter__()
    with pytest.raises(akv.ConfigError, match=r"the ranks \[0, 1\] must each give shards="):
        await engine([Kv().cache, Kv().cache]).__aenter__()
    async with (
        engine(caches(Topology().build(FULL, 0))) as (sender,),
        engine(first(Topology(cuts=[2]))) as takers,
    ):
        refused = takers[1].connect(sender.sources)
        await fails(akv.IncompatiblePeerError, refused, "layers 2 to 3 key: the receiver does not")


async def test_buffers_that_mean_something_else_are_refused_with_every_reason():
    def cache(dtype, window, tag, page_tokens):
        def buffers(layer, dtype=torch.float32, **options):
            pages = torch.zeros(4, page_tokens, 2, dtype=dtype)
            return akv.Buffers({layer: pages}, "page token dim", **options)

        scales = akv.Buffers({3: torch.zeros(4)}, "page", role="scale")
        return akv.Cache(
            {
                "full": akv.Group(buffers(0, dtype), buffers(2, format=tag), buffers(3), scales),
                "window": akv.Group(buffers(1), window=window),
            }
        )

    ours, theirs = cache(torch.int8, 8, "a", 2), cache(torch.uint8, 16, "b", 4)
    async with engine([ours]) as (sender,), engine([theirs]) as (taker,):
        with pytest.raises(akv.IncompatiblePeerError) as raised:
            await taker.connect(sender.endpoint)
    for words in (
        "layer 0 latent: int8",
        "a window of 16 and 0 sinks on the receiver",
        "format 'a' on the sender",
        "for each 2 tokens on the sender",
    ):
        assert words in str(raised.value)


async def test_peers_match_buffers_however_they_have_grouped_them(start):
    def split(kv):
        groups = (
            akv.Group(akv.Buffers({n: t}, "kv page token head dim"))
            for n, t in enumerate(kv.storage)
        )
        kv.cache = akv.Cache(dict(zip("ab", groups, strict=True)))
        return kv

    prefill, decode = await start(), await start(split(Kv(page_tokens=4)))
    ticket = prefill.ticket(tokens=8)
    prefill.send(ticket)
    await decode.runtime.receive(ticket, {"a": [0, 1], "b": [7, 3]})
    assert decode.kv.holds([0, 1], 8, layers=[0])
    assert decode.kv.holds([7, 3], 8, layers=[1])
