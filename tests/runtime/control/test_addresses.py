"""IPv6 in every spelling, and names with several addresses of which only one answers."""

import asyncio
import socket
from contextlib import closing

import pytest

import akv
from akv.cli.calls import calling
from akv.cli.main import main
from akv.protocol import operator
from akv.runtime.control import context
from akv.runtime.peers import data_sockets
from akv.ticket import Endpoint
from akv.trust import TrustedPeers
from tests.support.alone import hand_over, run_alone, workers
from tests.support.caches import SCOPE, Kv
from tests.support.forks import preload
from tests.support.workers import fails

preload(__name__)

# Packets to 192.0.2.2 and 2001:db8::2 leave by a link of the child's own, and nobody takes them.
SILENT_NEIGHBOURS = [
    "link add name near type veth peer name far",
    "address add 192.0.2.1/24 dev near",
    "address add 2001:db8::1/64 dev near nodad",
    "link set dev near up",
    "link set dev far up",
    "neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev near",
    "neighbour add 2001:db8::2 lladdr 02:00:00:00:00:02 dev near",
]
NAMES = {
    "six": ["::1"],
    "both": ["::1", "127.0.0.1"],
    "silent-four": ["192.0.2.2", "::1"],
    "silent-six": ["2001:db8::2", "127.0.0.1"],
    "fours": ["192.0.2.2", "127.0.0.1", "127.0.0.2", "127.0.0.3"],
    "sixes": ["::1", "2001:db8::2", "2001:db8::1"],
}
HOSTS = "\n".join(f"{address} {name}" for name, some in NAMES.items() for address in some)
OPEN = {"peers": ["*"], "insecure": True}


def alone(scenario, *arguments):
    return run_alone(scenario, *arguments, hosts=HOSTS, commands=SILENT_NEIGHBOURS)


def by_name(name, worker):
    return f"tcp://{name}:{Endpoint.parse(worker.runtime.address).port}"


@pytest.mark.parametrize(
    ("spelt", "address"),
    [
        ("tcp://fd00::5:5600", "tcp://[fd00::5]:5600"),
        ("tcp://FD00:0:0:0:0:0:0:05:5600#ab", "tcp://[fd00::5]:5600"),
        ("tcp://[fd00:0::5]:5600", "tcp://[fd00::5]:5600"),
        ("tcp://:::5600", "tcp://[::]:5600"),
        ("tcp://[::ffff:10.0.0.5]:5600", "tcp://10.0.0.5:5600"),
        ("tcp://::ffff:a00:5:5600", "tcp://10.0.0.5:5600"),
    ],
)
def test_an_address_has_one_spelling(spelt, address):
    assert Endpoint.parse(spelt).address == address


@pytest.mark.parametrize(
    "host_and_port", ["::1", "fd00::5", "1:2:3:4:5:6:7:8", "[::1:5", "::1]:5", "[:::]:5", "[::1]"]
)
def test_an_ipv6_address_with_no_port_or_half_its_brackets_is_refused(host_and_port):
    with pytest.raises(akv.AddressError, match=r"tcp://\[::1\]:5600"):
        Endpoint.parse(f"tcp://{host_and_port}")


@pytest.mark.parametrize(
    ("peer", "inside", "outside"),
    [
        ("FD00:0::5", "fd00::5:1 [fd00::0:5]:1", "[fd00::5:1]:1"),
        ("tcp://fd00::5:56", "[fd00::5]:56", "[fd00::5]:57"),
        ("[fd00::]/64", "[fd00::9]:1", "[fd01::9]:1"),
        ("10.0.0.0/24", "[::ffff:10.0.0.5]:1", "[::ffff:10.0.1.5]:1 [::10.0.0.5]:1"),
        ("::ffff:10.0.0.0/120", "10.0.0.5:1", "10.0.1.5:1"),
        ("::ffff:10.0.0.5", "10.0.0.5:1 [::ffff:a00:5]:1", "10.0.0.6:1"),
    ],
)
def test_peers_match_an_address_however_it_is_spelt(peer, inside, outside):
    addresses = inside.split() + outside.split()
    trusted = [a for a in addresses if TrustedPeers([peer]).trusts(Endpoint.parse(f"tcp://{a}"))]
    assert trusted == inside.split()


@pytest.mark.parametrize(("listen", "advertise"), [("0::0", None), ("::1", "::"), ("h", "0.0.0.0")])
def test_an_address_that_means_every_interface_is_never_advertised(listen, advertise):
    with pytest.raises(akv.AddressError, match="peers cannot dial"):
        akv.Runtime(Kv().cache, SCOPE, listen=f"tcp://{listen}:0", advertise=advertise, **OPEN)


async def one_address_of_a_name_answers():
    context._CONNECT_MS, data_sockets._CONNECT_TIMEOUT = 600_000, 600  # nothing waits these out

    async def served(name, host):
        options = {"listen": f"tcp://{host}:0", "advertise": name, **OPEN}
        prefill, decode = await start(**options), await start(**options)
        await hand_over(prefill, decode)
        with calling(by_name(name, prefill).removeprefix("tcp://"), None) as caller:
            answer = await caller.ask(operator.encode(operator.OperatorRequest()), 60)
        assert operator.decode_reply(answer).status.endpoint == prefill.runtime.endpoint

    async with workers() as start:
        cases = [(name, host) for name, some in NAMES.items() for host in some]
        await asyncio.gather(
            *(served(*c) for c in cases if c[1] not in ("192.0.2.2", "2001:db8::2"))
        )


def test_a_name_reaches_a_worker_that_listens_on_any_one_of_its_addresses():
    alone(one_address_of_a_name_answers)


async def every_way_to_listen():
    async with workers() as start:
        decode = await start(listen="tcp://::1:0", **OPEN)
        for host, advertise, advertised, also in [
            ("six", None, "[::1]", []),
            ("silent-four", None, "[::1]", []),  # the IPv4 address is not this machine's
            ("both", None, "127.0.0.1", []),
            ("::ffff:127.0.0.1", None, "127.0.0.1", []),
            ("::", "2001:DB8:0::1", "[2001:db8::1]", ["127.0.0.1", "::1"]),
            ("[::]", "127.0.0.1", "127.0.0.1", ["::1"]),
            ("0.0.0.0", "2001:db8::1", "[2001:db8::1]", ["127.0.0.1"]),
            ("0.0.0.0", "six", "six", ["127.0.0.1"]),
        ]:
            worker = await start(listen=f"tcp://{host}:0", advertise=advertise, **OPEN)
            assert worker.runtime.address == by_name(advertised, worker)
            await hand_over(decode, worker)
            for name in advertised, *also:
                await hand_over(worker, decode, by_name(name, worker))

        worker = await start(listen="tcp://0.0.0.0:0", advertise="both", **OPEN)
        with socket.socket(socket.AF_INET6) as probe:  # IPv6 was not asked for, nor needed
            assert probe.connect_ex(("::1", Endpoint.parse(worker.runtime.address).port))
        for arguments in ["status"], ["confirm-dead", "0" * 16, "--yes"]:
            arguments.insert(1, by_name("::1", decode).removeprefix("tcp://"))
            assert await asyncio.to_thread(main, arguments) == 0


def test_a_worker_listens_on_either_family_or_both():
    alone(every_way_to_listen)


async def a_stranger_has_the_first_address(key):
    async with workers() as start:
        prefill = await start(listen="tcp://[::1]:5600", key=key, peers=["*"])
        decode = await start(key=key, peers=["*"])
        with socket.create_server(("127.0.0.1", 5600)):  # it never says a word
            await hand_over(prefill, decode, "tcp://both:5600")
        await start(listen="tcp://127.0.0.1:5600")  # it has no key
        await hand_over(prefill, await start(key=key, peers=["*"]), "tcp://both:5600")

        # The data port likewise.
        listener = await data_sockets.DataListener.on_network("::1", 5601)
        with closing(listener), socket.create_server(("127.0.0.1", 5601)):
            invitation, _ = listener.invite(socket.socket.close)
            (await data_sockets.dial("both", invitation)).close()

        public = repr(akv.runtime.control.keys.Keys(key, TrustedPeers()).own[0])
        akv.runtime.control.keys.generate(other := key.with_name("other"))
        stranger = await start(key=other, peers={"*": public})
        refused = stranger.runtime.connect("tcp://silent-four:5600")
        await fails(akv.UntrustedPeerError, refused, "does not accept")


async def impatiently(scenario, *arguments):
    context._CONNECT_MS = 300
    await scenario(*arguments)


def test_a_stranger_or_silence_at_one_address_hides_neither_a_source_nor_its_refusal(key):
    alone(impatiently, a_stranger_has_the_first_address, key("fleet")[0])


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_the_serving_example_listens_on_ipv6(host):
    from examples.serving.__main__ import listen, url_of

    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 loopback")
    with listen(host, 0) as listener:
        assert url_of(listener) == f"http://[::1]:{listener.getsockname()[1]}"
