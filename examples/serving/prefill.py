"""A prefill worker. It answers with a ticket, reuses a prefix, and streams each computed layer."""

import asyncio
import logging
import threading
from argparse import Namespace
from functools import partial

from fastapi import FastAPI, Response
from pydantic import BaseModel

import akv

from .engine import Engine, Pages, content_of, worker_app
from .wire import Messages, answer


class PrefillJob(BaseModel):
    key: str
    attempt: int
    ids: list[int]
    source: str | None = None  # another worker that has a longer prefix


async def reuse(runtime: akv.Runtime, prompt: akv.Prompt, pages: Pages, source: str | None) -> int:
    """Fill the pages with the longest prefix that is here or at `source`, and return its tokens."""
    try:
        offer = await runtime.lookup(prompt, tokens=len(prompt) - 1, source=source)  # for logits
    except akv.UntrustedPeerError as error:
        logging.warning("ignoring the router's hint: %s", error)
        return await reuse(runtime, prompt, pages, None)
    return (await runtime.fetch(prompt, pages, tokens=offer, source=source)).tokens


async def prefill(engine: Engine, job: PrefillJob) -> Messages:
    loop, abandoned = asyncio.get_running_loop(), threading.Event()
    prompt = akv.Prompt(job.ids, key=job.key)
    ticket = akv.Ticket(
        job.key,
        attempt=job.attempt,
        source=engine.runtime.endpoint,
        tokens=len(job.ids),
        content=content_of(job.ids),
    )

    def on_layer(layer: int) -> None:  # on the compute thread
        if abandoned.is_set():
            raise InterruptedError("nobody wants the other layers")
        loop.call_soon_threadsafe(partial(stream.feed, pages, layers=[layer]))

    # Get pages before handing out the ticket. Otherwise two full pools could wait for each other.
    async with engine.pages(ticket.tokens, history=0) as pages:
        stream = engine.runtime.stream(ticket)
        try:
            yield ticket.to_dict()
            cached = await reuse(engine.runtime, prompt, pages, job.source)
            rest = job.ids[cached:]
            token = await engine.next_token(rest, pages, history=cached, on_layer=on_layer)
            stream.finish(aux={"first_token": token, "cached": cached})
            # With no `have`, this also keeps the pages that came from another worker.
            engine.runtime.publish(prompt, pages, tokens=len(prompt), history=cached)
            yield {"bytes": (await stream).bytes}
        finally:
            abandoned.set()
            stream.cancel()  # does nothing once there is an outcome


def create_app(options: Namespace) -> FastAPI:
    app, engine = worker_app(options)

    @app.post("/")
    async def start(job: PrefillJob) -> Response:
        return answer(prefill(engine, job))

    return app
