"""ZeroMQ's handshake: checking callers' keys, and learning why a source turned us away."""

import secrets
from collections.abc import Callable

import anyio.lowlevel
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from akv.runtime.keys import Keys

_ZAP = "inproc://zeromq.zap.01"
_HANG_UPS = 3  # in a row; one may be a source that is exiting
_ONE_KEY = "only one side has a key, or the source is not akv"
_CAUSES = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the source does not accept this runtime's key",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _ONE_KEY,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: (
        "the source hangs up on the handshake: its key is not the one that peers= gives for it"
    ),
}


def guard(router: zmq.asyncio.Socket, keys: Keys) -> zmq.asyncio.Socket:
    """Make `router` ask about each caller's key, and return the socket on which it asks.

    With nobody to ask, ZeroMQ would accept any key. So this comes before the bind, and the returned
    socket is closed last.
    """
    doorman: zmq.asyncio.Socket = router.context.socket(zmq.REP)
    doorman.bind(_ZAP)
    router.curve_secretkey, router.curve_server, router.zap_domain = keys.secret, True, b"akv"
    return doorman


async def admit(doorman: zmq.asyncio.Socket, keys: Keys, stranger: Callable[[str], None]) -> None:
    while True:
        await anyio.lowlevel.checkpoint()
        version, request, _, host, _, mechanism, *credentials = await doorman.recv_multipart()
        accepted = mechanism == b"CURVE" and credentials[0] in keys.accepted
        await doorman.send_multipart([version, request, b"200" if accepted else b"400", *[b""] * 3])
        if not accepted:
            stranger(host.decode())


def prepare(dealer: zmq.asyncio.Socket, address: str, keys: Keys | None) -> zmq.asyncio.Socket:
    """Give `dealer` its keys, and return the socket that hears how its handshakes end."""
    if keys is not None:
        dealer.curve_secretkey, dealer.curve_publickey = keys.secret, keys.public
        dealer.curve_serverkey = keys.of(address)
    monitor: zmq.asyncio.Socket = dealer.context.socket(zmq.PAIR)
    name = f"inproc://{secrets.token_hex(8)}"
    try:
        dealer.monitor(name, sum(_CAUSES) | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        monitor.connect(name)
    except zmq.ZMQError:
        monitor.close()
        raise
    return monitor


async def refusal(monitor: zmq.asyncio.Socket, *, keyed: bool) -> str:
    """Return the cause, if the source ever refuses a handshake."""
    hang_ups = 0
    while True:
        await anyio.lowlevel.checkpoint()
        event = parse_monitor_message(await monitor.recv_multipart())["event"]
        await anyio.lowlevel.checkpoint_if_cancelled()
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            hang_ups = 0
            continue
        hang_ups += 1
        if event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL or hang_ups >= _HANG_UPS:
            return _CAUSES[zmq.Event(event)] if keyed else _ONE_KEY
