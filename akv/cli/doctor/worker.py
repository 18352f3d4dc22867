"""One of the doctor's processes. Whatever loads NIXL runs here, where a crash is only a finding."""

import asyncio
import logging
import socket
import time
from contextlib import AsyncExitStack, ExitStack, closing
from typing import Any

import torch

import akv
import akv_nixl
from akv.backends import Block, Network, Region, TransportSpec
from akv.cli.children import serve
from akv.copy.sockets import FramedSocket
from akv_nixl.library import bare_agent

_PAGES, _PAGE_BYTES = 64, 256 << 10
_PATIENCE = 30.0


class DoctorWorker:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def backends(self) -> list[str]:
        return list(bare_agent("akv-doctor").getAvailPlugins())

    async def start(self, device: str, settings: dict[str, Any], **options: Any) -> str:
        self._pages = torch.zeros((_PAGES, 1, _PAGE_BYTES), dtype=torch.uint8, device=device)
        cache = akv.Cache.from_tensors(self._pages, "page token byte")
        scope = akv.Scope(model="doctor", revision="1")
        try:
            runtime = akv.Runtime(cache, scope, settings=akv.Settings(**settings), **options)
            self._runtime = await self._exits.enter_async_context(runtime)
        except akv.AkvError as error:
            raise ValueError(str(error)) from None  # which reaches the command as plain text
        return runtime.endpoint

    async def send(self, source: str) -> None:
        self._pages.copy_(_pattern())
        await self._runtime.send(_ticket(source), range(_PAGES), timeout=_PATIENCE)

    async def receive(self, source: str) -> tuple[str, list[str], float]:
        """Return the path that the bytes took, its lanes, and their rate in GB/s."""
        await self._runtime.connect(source, timeout=_PATIENCE)
        started = time.perf_counter()
        result = await self._runtime.receive(_ticket(source), range(_PAGES), timeout=_PATIENCE)
        elapsed = time.perf_counter() - started
        if not torch.equal(self._pages.cpu(), _pattern()):
            raise ValueError("the bytes that arrived are not those that were sent")
        now = self._runtime.statistics()
        (path,) = now.paths
        return path, list(now.lanes), result.bytes / elapsed / 1e9

    async def stop(self) -> None:
        await self._exits.aclose()

    async def write_over(self, device: str, options: dict[str, str]) -> Network:
        """Write between two agents on the devices that a worker beyond loopback would choose."""
        spec = TransportSpec("doctor", device, 0, "127.0.0.1", loopback=False, options=options)
        transport = akv_nixl.create(spec)
        memory = _pattern()[:2].to(transport.memory)
        source, destination = (Block.at(each.data_ptr(), each.nbytes) for each in memory)
        path, regions = transport.paths[-1], [Region(memory.data_ptr(), memory.nbytes)]
        with ExitStack() as stack:
            ours, theirs = (FramedSocket(stack.enter_context(end)) for end in _socket_pair())
            try:
                inlet = stack.enter_context(closing(path.open_inlet(regions)))
                outlet = stack.enter_context(closing(path.open_outlet(regions)))
            except RuntimeError as error:
                raise ValueError(str(error)) from None
            reader, writer = inlet.accept(theirs), outlet.connect(ours, inlet.metadata)
            for sources, destinations in ([], []), ([source], [destination]):  # the probe is first
                writer.write(sources, destinations, b"")
                while not writer.poll():  # the command kills this process if it takes too long
                    reader.poll(lambda _: None)
                    inlet.progress()
        if not torch.equal(*memory):
            raise ValueError("the bytes that arrived are not those that were sent")
        return writer.network


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _ticket(source: str) -> akv.Ticket:
    return akv.Ticket("self-test", source=source, tokens=_PAGES)


def _pattern() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (_PAGES, 1, _PAGE_BYTES), generator=generator, dtype=torch.uint8)


if __name__ == "__main__":
    # The self-tests are on loopback on purpose, so this warning would mislead.
    logging.getLogger("akv").addFilter(lambda each: "fell_back_to_tcp" not in each.getMessage())
    asyncio.run(serve(DoctorWorker()))
