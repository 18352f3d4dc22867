"""The Redis store behind real sentinels."""

from contextlib import suppress

import pytest
import redis

from akv.backends import StoreSpec
from akv.conformance.lending import lend, new_names
from akv_stores.redis.settings import ServerAddress
from tests.support.redis_groups import Sentinel, tell, wait_for
from tests.support.servers import HOST, PATIENT, Redis, Valkey


def spec_of(server, login="", rest=""):
    return StoreSpec(f"redis://{login}{HOST}:{server.port}{rest}", PATIENT, {})


async def writes_to(spec, server, **login):
    async with lend(spec) as lent:
        await lent.write(names := new_names(1), [b"value"])
        assert await lent.holds(names, [b"value"])
    return tell(server, "GET", f"akv:{names[0]}", **login) == b"value"


async def refusal(spec):
    with pytest.raises(ValueError, match="the server refuses") as caught:
        async with lend(spec):
            pass
    assert "hunter2" not in str(caught.value)
    return str(caught.value)


async def test_a_sentinel_of_several_servers_says_which_names_there_are():
    with Redis() as one, Redis() as two, Sentinel({"one": one, "two": two}) as sentinel:
        for rest in "", "?master=three":
            said = await refusal(spec_of(sentinel, rest=rest))
            assert said.endswith("add ?master=NAME, with one of 'one', 'two'")
        assert await writes_to(spec_of(sentinel, rest="?master=two"), two)
        assert "need a sentinel's address" in await refusal(spec_of(one, rest="?master=one"))


@pytest.mark.parametrize("theirs", [None, "hunter2", "another"])
async def test_the_login_and_the_database_in_the_url_are_those_of_the_server(theirs):
    lines = ["sentinel auth-pass kv hunter2", *([f"requirepass {theirs}"] if theirs else [])]
    with Redis("--requirepass", "hunter2") as server, Sentinel({"kv": server}, *lines) as sentinel:
        spec = spec_of(sentinel, ":hunter2@", "/2")
        if theirs == "another":
            assert "give sentinel_password" in await refusal(spec)
            spec = spec_of(sentinel, ":hunter2@", "/2?sentinel_password=another")
        assert await writes_to(spec, server, password="hunter2", db=2)
        await refusal(spec_of(sentinel, ":wrong@", f"?sentinel_password={theirs or ''}"))


@pytest.mark.parametrize("fault", ["freeze", "kill"])
async def test_another_sentinel_answers_for_one_that_is_down(fault):
    with Redis() as server, Sentinel({"kv": server}) as one, Sentinel({"kv": server}) as two:
        getattr(one, fault)()
        assert await writes_to(spec_of(one, rest=f"?seeds={HOST}:{two.port}"), server)


async def test_a_sentinel_that_was_not_named_is_believed_only_if_it_is_one_of_ours():
    with (
        Redis() as server,
        Redis() as foreign,
        Sentinel({"kv": server}) as one,
        Sentinel({"kv": server}) as two,
        Sentinel({"kv": foreign}) as stranger,
    ):
        wait_for(lambda: tell(one, "SENTINEL", "SENTINELS", "kv"))
        async with lend(spec_of(one)) as lent:
            one.kill()
            assert (await lent.store._router.topology(fresh=True)).guides[0].port == two.port
            lent.store._router._topology.guides = [ServerAddress(HOST, stranger.port)]
            with pytest.raises(redis.ConnectionError, match="no longer one of the store's"):
                await lent.store._router.topology(fresh=True)


async def test_a_server_is_used_while_its_sentinels_are_down():
    with Redis() as server, Sentinel({"kv": server}) as sentinel:
        async with lend(spec_of(sentinel)) as lent:
            sentinel.kill()
            server.kill()
            with pytest.raises(OSError, match=f"connecting to {HOST}:{server.port}"):
                await lent.has(names := new_names(1))
            server.restart()
            await lent.write(names, [b"value"])
            assert await lent.holds(names, [b"value"])


def fail_over(sentinel, replica):
    def begun():
        with suppress(redis.ResponseError):  # it has not yet heard from the replica
            return tell(sentinel, "SENTINEL", "FAILOVER", "kv")

    wait_for(begun)
    ask = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", "kv"
    wait_for(lambda: int(tell(sentinel, *ask)[1]) == replica.port)


@pytest.mark.parametrize(("kind", "fate"), [(Redis, "demoted"), (Valkey, "killed")])
async def test_a_failover_is_followed_with_no_call_failing(kind, fate):
    with (
        kind("--repl-diskless-sync-delay", "0") as primary,
        kind("--replicaof", HOST, primary.port) as replica,
    ):
        wait_for(lambda: b"master_link_status:up" in tell(replica, "INFO", "replication"))
        with Sentinel({"kv": primary}, kind=kind) as sentinel:
            async with lend(spec_of(sentinel)) as lent:
                names = new_names(2)
                await lent.write(names[:1], [b"before"])
                wait_for(lambda: tell(replica, "DBSIZE"))
                fail_over(sentinel, replica)
                if fate == "killed":
                    primary.kill()
                else:  # sooner than the sentinel would, and with our connection left open
                    tell(primary, "REPLICAOF", HOST, replica.port)
                await lent.write(names[1:], [b"after"])
                assert await lent.holds(names, [b"before", b"after"])
                assert tell(replica, "GET", f"akv:{names[1]}") == b"after"
