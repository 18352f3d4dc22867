"""Transfers between two hosts that each have an interface which the other cannot reach."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.hosts import addresses, dead_end, own_host
from tests.support.remote import remote

pytestmark = pytest.mark.host_only

SHAPE = {"pages": 16, "page_tokens": 16, "heads": 2, "dim": 16}
FOUR, SIX = ["10.77.0.{}/24"], ["fd77::{}/64"]


@pytest.fixture
async def pair():
    async def pair(networks, listens, more=(), **options):
        """In `networks`, `listens` and `more`, {} stands for the host's number."""
        hosts = [await stack.enter_async_context(own_host()) for _ in listens]
        wire = f"link add name eth0 type veth peer name eth0 netns {hosts[1].pid}"
        await hosts[0].call("ip", lines=[wire])
        for number, host in enumerate(hosts, 1):
            lines = [
                *addresses("eth0", *networks),
                *dead_end("admin0", "10.88.{}.1/24", "fd88:{}::1/64"),
                "route add default via 10.88.{}.254",
                "route add default via fd88:{}::254",
                *more,
            ]
            await host.call("ip", lines=[line.format(number) for line in lines])
        await asyncio.gather(*map(start, hosts, (1, 2), listens, [options] * 2))
        return hosts

    async def start(host, number, listen, options):
        await host.call("settle", eth0="up", admin0="up")
        listen = f"tcp://{listen.format(number)}:5600"
        peers = ["10.0.0.0/8", "fd00::/8"]
        host.endpoint, _ = await host.call(
            "start", shape=SHAPE, path="tcp", listen=listen, insecure=True, peers=peers, **options
        )

    async with AsyncExitStack() as stack:
        yield pair


async def hand_over(sender, receiver):
    ticket = sender.ticket("req")
    await sender.call("send", ticket=ticket)
    await receiver.call("receive", ticket=ticket, timeout=20)
    return await receiver.call("received")


@pytest.mark.parametrize(
    ("networks", "listen", "expected"),
    [
        pytest.param(["fd7{}::1/64", *FOUR], "10.77.0.{}", "10.77.0.{}", id="IPv6 does not route"),
        pytest.param(["10.7.{}.1/24", *SIX], "[fd77::{}]", "fd77::{}", id="IPv4 does not route"),
    ],
)
async def test_bytes_move_where_listen_says_and_nothing_listens_elsewhere(
    pair, networks, listen, expected
):
    hosts = await pair(networks, [listen] * 2)
    assert await hand_over(*hosts)
    for number, host in enumerate(hosts, 1):
        assert await host.call("listening") == {expected.format(number)}


async def test_an_address_on_loopback_that_is_routed_to_the_host_works(pair):
    more = ["address add 10.99.0.{}/32 dev lo", "route add 10.99.0.0/24 dev eth0"]
    assert await hand_over(*await pair(FOUR, ["10.99.0.{}"] * 2, more))


async def test_peers_that_listen_on_different_ip_versions_write_to_each_other(pair):
    four, six = await pair(FOUR + SIX, ["10.77.0.{}", "[fd77::{}]"])
    assert await hand_over(four, six)
    assert await six.call("listening") == {"fd77::2"}
    assert await hand_over(six, four)


async def test_peers_that_ucx_cannot_join_are_told_both_addresses(pair):
    options = {"transport_options": {"engine_config": "TLS=tcp,NET_DEVICES=admin0"}}
    hosts = await pair(FOUR, ["10.77.0.{}"] * 2, ["route del default"], **options)
    error = await hosts[1].call("refusal", source=hosts[0].endpoint)
    assert "TCP on 10.88.1.1 and no RDMA here, and TCP on 10.88.2.1 and no RDMA at" in error


async def test_a_sender_that_listens_on_a_link_writes_to_a_receiver_on_its_loopback():
    async with own_host() as sender:
        await sender.call("ip", lines=dead_end("eth0", "10.77.0.1/24"))
        await sender.call("settle", eth0="up")
        options = {"insecure": True, "peers": ["10.77.0.0/24", "127.0.0.0/8"]}
        sender.endpoint, _ = await sender.call(
            "start", shape=SHAPE, path="tcp", listen="tcp://10.77.0.1:5600", **options
        )
        async with remote("tcp", SHAPE, network=sender.pid, **options) as receiver:
            assert await hand_over(sender, receiver)
