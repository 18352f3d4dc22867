"""An HTTP proxy on loopback, which gives SeaweedFS the habits of other S3 servers."""

import asyncio
import re
from contextlib import closing, suppress
from typing import NamedTuple

from tests.support.servers import HOST


class Request(NamedTuple):
    method: str
    path: str
    head: str
    body: bytes

    @property
    def signer(self):
        """The access key and the region of its signature."""
        return re.search(r"Credential=([^/]+)/[0-9]+/([^/]+)/", self.head).groups()


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>"


class S3Proxy:
    """Passes a request on, unless `answer(request)` gives a status and a body for it.

    With `hides_missing`, a missing key is denied, as AWS does without the permission to list.
    SeaweedFS answers 404 even then.
    """

    def __init__(self, port):
        self._port, self._tasks = port, set()
        self.answer, self.hides_missing, self.requests = lambda _: None, False, []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, HOST, 0, backlog=256)
        self.endpoint = f"http://{HOST}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                request = Request(*head.split()[:2], head, await _body(reader, head))
                self.requests.append(request)
                if answer := self.answer(request):
                    writer.write(_reply(request, *answer))
                    continue
                reply = await self._pass_on(request)
                if self.hides_missing and reply.startswith(b"HTTP/1.1 404"):
                    reply = _reply(request, *refusal(403, "AccessDenied"))
                writer.write(reply)

    async def _pass_on(self, request):
        reader, writer = await asyncio.open_connection(HOST, self._port)
        with closing(writer):
            writer.write(request.head.encode() + request.body)
            head = await reader.readuntil(b"\r\n\r\n")
            return head if request.method == "HEAD" else head + await _body(reader, head.decode())


async def _body(reader, head):
    if "chunked" in head:
        return await reader.readuntil(b"\r\n0\r\n\r\n")
    length = re.search(r"(?i)\ncontent-length: ([0-9]+)", head)
    return await reader.readexactly(int(length[1]) if length else 0)


def _reply(request, status, text):
    body = "" if request.method == "HEAD" else text
    return f"HTTP/1.1 {status} \r\nContent-Length: {len(text)}\r\n\r\n{body}".encode()
