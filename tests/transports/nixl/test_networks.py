"""Transfers between two hosts that each have an interface which the other cannot reach."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.hosts import Neighbour, addresses, dead_end, own_host
from tests.support.remote import child_serving

pytestmark = pytest.mark.host_only

SHAPE = {"pages": 16, "page_tokens": 16, "heads": 2, "dim": 16}
FOUR, SIX = ["10.77.0.{}/24"], ["fd77::{}/64"]
OPEN = {"insecure": True, "peers": ["10.0.0.0/8", "fd00::/8", "127.0.0.0/8"]}


@pytest.fixture
async def pair():
    async def pair(more=(), **wires):
        """In `more` and in each wire's networks, {0} is the host's number and {1} the other's."""
        hosts = [await stack.enter_async_context(own_host()) for _ in range(2)]
        lines = [
            f"link add {each} type veth peer name {each} netns {hosts[1].pid}" for each in wires
        ]
        await hosts[0].call("ip", lines=lines)
        for number, host in enumerate(hosts, 1):
            lines = [
                *(line for name, networks in wires.items() for line in addresses(name, *networks)),
                *dead_end("admin0", "10.88.{}.1/24", "fd88:{}::1/64"),
                "route add default via 10.88.{}.254",
                "route add default via fd88:{}::254",
                *more,
            ]
            await host.call("ip", lines=[line.format(number, 3 - number) for line in lines])
        for host in hosts:
            await host.call("settle", admin0="up", **dict.fromkeys(wires, "up"))
        return hosts

    async with AsyncExitStack() as stack:
        yield pair


async def start(hosts, *listens, **options):
    """Replace each host's runtime. A new process would take far longer."""

    async def restart(host, listen):
        await host.call("stop")
        host.endpoint, _ = await host.call(
            "start", shape=SHAPE, path="tcp", listen=f"tcp://{listen}:5600", **OPEN, **options
        )

    await asyncio.gather(*(restart(*each) for each in zip(hosts, listens, strict=True)))


async def listening(hosts):
    return [await host.call("listening") for host in hosts]


async def hand_over(sender, receiver):
    ticket = sender.ticket("req")
    await sender.call("send", ticket=ticket)
    await receiver.call("receive", ticket=ticket, timeout=20)
    return await receiver.call("received")


async def test_bytes_move_where_listen_says_and_nothing_listens_elsewhere(pair):
    """On each wire, one IP version does not route."""
    hosts = await pair(eth0=["fd7{}::1/64", *FOUR], eth1=["10.7.{}.1/24", *SIX])
    for listens in ("10.77.0.1", "10.77.0.2"), ("[fd77::1]", "[fd77::2]"):
        await start(hosts, *listens)
        assert await hand_over(*hosts)
        assert await listening(hosts) == [{each.strip("[]")} for each in listens]


async def test_an_address_on_loopback_or_of_another_ip_version_uses_the_way_to_the_peer(pair):
    more = [
        "address add 10.99.0.{}/32 dev lo",
        "route add 10.99.0.{1} via 10.77.0.{1} src 10.99.0.{0} table 7",
        "rule add table 7",
    ]
    hosts = await pair(more, eth0=FOUR + SIX)
    await start(hosts, "10.99.0.1", "10.99.0.2")
    assert await hand_over(*hosts)
    assert await listening(hosts) == [{f"10.99.0.{n}", f"10.77.0.{n}", "127.0.0.1"} for n in (1, 2)]

    four, six = hosts
    await start(hosts, "10.77.0.1", "[fd77::2]")
    assert await hand_over(four, six)
    assert await six.call("listening") == {"fd77::2"}
    assert await hand_over(six, four)


async def test_a_node_and_a_pod_behind_another_of_its_interfaces_write_to_each_other(pair):
    node, pod = hosts = await pair(pods=["10.244.0.{}/24"])
    await node.call("ip", lines=dead_end("eth0", "10.77.0.1/24"))
    await node.call("settle", eth0="up")
    await pod.call("ip", lines=["route replace default via 10.244.0.1"])
    await start(hosts, "10.77.0.1", "10.244.0.2")
    assert await node.call("listening") == {"10.77.0.1"}
    for sender, receiver in (pod, node), (node, pod):
        assert await hand_over(sender, receiver)
        assert await listening(hosts) == [{"10.77.0.1", "10.244.0.1"}, {"10.244.0.2"}]

    options = {"transport_options": {"engine_config": "TLS=tcp,NET_DEVICES=^pods"}}
    await start([node], "10.77.0.1", **options)
    error = await pod.call("refusal", source=node.endpoint)
    assert "TCP on 10.77.0.1 and no RDMA here, and TCP on 10.244.0.2 and no RDMA at" in error
    assert await node.call("listening") == {"10.77.0.1"}


async def test_workers_on_different_interfaces_of_one_host_write_to_each_other():
    async with own_host() as one, child_serving(Neighbour, network=one.pid) as other:
        lines = [*dead_end("eth0", "10.77.0.1/24"), *dead_end("eth1", "10.78.0.1/24")]
        await one.call("ip", lines=lines)
        await one.call("settle", eth0="up", eth1="up")
        for listen in "10.78.0.1", "127.0.0.1":
            await start([one, other], "10.77.0.1", listen)
            assert await hand_over(one, other)
            assert await hand_over(other, one)
