"""A prefill worker. It answers with a ticket, and streams each layer as soon as it is computed."""

import asyncio
import hashlib
import threading
from argparse import Namespace
from functools import partial

from fastapi import FastAPI, Response
from pydantic import BaseModel

import akv

from .engine import Engine, worker_app
from .wire import Messages, answer


class PrefillJob(BaseModel):
    key: str
    attempt: int
    ids: list[int]


async def prefill(engine: Engine, job: PrefillJob) -> Messages:
    loop, abandoned = asyncio.get_running_loop(), threading.Event()
    ticket = akv.Ticket(
        job.key,
        attempt=job.attempt,
        source=engine.runtime.endpoint,
        tokens=len(job.ids),
        content=hashlib.sha256(repr(job.ids).encode()).hexdigest(),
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
            token = await engine.next_token(job.ids, pages, on_layer=on_layer)
            stream.finish(aux={"first_token": token})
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
