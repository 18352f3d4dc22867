"""Engines of several processes, over gloo and each of the paths."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

import akv
from tests.support.models import Topology
from tests.support.ranks import processes
from tests.support.workers import name_of

TP1, TP2, PP2 = Topology(), Topology(2), Topology(cuts=[2])
TOKENS = 45


@pytest.fixture
def engines(tmp_path):
    @asynccontextmanager
    async def engines(ours, theirs, path="local"):
        async with (
            processes(ours, tmp_path / "prefill") as prefill,
            processes(theirs, tmp_path / "decode") as decode,
        ):
            sources, _ = await asyncio.gather(
                *(e.call("start", path=path) for e in (prefill, decode))
            )
            assert sources == [sources[0]] * ours.size
            yield prefill, decode, akv.Ticket("r", source=sources[0], tokens=TOKENS)

    return engines


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [(TP2, TP1, "local"), (TP1, TP2, "local"), (PP2, TP2, "plain"), (TP2, PP2, "tcp")],
    ids=["TP2 to TP1", "TP1 to TP2", "PP2 to TP2 over TCP", "TP2 to PP2 over NIXL"],
)
async def test_a_hybrid_cache_crosses_between_topologies(engines, ours, theirs, path):
    async with engines(ours, theirs, path) as (prefill, decode, ticket):
        await decode.call("receive", ticket=ticket)
        await prefill.call("feed", ticket=ticket, layers=[0, 3])
        await decode[0].call("layer", layer=0)
        assert await decode.call("agree") == [(False, None, False)] * theirs.size
        for rank in prefill:
            await rank.call("finish", aux="first token" if rank is prefill[-1] else None)
        received, sent = await decode.call("outcome"), await prefill.call("outcome")
        assert [result.aux for result in received] == ["first token"] * theirs.size
        assert [result.bytes for result in received] == await decode.call("check", tokens=TOKENS)
        assert sum(result.bytes for result in sent) == sum(result.bytes for result in received)
        for engine in prefill, decode:
            assert set(await engine.call("agree")) == {(True, None, True)}
            assert await engine.call("paths") == [{name_of(path)}] * len(engine)


async def halfway(prefill, decode, ticket, path):
    """Layer 0 has arrived, and the second prefill rank holds a grant for the rest."""
    await decode.call("receive", ticket=ticket)
    await prefill.call("feed", ticket=ticket, layers=[0])
    await decode.call("layer", layer=0)
    await prefill[1].call("shut_gate")
    await prefill.call("finish")
    await prefill[1].call("at_gate")
    assert await prefill[1].call("paths") == {name_of(path)}


@pytest.mark.parametrize("path", ["local", "tcp"])
async def test_a_sending_rank_is_killed_halfway(engines, path):
    async with engines(TP2, TP2, path) as (prefill, decode, ticket):
        await halfway(prefill, decode, ticket, path)
        await prefill[1].kill()
        for outcome in await decode.call("outcome") + await prefill.call("outcome"):
            assert isinstance(outcome, akv.PeerLostError)
        ((ended, error, released),) = set(await decode.call("agree"))
        assert (ended, released) == (True, True)
        assert "it failed on rank 0" in error
        assert isinstance(await prefill[0].call("agree"), akv.PeerLostError)


@pytest.mark.parametrize("path", ["local", "tcp"])
async def test_a_receiving_rank_is_killed_halfway(engines, path):
    async with engines(TP2, TP2, path) as (prefill, decode, ticket):
        await halfway(prefill, decode, ticket, path)
        await decode[1].kill()
        for outcome in await decode.call("outcome") + await prefill.call("outcome"):
            assert isinstance(outcome, akv.PeerLostError | akv.TransportError)
        assert {verdict[::2] for verdict in await prefill.call("agree")} == {(True, True)}


async def test_a_failure_on_one_rank_fails_every_start_and_leaves_nothing_attached(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        occupied = f"tcp://127.0.0.1:{occupant.getsockname()[1]}"
        async with processes(Topology(3), tmp_path / "store") as engine:
            for options, kind, cause in [
                ({"listen": occupied}, akv.AddressError, "rank 1 did not start: .*in use"),
                ({"insecure": "yes"}, akv.ConfigError, "rank 1 did not start: insecure must be"),
                (
                    {"scope": akv.Scope(model="toy", revision="2")},
                    akv.ConfigError,
                    'rank 1 has the revision "2"',
                ),
            ]:
                starts = (r.call("start", **options if r is engine[1] else {}) for r in engine)
                for error in await asyncio.gather(*starts):
                    with pytest.raises(kind, match=cause):
                        raise error
                assert set(await engine.call("attached")) == {(0, 0)}
            sources = await engine.call("start", path="tcp")
            assert [len(each) for each in sources] == [3, 3, 3]
            assert set(await engine.call("attached")) == {(0, 1)}  # an agent waits for a peer
            await engine.call("meet", sources=sources[0])
            assert set(await engine.call("attached")) == {(1, 1)}


async def test_a_rank_that_dies_before_it_starts_fails_the_others(tmp_path):
    async with processes(TP2, tmp_path / "store") as engine:
        await engine[1].kill()
        assert isinstance(await engine[0].call("start"), akv.PeerLostError)
        assert await engine[0].call("attached") == (0, 0)


async def test_a_rank_that_has_given_up_waiting_fails_those_that_come_later(tmp_path):
    async with processes(TP2, tmp_path / "store") as engine:
        await engine[0].call("give_up_starting")
        assert "rank 0 did not start: it was cancelled" in str(await engine[1].call("start"))
        assert set(await engine.call("attached")) == {(False, False)}


def test_ranks_need_a_process_group():
    with pytest.raises(akv.ConfigError, match="init_process_group"):
        akv.Ranks()
