"""The Redis store on real clusters of several shards."""

import asyncio
import os
from dataclasses import replace
from itertools import chain

import pytest
from redis.crc import key_slot

import akv
from akv.backends import StoreSpec
from akv.conformance.lending import LARGE, lend, new_names
from akv_stores.redis.settings import ServerAddress
from tests.support.redis_groups import SLOTS, Cluster, certify, wait_for
from tests.support.servers import HOST, PATIENT, Redis, Valkey
from tests.support.stores import listed


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def slot_of(name, namespace="n"):
    return key_slot(f"{namespace}:{name}".encode())


def names_in(slots, count, namespace="n"):
    """Draw names until `count` of them fall into these slots."""
    names = []
    while len(names) < count:
        names += [name for name in new_names(1000) if slot_of(name, namespace) in slots]
    return names[:count]


async def stock(lent, count=60):
    names = new_names(count)
    await lent.write(names, values := [os.urandom(100) for _ in names])
    return names, values


def errors(cluster, code):
    """How many times the nodes have answered with this error."""
    infos = (cluster.tell(node, "INFO", "errorstats").decode() for node in cluster.nodes)
    lines = (line for info in infos for line in info.split() if f"_{code}:" in line)
    return sum(int(line.rpartition("=")[2]) for line in lines)


async def test_each_key_goes_straight_to_its_shard_under_its_usual_name(cluster):
    async with lend(cluster.nodes[1].spec(namespace="straight", ttl="1h")) as lent:
        before = errors(cluster, "MOVED")
        names, values = await stock(lent)
        await lent.store.touch(names)
        assert await lent.holds(names, values)
        assert await listed(lent) == dict.fromkeys(names, 100)
        assert errors(cluster, "MOVED") - before <= 2 * 2 * 64  # only the scan's own probes
        before = errors(cluster, "MOVED")
        assert all(await lent.has(names))
        assert errors(cluster, "MOVED") == before
    keys = [cluster.tell(node, "KEYS", "straight:*") for node in cluster.nodes]
    assert all(keys)
    assert sorted(chain(*keys)) == sorted(f"straight:{name}".encode() for name in names)


async def test_a_runtime_serves_a_prefix_from_a_plain_url(cluster, start):
    store = akv.StoreSettings(f"redis://{HOST}:{cluster.nodes[0].port}", timeout=PATIENT)
    one, two = [await start(path="plain", stores=[store]) for _ in range(2)]
    one.kv.fill(range(50), 400)
    await one.runtime.publish(akv.Prompt(range(400)), range(50))
    assert await two.runtime.lookup(akv.Prompt(range(999))) == 400
    assert (await two.runtime.fetch(akv.Prompt(range(400)), range(10, 60))).tokens == 400
    assert two.kv.holds(range(10, 60), 400)


async def test_an_oversized_value_is_not_read_whole_from_a_shard(cluster):
    [name], node = names_in(range(100, 5000), 1), cluster.nodes[0]
    cluster.tell(node, "SETRANGE", f"n:{name}", 8 * LARGE, "!")
    async with lend(cluster.nodes[2].spec(namespace="n")) as lent:
        assert await lent.read([name], 1000) == [(1001, bytes(1000))]
        await lent.store.delete([name])


async def test_keys_are_found_during_and_after_the_migration_of_their_slot(cluster):
    source, target = cluster.nodes[:2]
    gone, staying, late, missing = names = names_in({slot := 7}, 4, "moving")

    def migrate(name):
        cluster.tell(source, "MIGRATE", HOST, target.port, f"moving:{name}", 0, 60_000)

    async def check():
        assert await lent.has(names + others) == [True, True, True, False] + [True] * len(others)
        assert await lent.holds(names + others, [b"gone", b"staying", b"late", None, *values])

    async with lend(source.spec(namespace="moving")) as lent:
        others, values = names_in(range(100, SLOTS), 20, "moving"), [b"other"] * 20
        await lent.write([gone, staying, *others], [b"gone", b"staying", *values])
        cluster.tell(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", cluster.id_of(source))
        cluster.tell(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", cluster.id_of(target))
        migrate(gone)
        await lent.write([late], [b"late"])
        await check()
        assert errors(cluster, "ASK")
        assert (await listed(lent)).keys() == {gone, staying, late, *others}
        _, cursor = await lent.store.scan(None)
        migrate(staying)
        for node in target, source, cluster.nodes[2]:
            cluster.tell(node, "CLUSTER", "SETSLOT", slot, "NODE", cluster.id_of(target))
        await check()
        with pytest.raises(OSError, match="start it again"):  # noqa: PT012
            while cursor:
                _, cursor = await lent.store.scan(cursor)
        await lent.store.delete([gone, missing])
        assert await lent.has(names) == [False, True, True, False]


async def test_a_cluster_that_will_not_list_its_slots_is_learnt_from_redirections(cluster):
    for node in cluster.nodes:
        cluster.tell(node, "ACL", "SETUSER", "plain", "on", ">secret", "~*", "+@all", "-cluster")
    async with lend(cluster.nodes[0].spec(username="plain", password="secret")) as lent:
        names, values = await stock(lent)
        before = errors(cluster, "MOVED")
        assert await lent.holds(names, values)
        assert errors(cluster, "MOVED") == before
        with pytest.raises(PermissionError, match="CLUSTER SLOTS"):
            await lent.store.scan(None)


async def test_a_login_that_may_not_follow_a_migration_is_told_so(cluster):
    (source, target), [name] = cluster.nodes[:2], names_in({slot := 9}, 1)
    for node in cluster.nodes:
        cluster.tell(node, "ACL", "SETUSER", "shy", "on", ">secret", "~*", "+@all", "-asking")
    async with lend(source.spec(namespace="n", username="shy", password="secret")) as lent:
        cluster.tell(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", cluster.id_of(source))
        cluster.tell(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", cluster.id_of(target))
        try:
            with pytest.raises(OSError, match=r"NoPermissionError.*asking"):
                await lent.has([name])
        finally:
            for node in source, target:
                cluster.tell(node, "CLUSTER", "SETSLOT", slot, "STABLE")


async def test_a_node_that_is_in_no_cluster_leaves_the_answer_to_the_seeds(cluster):
    with Redis("--cluster-enabled", "yes", "--cluster-port", "{spare}") as empty:
        async with lend(empty.spec(seeds=f"{HOST}:{cluster.nodes[0].port}")) as lent:
            assert await lent.holds(*await stock(lent))


async def test_another_cluster_at_the_address_of_a_former_node_is_not_believed(cluster):
    with Cluster(shards=1) as other:
        async with lend(cluster.nodes[0].spec()) as lent:
            router = lent.store._router
            router._topology.guides = [ServerAddress(HOST, other.nodes[0].port)]
            await router.topology(fresh=True)
            assert await lent.holds(*await stock(lent))
        assert other.tell(other.nodes[0], "DBSIZE") == 0


async def test_start_refuses_a_database_and_a_login_that_one_node_lacks(cluster):
    for node in cluster.nodes[:2]:
        cluster.tell(node, "ACL", "SETUSER", "partly", "on", ">hunter2", "~*", "+@all")
    place = f"{HOST}:{cluster.nodes[0].port}"
    for url, complaint in (f"{place}/1", "only database 0"), (f"partly:hunter2@{place}", "invalid"):
        with pytest.raises(ValueError, match=complaint):
            async with lend(StoreSpec(f"redis://{url}", PATIENT, {})):
                pass


async def test_the_capacity_is_that_of_all_shards_until_the_smallest_is_full(cluster):
    async def capacity(*limits, **options):
        for node, limit in zip(cluster.nodes, limits, strict=True):
            cluster.tell(node, "CONFIG", "SET", "maxmemory", f"{100 * limit}gb")
        async with lend(cluster.nodes[0].spec(**options)) as lent:
            return lent.store.capacity(LARGE)

    one = await capacity(1, 1, 1, namespace="{tag}")
    assert await capacity(1, 1, 1) == pytest.approx(3 * one, rel=0.01)
    assert await capacity(4, 1, 0) == pytest.approx(3 * one, rel=0.01)
    assert await capacity(0, 0, 0, max_bytes="300GiB") == pytest.approx(3 * one, rel=0.01)
    assert await capacity(0, 0, 0) > 1 << 40


@pytest.mark.parametrize(("kind", "fault"), [(Redis, "freeze"), (Valkey, "kill")])
async def test_a_shard_that_is_down_fails_its_calls_until_its_replica_takes_over(
    kind, fault, monkeypatch
):
    with Cluster(kind, shards=2, replicas=1) as cluster:
        primary, other, replica = cluster.nodes
        spec, theirs = primary.spec(namespace="n"), names_in(range(SLOTS // 2, SLOTS), 3)
        async with lend(spec) as lent:
            await lent.write(theirs, [b"theirs"] * 3)
            names, values = await stock(lent)
            keys = cluster.tell(primary, "DBSIZE")
            wait_for(lambda: cluster.tell(replica, "DBSIZE") == keys)
            getattr(primary, fault)()
            with monkeypatch.context() as patch:
                patch.setattr(lent.store._reads, "_timeout", 0.3)
                with pytest.raises(OSError, match=r"did not answer|ConnectionError"):
                    await lent.read(names, 100)
            assert await lent.holds(theirs, [b"theirs"] * 3)
            cluster.tell(replica, "CLUSTER", "FAILOVER", "TAKEOVER")
            wait_for(lambda: min(cluster.tell(other, "CLUSTER", "SLOTS"))[2][1] == replica.port)
            if fault == "freeze":  # only a call that is late can show that a node is frozen
                with monkeypatch.context() as patch:
                    patch.setattr(lent.store._reads, "_timeout", 0.3)
                    await asyncio.gather(lent.read(names, 100), return_exceptions=True)
            assert await lent.holds(names, values)
            assert await lent.holds(*await stock(lent))
            assert lent.is_untouched()
        async with lend(replace(spec, options={"seeds": f"{HOST}:{other.port}"})) as lent:
            assert await lent.holds(*await stock(lent))


async def test_every_node_is_reached_with_tls_and_a_login_however_it_is_announced(tmp_path):
    key, certificate = await asyncio.to_thread(certify, tmp_path, "DNS:localhost")
    flags = "--port 0 --tls-port {port} --tls-cluster yes --tls-auth-clients no --requirepass pw"
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate
    login = {"password": "pw", "ssl": True, "ssl_cert_reqs": "none", "ssl_check_hostname": False}
    hostname = "--cluster-announce-hostname", "localhost"
    with Cluster(Redis, *flags.split(), *files, *hostname, shards=2, **login) as cluster:
        port, trusting = cluster.nodes[0].port, {"ssl_ca_certs": str(certificate)}
        for endpoint, name in ("hostname", "localhost"), ("unknown-endpoint", ""), ("ip", ""):
            for node in cluster.nodes:
                cluster.tell(node, "CONFIG", "SET", "cluster-preferred-endpoint-type", endpoint)
                cluster.tell(node, "CONFIG", "SET", "cluster-announce-hostname", name)
            async with lend(StoreSpec(f"rediss://:pw@localhost:{port}", PATIENT, trusting)) as lent:
                assert await lent.holds(*await stock(lent)), endpoint
        async with lend(StoreSpec(f"rediss://:pw@{HOST}:{port}", PATIENT, trusting)) as lent:
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                await stock(lent)
