"""A decode worker. It redeems a ticket and answers with tokens. It never sees the prompt."""

from argparse import Namespace
from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, PositiveInt

import akv

from .engine import Engine, worker_app
from .wire import Messages, answer


class DecodeJob(BaseModel):
    ticket: dict[str, Any]
    max_tokens: PositiveInt


async def decode(engine: Engine, job: DecodeJob) -> Messages:
    ticket, receive = akv.Ticket.from_dict(job.ticket), None
    # A source behind a firewall, or with another key, may never answer. Find that out early.
    await engine.runtime.connect(ticket.source, timeout=5)
    engine.runtime.expect(ticket)  # keeps the offer open while this waits for pages
    try:
        async with engine.pages(ticket.tokens + job.max_tokens, history=ticket.tokens) as pages:
            receive = engine.runtime.receive(ticket, pages, timeout=None)  # the router times out
            token = (await receive).aux["first_token"]
            history, last = ticket.tokens, ticket.tokens + job.max_tokens - 1
            while token not in engine.stop_tokens and history < last:
                yield {"token": token, "finish_reason": None}
                token = await engine.next_token([token], pages, history=history)
                history += 1
            reason = "stop" if token in engine.stop_tokens else "length"
            yield {"token": token, "finish_reason": reason}
    finally:
        if receive is None:
            engine.runtime.decline(ticket)  # ends the `expect`


def create_app(options: Namespace) -> FastAPI:
    app, engine = worker_app(options)

    @app.post("/")
    async def start(job: DecodeJob) -> Response:
        return answer(decode(engine, job))

    return app
