"""How decode learns prefill's sources: through one more route on SGLang's bootstrap server.

Prefill may restart at the same bootstrap address, with new sources. So an answer is trusted only
for a moment, and decode asks again for as long as a request waits for that prefill.
"""

import math
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, NamedTuple

import msgspec
import requests
from aiohttp import web
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer
from sglang.srt.runtime_context import get_serving

TRUSTED_SECONDS = 2.0
"""How old an answer may be when a request arrives. A restart takes longer than this."""

HTTP_TIMEOUT = 5.0
_ROUTE = "/akv"
_ASK_EVERY = 1.0
_MOST_ADDRESSES = 4096  # clients choose the addresses, so their number must be bounded
_MOST_BYTES = 1 << 20
_MEANINGS = {
    404: "it does not use akv",
    409: "it belongs to another prefill server",
    503: "it is starting, or has released its memory",
}

Sources = tuple[str, ...]


class RefusedError(OSError):
    """A server has answered with an error."""


class PrefillInfo(msgspec.Struct):
    """A prefill server. SGLang's decode reads `dp_size` and `follow_bootstrap_room` from it.

    Attributes:
        replicas: The sources of each data-parallel rank. One that is not ready has none.
        namespace: Its network namespace.
        on_loopback: Whether its sources can be reached only from there.
    """

    replicas: Annotated[list[Sources], msgspec.Meta(min_length=1)]
    follow_bootstrap_room: bool
    http_port: int
    namespace: str
    on_loopback: bool

    @property
    def dp_size(self) -> int:
        return len(self.replicas)


class _Registration(msgspec.Struct):
    dp_rank: int
    prefill: PrefillInfo  # only that rank's sources count


class BootstrapServer(CommonKVBootstrapServer):
    """SGLang's bootstrap server, plus akv's route. It still maps rooms to data-parallel ranks."""

    def run(self) -> None:
        self._prefill: PrefillInfo | None = None
        self._http_port = get_serving().port
        self.app.add_routes([web.get(_ROUTE, self._answer), web.put(_ROUTE, self._register)])
        super().run()

    async def _answer(self, _: web.Request) -> web.Response:
        if self._prefill is None or not all(self._prefill.replicas):
            return web.Response(status=503)
        return web.Response(body=msgspec.json.encode(self._prefill))

    async def _register(self, request: web.Request) -> web.Response:
        try:
            given = msgspec.json.decode(await request.read(), type=_Registration)
        except msgspec.DecodeError as error:
            return web.Response(status=400, text=str(error))
        if given.prefill.http_port != self._http_port:
            return web.Response(status=409)
        prefill = self._prefill or given.prefill
        if not 0 <= given.dp_rank < prefill.dp_size == given.prefill.dp_size:
            return web.Response(status=400, text="the data-parallel rank is out of range")
        prefill.replicas[given.dp_rank] = given.prefill.replicas[given.dp_rank]
        self._prefill = prefill
        return web.Response()


def register(url: str, dp_rank: int, prefill: PrefillInfo) -> None:
    """Tell the bootstrap server at `url` one rank's sources, or raise `OSError`."""
    call("PUT", url + _ROUTE, _Registration(dp_rank, prefill))


def call(method: str, url: str, body: object = None, timeout: float = HTTP_TIMEOUT) -> bytes:
    """Make an HTTP request to another part of SGLang, or raise `OSError`."""
    data = None if body is None else msgspec.json.encode(body)
    headers = {"Content-Type": "application/json"}
    with requests.Session() as session:
        session.trust_env = False  # a proxy for downloads must not get in between
        with session.request(
            method,
            url,
            data=data,
            headers=headers,
            timeout=timeout,
            stream=True,
            allow_redirects=False,
        ) as response:
            answer: bytes = next(response.iter_content(_MOST_BYTES), b"")
    if (status := response.status_code) != 200:
        # A client chooses the host and reads the error, so the error must not quote the answer.
        meaning = _MEANINGS.get(status) if url.endswith(_ROUTE) else None
        raise RefusedError(f"{url} answered {status}" + (f": {meaning}" if meaning else ""))
    return answer


class Answer(NamedTuple):
    """The last thing that a bootstrap server has said.

    Attributes:
        asked_at: When it was asked for `prefill`.
        error: Why it has not answered since, or `None` if it has not failed to.
    """

    prefill: PrefillInfo | None = None
    asked_at: float = -math.inf
    error: str | None = None


class _DirectoryEntry:
    answer = Answer()
    due = -math.inf
    lookup: Future[None] | None = None


class PrefillDirectory:
    """What decode knows of each prefill server. No call waits, since threads do the asking."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _DirectoryEntry] = OrderedDict()
        self._threads = ThreadPoolExecutor(thread_name_prefix="akv-bootstrap")

    def get(self, address: str) -> PrefillInfo | None:
        """Return what was last heard, however long ago."""
        return self._entries[address].answer.prefill if address in self._entries else None

    def watch(self, address: str) -> Answer:
        """Return the last answer, and ask for another if that is due."""
        if (entry := self._entries.get(address)) is None:
            entry = self._entries[address] = _DirectoryEntry()
            if len(self._entries) > _MOST_ADDRESSES:
                _, oldest = self._entries.popitem(last=False)
                if oldest.lookup is not None:
                    oldest.lookup.cancel()
        now = time.monotonic()
        if now >= entry.due and (entry.lookup is None or entry.lookup.done()):
            self._entries.move_to_end(address)
            entry.due, entry.lookup = now + _ASK_EVERY, self._threads.submit(_ask, address, entry)
        return entry.answer

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _ask(address: str, entry: _DirectoryEntry) -> None:
    now = time.monotonic()
    try:
        prefill = msgspec.json.decode(call("GET", f"http://{address}{_ROUTE}"), type=PrefillInfo)
        entry.answer = Answer(prefill, now)
    except Exception as error:  # whatever it is, the requests that wait must hear of it
        entry.answer = entry.answer._replace(error=str(error))
