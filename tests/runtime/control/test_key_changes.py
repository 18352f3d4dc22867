"""Changing keys in three steps, while requests flow."""

import asyncio
import json
import os
import threading
from contextlib import asynccontextmanager
from itertools import count

import pytest
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

import akv
from akv.cli.main import main
from akv.protocol import operator
from akv.runtime.control import connection as dealer
from akv.runtime.control import keyring, keys
from akv.runtime.control.keys import Key, Keys
from akv.trust import TrustedPeers
from tests.support.alone import hand_over, workers
from tests.support.workers import fails, pause, until

OLD, NEW = Key.new(), Key.new()
STEPS = [OLD], [OLD, NEW], [NEW, OLD], [NEW]
ASK = operator.encode(operator.OperatorRequest())


def secret_lines(some):
    return "".join(f"akv-secret-{key.secret.hex()}\n" for key in some)


def public_lines(some):
    return "".join(f"{key}\n" for key in some)


class Mount:
    """A file of a Kubernetes secret: a link through `..data`, which is swapped for a change."""

    names = count()

    def __init__(self, parent, text):
        self.folder = parent / f"mount{next(self.names)}"
        self.folder.mkdir()
        self.path = self.folder / "key"
        self.path.symlink_to("..data/key")
        self.write(text)

    def write(self, text):
        (version := self.folder / f"..{next(self.names)}").mkdir()
        if text is not None:
            (version / "key").write_text(text)
        (self.folder / "..next").symlink_to(version.name)
        os.replace(self.folder / "..next", self.folder / "..data")


@pytest.fixture
def mount(tmp_path):
    return lambda text: Mount(tmp_path, text)


@pytest.fixture
async def start(monkeypatch):
    monkeypatch.setattr(keyring, "_READ_EVERY", 0.02)
    monkeypatch.setattr(dealer, "_PAUSE", 0.01)
    monkeypatch.setattr("akv.protocol.reliable.RESEND_AFTER", 0.05)
    async with workers() as start:
        yield start


def keyring_of(worker):
    return worker.runtime._lifetime.peers._sockets._keyring


async def swap(worker, file, text):
    """Return once a worker that has connections goes by the new file."""
    before = keyring_of(worker).keys
    file.write(text)
    await until(lambda: keyring_of(worker).keys is not before)


@asynccontextmanager
async def traffic(a, b):
    """Requests go each way in turn. Yield a function that waits for two more of each."""
    done, over = [], False

    async def serve():
        while not over:
            done.extend([await hand_over(a, b), await hand_over(b, a)])
            await asyncio.sleep(0.005)

    async def flowing():
        goal = len(done) + 4
        await until(lambda: len(done) >= goal)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(serve())
        await flowing()
        yield flowing
        over = True


@asynccontextmanager
async def caller(worker, own, source):
    """A bare connection, which never changes its keys. Yield it, and its monitor."""
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        (socket.curve_publickey, socket.curve_secretkey), socket.linger = own, 0
        socket.curve_serverkey = source.public
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        with socket.get_monitor_socket(events) as monitor:
            socket.connect(worker.runtime.address)
            await socket.send(ASK)
            try:
                yield socket, monitor
            finally:
                socket.disable_monitor()


async def status(worker, *options):
    return await asyncio.to_thread(main, ["status", worker.runtime.address, *map(str, options)])


async def test_a_fleet_changes_its_key_while_it_serves(start, mount):
    files = [mount(secret_lines([OLD])) for _ in range(2)]
    fleet = [await start(key=file.path, operators=[file.path]) for file in files]
    console_key = mount(secret_lines([OLD]))
    async with traffic(*fleet) as flowing:
        for step in STEPS[1:]:
            for worker, file in zip(fleet, files, strict=True):
                assert await status(worker, "--key", console_key.path) == 0
                await swap(worker, file, secret_lines(step))
                await flowing()
                assert await status(worker, "--key", console_key.path) == 0
            console_key.write(secret_lines(step))
    outsider = await start(key=mount(secret_lines([OLD])).path, peers={"*": str(NEW)})
    await fails(akv.UntrustedPeerError, outsider.runtime.connect(fleet[0].runtime.address))


async def test_workers_that_restart_at_different_steps_serve_each_other(start, mount):
    """Any two that have a key in common do, even if a step was not waited for."""
    fleet = [await start(key=mount(secret_lines(step)).path) for step in STEPS]
    for a, b in (0, 1), (1, 2), (2, 3):
        await hand_over(fleet[a], fleet[b])
        await hand_over(fleet[b], fleet[a])
    await hand_over(fleet[0], fleet[2])  # the receiver's second key gets it in
    await hand_over(fleet[3], fleet[1])


async def test_one_worker_changes_a_key_of_its_own(start, mount):
    other = Key.new()
    own, listed = mount(secret_lines([OLD])), mount(public_lines([OLD]))
    changing = await start(key=own.path, peers={"*": str(other)})
    steady = await start(key=mount(secret_lines([other])).path, peers={"*": str(listed.path)})
    async with traffic(changing, steady) as flowing:
        for step in STEPS[1:]:
            for change in (steady, listed, public_lines(step)), (changing, own, secret_lines(step)):
                await swap(*change)
                await flowing()
    async with caller(steady, OLD, other) as (_, monitor):
        event = parse_monitor_message(await monitor.recv_multipart())["event"]
        assert event == zmq.EVENT_HANDSHAKE_FAILED_AUTH


async def test_an_entry_of_peers_may_list_several_keys(start, mount):
    prefill = await start(key=mount(secret_lines([NEW])).path, peers={"*": str(OLD)})
    decode = await start(key=mount(secret_lines([OLD])).path, peers={"*": [str(OLD), str(NEW)]})
    await hand_over(prefill, decode)


@pytest.mark.parametrize("role", ["peer", "operator"])
async def test_a_silent_caller_is_dropped_with_its_key(start, mount, role):
    own, listed = Key.new(), mount(public_lines([OLD, NEW]))
    options = {"peers": {"*": listed.path}} if role == "peer" else {"operators": [listed.path]}
    worker = await start(key=mount(secret_lines([own])).path, **options)
    async with caller(worker, OLD, own) as (socket, monitor):
        await socket.recv()
        await swap(worker, listed, public_lines([NEW, OLD, Key.new()]))
        assert not await monitor.poll(100), "accepting a key drops nobody"
        listed.write(public_lines([NEW]))
        await monitor.recv_multipart()


async def test_a_source_is_left_when_its_key_is_no_longer_accepted(start, mount):
    listed = mount(public_lines([OLD, NEW]))
    prefill = await start(key=mount(secret_lines([OLD])).path, peers={"*": str(NEW)})
    decode = await start(key=mount(secret_lines([NEW])).path, peers={"*": listed.path})
    await hand_over(prefill, decode)
    await swap(decode, listed, public_lines([NEW]))
    await fails(
        akv.TransferTimeoutError, decode.runtime.connect(prefill.runtime.address, timeout=0.3)
    )


async def test_a_worker_with_no_connection_reads_nothing_and_still_misses_no_change(
    start, mount, monkeypatch
):
    readings, reread = [], Keys.reread
    monkeypatch.setattr(Keys, "reread", lambda keys: readings.append(1) or reread(keys))
    file = mount(secret_lines([OLD]))
    worker = await start(key=file.path, operators=[file.path])
    for step, old in ([NEW], OLD), ([OLD], NEW):
        await until(lambda: not keyring_of(worker)._wanted.is_set())
        readings.clear()
        file.write(secret_lines(step))
        await pause()
        assert not readings
        async with caller(worker, old, old) as (socket, monitor):
            await monitor.recv_multipart()
            assert not await socket.poll(0)
        assert await status(worker, "--key", file.path) == 0
    await until(lambda: not keyring_of(worker)._wanted.is_set())
    file.write(secret_lines([NEW]))  # its first caller now expects a key that it has not read
    assert await status(worker, "--key", file.path) == 0


async def test_an_unusable_file_is_logged_once_and_locks_nobody_out(start, mount, caplog):
    file, good = mount(secret_lines([OLD])), mount(secret_lines([OLD]))
    prefill, decode = await start(key=file.path), await start(key=good.path)
    await hand_over(prefill, decode)
    for text, cause in [
        (None, "No such file"),
        ("", "something else"),
        (public_lines([NEW]), "a public key"),
        (secret_lines([NEW, OLD])[:-9], "something else"),
    ]:
        caplog.clear()
        file.write(text)
        await until(lambda cause=cause: cause in caplog.text)
        await hand_over(prefill, await start(key=good.path))
        await hand_over(decode, prefill)
        assert caplog.text.count("key_file_unusable") == 1
        assert NEW.secret.hex() not in caplog.text
    await swap(prefill, file, secret_lines([NEW]))
    await hand_over(prefill, await start(key=file.path))


async def test_a_file_system_that_stalls_holds_nobody_up(start, mount, monkeypatch):
    monkeypatch.setattr(keyring, "_PATIENCE", 0.01)
    path, thawed = mount(secret_lines([OLD])).path, threading.Event()
    prefill, decode = await start(key=path), await start(key=path)
    monkeypatch.setattr(keys, "_read", lambda *_, **__: thawed.wait() and [OLD])
    try:
        await hand_over(prefill, decode)
    finally:
        thawed.set()


async def test_a_key_from_a_pipe_is_read_once(start, caplog):
    readable, writable = os.pipe()
    os.write(writable, secret_lines([OLD]).encode())
    os.close(writable)
    worker = await start(key=f"/dev/fd/{readable}")
    os.close(readable)
    async with caller(worker, OLD, OLD) as (socket, _):
        await socket.recv()
    assert "key_file_unusable" not in caplog.text


def test_keygen_takes_a_file_through_the_three_steps_and_no_other_way(tmp_path, capsys):
    path, link = tmp_path / "fleet.key", tmp_path / "link"
    link.symlink_to(path)

    def keygen(*options):
        status = main(["keygen", "--json", *options, str(link)])
        out, err = capsys.readouterr()
        return json.loads(out)["public_keys"] if status == 0 else err

    keys.generate(path)
    path.chmod(0o640)
    [old] = keygen("--public")
    assert "--add comes before" in keygen("--promote")
    assert "--add comes before" in keygen("--retire")
    first, new = keygen("--add")
    assert first == old != new
    assert "second key already" in keygen("--add")
    assert keygen("--promote") == keygen("--promote") == keygen("--public") == [new, old]
    assert keygen("--retire") == [new] == [repr(Keys(path, TrustedPeers()).own[0])]
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.pub", "nor a file of them.*absent.pub"),
        (OLD.secret.hex(), "not a public key"),
        (str(OLD)[:-1], "not a public key"),
        ([], "no public key"),
        ("/dev/zero", "characters long"),
    ],
    ids=["absent", "digits", "short", "none", "endless"],
)
def test_a_mistake_in_a_peers_keys_is_named_and_no_key_is_quoted(mount, given, cause):
    with pytest.raises(akv.ConfigError, match=cause) as caught:
        Keys(mount(secret_lines([OLD])).path, TrustedPeers({"*": given}))
    assert OLD.secret.hex() not in str(caught.value)
