"""A process's half of the measurements of single requests, and of the bare ZeroMQ round trip."""

import asyncio
import time

import zmq

import akv
from akv.cli import calls
from akv.cli.bench.side import BenchSide, until

_START_IN = 0.001
_PACE = 0.005
_MESSAGE = bytes(64)


class LatencySide(BenchSide):
    """Adds small transfers, and a bare ZeroMQ socket whose round trip they are compared with.

    The sender has a ROUTER and the receiver a DEALER, as in akv. The two processes also use the
    socket to agree on when a transfer starts.
    """

    async def open_socket(self, address: str | None = None) -> str:
        context = self._exits.enter_context(calls.context())
        self._socket = context.socket(zmq.ROUTER if self._sends else zmq.DEALER)
        if address is None:
            self._socket.bind("tcp://127.0.0.1:0")
        else:
            self._socket.connect(address)
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def round_trips(self, count: int) -> list[float]:
        """The receiver returns the seconds of each round trip."""
        times = []
        for _ in range(count):
            if self._sends:
                await self._socket.send_multipart(await self._socket.recv_multipart())
            else:
                started = time.monotonic()
                await self._socket.send(_MESSAGE)
                await self._socket.recv()
                times.append(time.monotonic() - started)
        return times

    async def one_by_one(self, key: str, source: str) -> list[tuple[float, float]]:
        """Move each drawn page alone. Return the times of each call and of its outcome."""
        times = []
        for page in range(len(self._pages)):
            called = await until(await self._agree_on_a_time())
            await self._start_page(key, source, page)
            times.append((called, time.monotonic()))
        return times

    async def many_at_once(self, key: str, source: str, in_flight: int) -> tuple[float, float]:
        """Move each drawn page alone. Return the times of the first call and the last outcome."""
        pages = iter(range(len(self._pages)))

        async def keep_one_in_flight() -> None:
            for page in pages:
                await self._start_page(key, source, page)

        called = await until(await self._agree_on_a_time())
        await asyncio.gather(*(keep_one_in_flight() for _ in range(in_flight)))
        return called, time.monotonic()

    async def beside(
        self, key: str, source: str, large: int, small: int
    ) -> tuple[list[float], float]:
        """Move the first `large` drawn pages as one transfer, and single pages while that lasts.

        At most `small` single pages start, at a steady pace, whether or not the earlier ones have
        ended. The receiver returns the seconds of each page, and those of the large transfer.
        """
        started = await until(await self._agree_on_a_time())
        stream = (
            asyncio.create_task(_timed(self._start(key, source, slice(large)), started))
            if large
            else None
        )
        singles: list[asyncio.Task[float]] = []
        for page in range(large, large + small):
            if self._sends:
                if not (await self._socket.recv_multipart())[1]:
                    break
                called = time.monotonic()
            else:
                await asyncio.sleep(_PACE)
                called, over = time.monotonic(), bool(singles and stream and stream.done())
                await self._socket.send(b"" if over else b"send")
                if over:
                    break
            singles.append(asyncio.create_task(_timed(self._start_page(key, source, page), called)))
        return await asyncio.gather(*singles), await stream if stream else 0.0

    async def _agree_on_a_time(self) -> float:
        if not self._sends:
            await self._socket.send(b"")
            return float(await self._socket.recv())
        origin, _ = await self._socket.recv_multipart()
        at = time.monotonic() + _START_IN
        await self._socket.send_multipart([origin, repr(at).encode()])
        return at

    def _start_page(self, key: str, source: str, page: int) -> akv.Transfer:
        return self._start(f"{key}-{page}", source, slice(page, page + 1))


async def _timed(transfer: akv.Transfer, called: float) -> float:
    await transfer
    return time.monotonic() - called
