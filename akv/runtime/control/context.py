"""Starting and ending a ZeroMQ context in a process that may be short of descriptors or threads."""

import anyio
import zmq
import zmq.asyncio

from akv.backends.shortages import require_threads, spare_descriptors
from akv.protocol.wire import MAX_PACKET_BYTES
from akv.settings import Settings

_LINGER_MS = 200  # lets a last acknowledgement out
_CONNECT_MS = 3000  # then try afresh: the kernel's own retries grow to minutes apart
_LONGEST_MS = 2**31 - 1
_DESCRIPTORS, _THREADS = 8, 2  # what libzmq takes at its start, and two descriptors to spare


def start_context(settings: Settings) -> zmq.asyncio.Context:
    """Return a context whose threads run. Raises `OSError`, `RuntimeError` or `ZMQError`.

    libzmq aborts the process if it cannot have its threads, or their descriptors. So they are
    taken and given back just before. This blocks.
    """
    with spare_descriptors(_DESCRIPTORS):
        require_threads(_THREADS)
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, min(12 * settings.max_peers + 64, context.get(zmq.SOCKET_LIMIT)))
    context.setsockopt(zmq.LINGER, _LINGER_MS)
    context.setsockopt(zmq.MAXMSGSIZE, MAX_PACKET_BYTES)
    context.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_MS)
    context.setsockopt(zmq.TCP_MAXRT, int(min(1000 * settings.peer_timeout, _LONGEST_MS)))
    zmq.Socket(context, zmq.PAIR).close()  # the first socket starts them
    return context


async def end_context(context: zmq.asyncio.Context) -> None:
    """Wait for the last packets of its sockets, which must have been closed."""
    try:
        await anyio.to_thread.run_sync(context.term)
    except (RuntimeError, MemoryError):  # no thread could start
        await anyio.sleep(_LINGER_MS / 1000)
        context.term()
