"""ZeroMQ's handshake: checking callers' keys, and learning why a source turned us away."""

import secrets
from collections.abc import Callable
from typing import Any

import anyio.lowlevel
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from akv.runtime.keys import Keys

PEER, OPERATOR = "peer ", "operator "  # a caller's user id has its roles

_ZAP = "inproc://zeromq.zap.01"
_HANG_UPS = 3  # in a row; one may be a source that is exiting
_REFUSALS = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the source does not accept this runtime's key",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "only one side has a key, or the source is not akv",
}
_OTHER_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_CONNECT_RETRIED
)
_OTHER_KEY = "its key is not the one that peers= gives for it, which by default is our own"


def guard(router: zmq.Socket[Any], keys: Keys) -> zmq.asyncio.Socket:
    """Make `router` ask about each caller's key, and return the socket on which it asks.

    With nobody to ask, ZeroMQ would accept any key. So this comes before the bind, and the returned
    socket is closed last.
    """
    doorman: zmq.asyncio.Socket = router.context.socket(zmq.REP)
    doorman.bind(_ZAP)
    router.curve_secretkey, router.curve_server, router.zap_domain = keys.secret, True, b"akv"
    return doorman


async def admit(doorman: zmq.asyncio.Socket, keys: Keys, warn: Callable[[str, str], None]) -> None:
    while True:
        await anyio.lowlevel.checkpoint()
        version, request, _, host, _, mechanism, *credentials = await doorman.recv_multipart()
        key = credentials[0] if mechanism == b"CURVE" else None
        roles = PEER * (key in keys.accepted) + OPERATOR * (key in keys.operators)
        status = b"200" if roles else b"400"
        await doorman.send_multipart([version, request, status, b"", roles.encode(), b""])
        if not roles:
            warn(host.decode(), "its key is not in peers= or operators=")


def prepare(dealer: zmq.Socket[Any], address: str, keys: Keys | None) -> zmq.asyncio.Socket:
    """Give `dealer` its keys, and return the socket that hears how its handshakes end."""
    if keys is not None:
        dealer.curve_secretkey, dealer.curve_publickey = keys.secret, keys.public
        dealer.curve_serverkey = keys.of(address)
    monitor: zmq.asyncio.Socket = dealer.context.socket(zmq.PAIR)
    name = f"inproc://{secrets.token_hex(8)}"
    try:
        dealer.monitor(name, sum(_REFUSALS) | _OTHER_EVENTS)
        monitor.connect(name)
    except zmq.ZMQError:
        monitor.close()
        raise
    return monitor


async def refusal(
    monitor: zmq.asyncio.Socket,
    retried: Callable[[], None],
    suspect: Callable[[str], None],
    *,
    keyed: bool,
) -> str:
    """Return the cause, if the source ever refuses a handshake.

    Hanging up is no refusal. A source does so on a wrong key, but so does a proxy before its source
    has started.
    """
    hang_ups = 0
    while True:
        await anyio.lowlevel.checkpoint()
        event = zmq.Event(parse_monitor_message(await monitor.recv_multipart())["event"])
        await anyio.lowlevel.checkpoint_if_cancelled()
        if event in _REFUSALS:
            return _REFUSALS[event]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            hang_ups = 0
        elif event == zmq.EVENT_CONNECT_RETRIED:
            retried()
        elif (hang_ups := hang_ups + 1) == _HANG_UPS:
            keys = _OTHER_KEY if keyed else "it has a key and we have none"
            suspect(f"the source hangs up on the handshake: either it is not up yet, or {keys}")
