"""Streamed HTTP replies whose work lasts exactly as long as their connection."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import httpx
from fastapi import Response
from starlette.types import Receive, Scope, Send

import akv

Messages = AsyncGenerator[dict[str, Any], None]
Chunks = AsyncGenerator[str, None]


class Reply(Response):
    """A streamed response that cancels and closes `chunks` as soon as the client disconnects.

    FastAPI's `StreamingResponse` leaves closing to the garbage collector, and sends its status at
    once. This class waits for the first chunk, so an earlier error still reaches the application's
    exception handlers.
    """

    def __init__(self, chunks: Chunks, media_type: str) -> None:
        self.chunks, self.media_type, self.background = chunks, media_type, None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write() -> None:
            async with aclosing(self.chunks):
                chunk = await anext(self.chunks)
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                while chunk:
                    await send({**body, "body": chunk.encode(), "more_body": True})
                    chunk = await anext(self.chunks, "")

        headers, body = self.raw_headers, {"type": "http.response.body"}
        writing = asyncio.create_task(write())
        gone = asyncio.ensure_future(receive())  # after the request's body, only a disconnect comes
        gone.add_done_callback(lambda _: writing.cancel())
        try:
            await writing
            await send(body)
        except asyncio.CancelledError:
            if not gone.done():
                raise
        finally:
            gone.cancel()


def answer(messages: Messages) -> Reply:
    """Reply to a `call` with one line of JSON for each message. The last may be an error."""

    async def lines() -> Chunks:
        try:
            async with aclosing(messages):
                async for message in messages:
                    yield json.dumps(message) + "\n"
        except akv.AkvError as error:
            yield json.dumps(error.to_dict()) + "\n"

    return Reply(lines(), "application/x-ndjson")


async def call(http: httpx.AsyncClient, url: str, **job: Any) -> Messages:
    """Yield a worker's messages, and raise its error. Closing this cancels the job."""
    try:
        async with http.stream("POST", url, json=job) as response:
            async for line in response.raise_for_status().aiter_lines():
                if "error" in (message := json.loads(line)):
                    raise akv.AkvError.from_dict(message)
                yield message
    except httpx.HTTPError as error:
        raise akv.PeerLostError(f"the worker at {url} failed: {error!r}") from error
