"""Which devices an agent gets, as `ss` shows them, and which changes make it outdated."""

import pytest

from tests.support.hosts import addresses, dead_end, own_host

LINKS = [
    *dead_end("eth0", "10.1.0.1/24", "10.1.0.2/24", "fd01::1/64"),
    "address add 10.1.0.3/24 dev eth0 label eth0:1",
    *dead_end("eth1", "169.254.7.7/16", "10.2.0.1/24"),
    *dead_end("only6", "fd03::1/64"),
    *dead_end("local", "169.254.8.8/16"),
    *dead_end("port"),
    "link add name br0 type bridge",
    "link set port master br0",
    *addresses("br0", "10.4.0.1/24"),
    "link add link eth1 name stacked type macvlan",  # on top of another, as a VLAN or a bond is
    *addresses("stacked", "10.5.0.1/24"),
    "link add name nowhere type ifb",  # it has the flags of a dummy device, which some kernels lack
    *addresses("nowhere", "10.6.0.1/32"),
    "address add 10.7.0.1/32 dev lo",
    "address add fd07::1/128 dev lo",
    "route add default via 10.2.0.254",
    "route add 10.7.0.0/16 via 10.1.0.254",
    "route add default via fd03::254",
]
UP = dict.fromkeys(["eth0", "eth1", "only6", "local", "br0", "stacked"], "up")
NAMES = """
127.0.0.1 localhost
127.0.1.1 itself
10.1.0.1 four both
fd01::1 six both
203.0.113.9 public
"""
# `listen`, `advertise`, and the one address on which UCX then listens.
PLACES = [
    ("10.1.0.1", None, "10.1.0.1"),
    ("10.1.0.2", None, "10.1.0.1"),  # UCX takes an interface's first address
    ("10.1.0.3", None, "10.1.0.1"),
    ("10.2.0.1", None, "10.2.0.1"),
    ("10.4.0.1", None, "10.4.0.1"),
    ("10.5.0.1", None, "10.5.0.1"),
    ("10.6.0.1", None, "127.0.0.1"),  # no link has these, and no peer has shown the way yet
    ("10.7.0.1", None, "127.0.0.1"),
    ("0.0.0.0", "10.7.0.1", "127.0.0.1"),
    ("0.0.0.0", "10.7.0.9", "10.1.0.1"),
    ("10.1.0.1", "public", "10.1.0.1"),
    ("fd01::1", None, "fd01::1"),
    ("fd03::1", None, "fd03::1"),
    ("four", None, "10.1.0.1"),
    ("six", None, "fd01::1"),
    ("both", None, "10.1.0.1"),
    ("itself", None, "127.0.0.1"),
    ("127.0.0.2", None, "127.0.0.1"),
    ("::1", None, "127.0.0.1"),
    ("0.0.0.0", "10.1.0.1", "10.1.0.1"),
    ("0.0.0.0", "four", "10.1.0.1"),
    ("0.0.0.0", "six", "fd01::1"),
    ("0.0.0.0", "public", "10.2.0.1"),
    ("0.0.0.0", "itself", "10.2.0.1"),
    ("0.0.0.0", "unknown", "10.2.0.1"),
    ("0.0.0.0", "localhost", "127.0.0.1"),
    ("::", "fd01::1", "fd01::1"),
    ("::", "10.1.0.1", "10.1.0.1"),
    ("::", "2001:db8::9", "fd03::1"),
]


@pytest.fixture
async def host(request):
    async with own_host(fresh=getattr(request, "param", None) == "fresh") as host:
        await host.call("ip", lines=LINKS)
        await host.call("replace", path="/etc/hosts", text=NAMES)
        await host.call("settle", **UP)
        yield host


async def test_tcp_listens_on_one_interface_which_listen_or_advertise_names(host):
    found = [
        (listen, advertise, *await host.call("open", host=listen, advertise=advertise))
        for listen, advertise, _ in PLACES
    ]
    assert found == PLACES
    assert "local, which has only link-local" in await host.call("open", host="169.254.8.8")


async def test_a_name_is_resolved_until_it_is_known_and_then_never_again(host):
    assert await host.call("open", host="0.0.0.0", advertise="pod") == {"10.2.0.1"}
    for names in "10.1.0.1 pod", "":
        await host.call("replace", path="/etc/hosts", text=names)
        assert await host.call("rotate") == {"10.1.0.1"}


async def test_loopback_never_takes_another_address_of_its_device(host):
    await host.call(
        "ip", lines=["address flush dev lo to 127.0.0.0/8", "address del 10.7.0.1/32 dev lo"]
    )
    assert "would have TCP on fd07::1" in await host.call("open", host="::1")
    await host.call("ip", lines=["address del fd07::1/128 dev lo"])
    assert await host.call("open", host="::1") == {"::1"}


async def test_interfaces_that_the_user_names_are_kept(host):
    for devices, expected in [
        ("eth1", {"10.2.0.1"}),
        ("eth0,br0", {"10.1.0.1", "10.4.0.1"}),
        ("eth[0-1]", {"10.1.0.1", "10.2.0.1"}),
        ("eth1,only6", {"10.2.0.1", "fd03::1"}),
        ("all", {"10.1.0.1"}),
        ("^eth1,br0", {"10.1.0.1"}),
        ("^eth0,stacked,only6", {"10.2.0.1"}),
    ]:
        config = f"NET_DEVICES={devices},TLS=tcp"
        assert await host.call("open", host="10.1.0.1", engine_config=config) == expected
        await host.call("setenv", UCX_NET_DEVICES=devices)
        assert await host.call("open", host="10.1.0.1") == expected
        await host.call("setenv", UCX_NET_DEVICES=None)
    config = "TCP_AF_PRIO=inet6"
    assert await host.call("open", host="10.1.0.1", engine_config=config) == {"fd01::1"}


@pytest.mark.parametrize("host", ["fresh"], indirect=True)  # UCX reads that file as it loads
async def test_those_of_ucx_conf_are_kept_too_but_never_on_loopback(host, tmp_path):
    (tmp_path / "ucx.conf").write_text("UCX_NET_DEVICES=eth1,stacked\n")
    await host.call("setenv", UCX_CONFIG_DIR=str(tmp_path))
    assert await host.call("open", host="10.1.0.1") == {"10.2.0.1", "10.5.0.1"}
    assert await host.call("open", host="127.0.0.1") == {"127.0.0.1"}


async def test_a_sys_of_another_namespace_says_nothing_about_our_interfaces(host):
    # There, eth0 is a dummy device that is down, eth1 is a bridge, and br0 is missing.
    await host.call("borrow_sysfs", lines=["link add eth0 type ifb", "link add eth1 type bridge"])
    assert await host.call("open", host="10.1.0.1") == {"10.1.0.1"}
    config = "NET_DEVICES=^eth0,only6"
    assert await host.call("open", host="10.1.0.1", engine_config=config) == {"10.2.0.1"}
    assert "br0, which is not in /sys/class/net" in await host.call("open", host="10.4.0.1")


async def test_only_a_change_to_its_own_link_makes_an_agent_outdated(host):
    await host.call("open", host="10.1.0.1", engine_config="TLS=tcp")
    elsewhere = [*dead_end("pod", "10.9.0.1/24"), "link set eth1-end down", "link del only6"]
    await host.call("ip", lines=[*elsewhere, "address add 10.1.0.9/24 dev eth0"])
    assert not await host.call("outdated")

    await host.call("ip", lines=["link set eth0-end down"])
    await host.call("settle", eth0="lowerlayerdown")
    assert not await host.call("outdated")  # a new one would do no better
    assert await host.call("rotate") == {"127.0.0.1"}  # memory must still come back
    assert not await host.call("outdated")

    await host.call("ip", lines=["link set eth0-end up"])
    await host.call("settle", eth0="up")
    assert await host.call("outdated")
    assert await host.call("rotate") == {"10.1.0.1"}
    assert not await host.call("outdated")


@pytest.fixture
def rdma(sysfs):
    """Return a function that sets a port's state."""
    port = sysfs.port
    port(0, 1), port(0, 2), port(1, 1, "1: DOWN"), port(1, 2), port(2, 1, given=False)
    return port


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", ["lo", "mlx5_0:1", "mlx5_0:2", "mlx5_1:2"]),
        ("NET_DEVICES=^mlx5_0", ["lo", "mlx5_1:2"]),
        ("NET_DEVICES=^mlx5_[0-1]:2", ["lo", "mlx5_0:1"]),
        ("NET_DEVICES=lo,mlx5_1:2,mlx5_0:2", ["lo", "mlx5_1:2", "mlx5_0:2"]),
        ("TLS=tcp", ["lo"]),
    ],
)
def test_every_rdma_port_that_can_be_used_is_kept(rdma, opened, config, expected):
    assert opened(config)[1] == expected


def test_loopback_has_no_rdma(rdma, opened):
    assert opened(loopback=True)[1] == ["lo"]


def test_a_host_with_more_ports_than_ucx_takes_still_starts(rdma, opened):
    for card in range(3, 70):
        rdma(card, 1)
    assert len(opened()[1]) == 64


def test_only_an_rdma_port_that_it_may_use_makes_an_agent_outdated(rdma, opened):
    (every, _), (some, _) = opened(), opened("NET_DEVICES=lo,mlx5_0")
    rdma(1, 1)
    assert (every.outdated(), some.outdated()) == (True, False)
    rdma(0, 2, "1: DOWN")
    assert some.outdated()
