"""Who gets in: addresses, keys and the registry."""

import asyncio
import json
import re
import socket
import threading

import pytest

import akv
from akv.cli.main import main
from akv.runtime.control import keys
from akv.ticket import Endpoint
from akv.trust import TrustedPeers
from tests.support.caches import SCOPE, Kv
from tests.support.tap import Tap
from tests.support.workers import fails, free_address, round_trip, until


async def is_served(prefill, decode):
    ticket = prefill.ticket()
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    return decode.holds(ticket)


def test_beyond_loopback_needs_a_key_or_an_explicit_choice(key):
    def build(**options):
        return akv.Runtime(Kv().cache, SCOPE, **options)

    (path, public), wide = key("a"), {"listen": "tcp://0.0.0.0:0", "advertise": "node"}
    for options, cause in [
        (wide, "listening on tcp://0.0.0.0:0 needs key=.*insecure=True"),
        ({"listen": "tcp://node:1"}, "needs key="),
        ({"peers": ["192.0.2.0/24"]}, "beyond loopback needs key="),
        (wide | {"insecure": "false"}, "insecure must be a bool"),
        ({"key": path, "insecure": True}, "contradict"),
        ({"peers": {"localhost": public}}, "needs a key= of its own"),
        ({"key": path, "peers": {"localhost": path.read_text()}}, "not a public key"),
        ({"key": path, "peers": [public]}, "lists a key as a host"),
        ({"transport_options": {"engine_config": "NET_DEVICES=all"}}, "listens on loopback"),
        ({"key": path.read_text()}, "must be the path"),
        ({"key": path.with_name("absent")}, "No such file"),
        ({"peers": "127.0.0.1"}, "must be a list or a mapping"),
        ({"peers": ["10.0.*"]}, "malformed peer '10.0.*'"),
        ({"peers": ["node:5600"]}, "malformed peer"),
        ({"peers": ["127.0.0.256"]}, "malformed peer"),
    ]:
        with pytest.raises(akv.ConfigError, match=cause) as caught:
            build(**options)
        assert path.read_text()[11:-1] not in str(caught.value)
    build(**wide, key=path), build(**wide, insecure=True)


@pytest.mark.parametrize(
    ("peer", "inside", "outside"),
    [
        ("192.0.2.0/24", "192.0.2.9:1", "192.0.3.9:1 192.0.2.9.example:1 0xc0000209:1 [::1]:1"),
        ("tcp://Node:56", "node:56 NODE:56", "node:57 node.example:56"),
        ("*.pool.test", "a.pool.test:1", "pool.test:1 apool.test:1 a.pool.test.example:1"),
        ("[::1]", "[::1]:1 [0::1]:2", "127.0.0.1:1"),
        ("*", "a:1 192.0.2.1:2 [::2]:3", ""),
    ],
)
def test_the_registry_matches_addresses_as_written(peer, inside, outside):
    addresses = inside.split() + outside.split()
    trusted = [a for a in addresses if TrustedPeers([peer]).trusts(Endpoint.parse(f"tcp://{a}"))]
    assert trusted == inside.split()


async def test_an_address_outside_the_registry_is_never_dialled(start, prefill):
    decode = await start(peers=[prefill.runtime.address])
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        stray = f"tcp://127.0.0.1:{bystander.getsockname()[1]}"
        ticket = akv.Ticket("req", source=[prefill.runtime.endpoint, stray], tokens=20)
        runtime = decode.runtime
        for call in (
            decode.receive,
            runtime.expect,
            runtime.decline,
            lambda _: runtime.connect(stray),
        ):
            with pytest.raises(akv.UntrustedPeerError, match=f"{stray}.*peers="):
                call(ticket)
        assert await is_served(prefill, decode)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


async def test_a_receiver_outside_the_registry_is_refused_before_any_metadata(start, decode, gate):
    prefill, tap = await start(peers=["127.0.0.2"]), Tap(decode)
    await fails(akv.UntrustedPeerError, decode.receive(prefill.ticket()), "sender's peers=")
    assert not tap.let_pass(akv.protocol.messages.ConnectMessage)


async def test_workers_that_share_a_key_are_served(start, key, path):
    prefill, decode = [await start(key=key("fleet")[0], path=path) for _ in range(2)]
    assert await is_served(prefill, decode)


async def test_workers_that_list_each_others_keys_are_served(start, key):
    (a, public_a), (b, public_b) = key("a"), key("b")
    prefill = await start(key=a, peers={"127.0.0.1": public_b})
    decode = await start(key=str(b), peers={prefill.runtime.address: public_a, "*": public_b})
    assert await is_served(prefill, decode)


@pytest.mark.parametrize(
    ("sender", "receiver", "expected", "cause"),
    [
        ("a", "b", "a", "does not accept this runtime's key"),
        ("a", "b", "b", "its key is not the one"),
        ("a", None, None, "has a key"),
        (None, "b", "b", "has a key|its key is not the one"),
    ],
)
async def test_keys_that_do_not_match_are_reported_and_nothing_is_said(
    start, key, caplog, sender, receiver, expected, cause
):
    prefill = await start(key=sender and key(sender)[0])
    peers = expected and {"127.0.0.1": key(expected)[1]}
    stranger, answers = await start(key=receiver and key(receiver)[0], peers=peers), Tap(prefill)
    receive = stranger.receive(prefill.ticket(), timeout=None)
    # A source that only hangs up may be a proxy's, and not up yet.
    await until(lambda: receive.done() or re.search(cause, caplog.text))
    if receive.done() or "does not accept" in cause:
        await fails(akv.UntrustedPeerError, receive, cause)
    assert answers.passed == []
    assert await is_served(prefill, await start(key=sender and key(sender)[0]))


async def test_a_proxy_that_hangs_up_until_its_source_starts_is_waited_for(start, decode, caplog):
    address = free_address()
    proxy = await asyncio.start_server(lambda _, w: w.close(), *Endpoint.parse(address)[:2])
    receive = decode.receive(ticket := akv.Ticket("req", source=address, tokens=20))
    await until(lambda: "hangs up on the handshake" in caplog.text)
    proxy.close()
    await asyncio.gather((await start(listen=address)).send(ticket), receive)


async def test_a_stalled_name_holds_up_no_other_peer_and_is_followed_when_it_moves(
    start, prefill, monkeypatch
):
    look_up, answer, hosts = socket.getaddrinfo, threading.Event(), ["127.0.0.2", "127.0.0.1"]

    def name_server(host, *arguments, flags=0, **options):
        if host == "prefill.test" and not flags:
            answer.wait()
            host = hosts.pop(0) if hosts[1:] else hosts[0]
        return look_up(host, *arguments, flags=socket.AI_NUMERICHOST, **options)

    decode = await start(peers=["*.test", "127.0.0.1"], insecure=True)
    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    named = decode.runtime.connect(prefill.runtime.endpoint.replace("127.0.0.1", "prefill.test"))
    assert await is_served(prefill, decode)
    assert not named.done()
    answer.set()
    await named


async def test_with_keys_a_relay_sees_no_request_and_no_metadata(pair, key):
    async def overhear(**options):
        (prefill, decode), heard = await pair("tcp", **options), bytearray()

        async def pipe(reader, writer):
            while data := await reader.read(65536):
                heard.extend(data)
                writer.write(data)
            writer.close()

        async def relay(reader, writer):
            host, port, *_ = Endpoint.parse(prefill.runtime.address)
            onward = await asyncio.open_connection(host, port)
            await asyncio.gather(pipe(reader, onward[1]), pipe(onward[0], writer))

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
            source = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            ticket = akv.Ticket("a private request", source=source, tokens=20)
            await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
            await decode.runtime.drain()
        agent = f"akv-{decode.runtime.endpoint.partition('#')[2]}"
        return b"a private request" in heard, agent.encode() in heard

    assert await overhear() == (True, True)
    assert await overhear(key=key("fleet")[0]) == (False, False)


async def test_a_source_that_restarts_with_the_right_key_is_served(start, key):
    decode, wrong = await start(key=key("a")[0]), await start(listen=free_address())
    await fails(akv.UntrustedPeerError, decode.runtime.connect(wrong.runtime.address))
    await wrong.runtime.__aexit__(None, None, None)
    await round_trip(decode, await start(key=key("a")[0], listen=wrong.runtime.address))


def test_keygen_writes_a_private_file_once(tmp_path, capsys):
    path = tmp_path / "a key"
    assert main(["keygen", str(path)]) == 0
    public, secret = capsys.readouterr().out.strip(), path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600

    assert main(["keygen", str(path)]) == 2
    assert "exists" in capsys.readouterr().err
    assert main(["keygen", str(tmp_path / "no folder" / "key")]) == 2
    assert main(["keygen", "--public", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["public_key"] == public
    assert path.read_text() == secret


def test_a_key_file_is_read_as_editors_save_it_or_says_why_not(key):
    path, public = key("a")
    line = path.read_text().strip()
    for data in line.encode(), f"\ufeff{line} \r\n\r\n".encode():
        path.write_bytes(data)
        assert repr(keys.Keys(path, TrustedPeers()).own[0]) == public
    for data, cause in [
        (line.encode("utf-16"), "not UTF-8"),
        (line[:-1].encode(), "something else"),
        (b"", "something else"),
        (public.encode(), "has a public key"),
    ]:
        path.write_bytes(data)
        with pytest.raises(akv.ConfigError, match=cause):
            keys.Keys(path, TrustedPeers())
