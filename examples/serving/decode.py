"""A decode worker. It redeems a ticket, answers with tokens, and publishes the conversation."""

import asyncio
from argparse import Namespace
from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, PositiveInt

import akv

from .engine import Engine, content_of, worker_app
from .wire import Messages, answer


class DecodeJob(BaseModel):
    ticket: dict[str, Any]
    ids: list[int]  # the prompt, which names the pages that are published
    max_tokens: PositiveInt


async def decode(engine: Engine, job: DecodeJob) -> Messages:
    ticket, receive = akv.Ticket.from_dict(job.ticket), None
    if content_of(job.ids) != ticket.content:  # or its pages would be stored under the wrong names
        raise akv.TicketError(f"{ticket} is for another prompt")
    # A source behind a firewall, or with another key, may never answer. Find that out early.
    await engine.runtime.connect(ticket.source, timeout=5)
    engine.runtime.expect(ticket)  # keeps the offer open while this waits for pages
    try:
        async with engine.pages(ticket.tokens + job.max_tokens, history=ticket.tokens) as pages:
            receive = engine.runtime.receive(ticket, pages, timeout=None)  # the router times out
            aux = (await receive).aux
            token, cached = aux["first_token"], aux["cached"]
            ids, last, step = list(job.ids), ticket.tokens + job.max_tokens - 1, None
            try:
                while token not in engine.stop_tokens and len(ids) < last:
                    yield {"token": token, "cached": cached, "finish_reason": None}
                    step = engine.next_token([token], pages, history=len(ids))
                    ids.append(token)  # a token has a cache only once it has been an input
                    token = await asyncio.shield(step)
            finally:  # also if the client has hung up
                if step:
                    await step  # it may still be running, and if it fails nothing is published
                prompt = akv.Prompt(ids, key=ticket.key)
                await asyncio.shield(
                    engine.runtime.publish(prompt, pages, tokens=len(ids), history=ticket.tokens)
                )
            # The next turn may follow the last token at once, so that comes after the publish.
            reason = "stop" if token in engine.stop_tokens else "length"
            yield {
                "token": token,
                "cached": cached,
                "finish_reason": reason,
                "version": engine.version,
            }
    finally:
        if receive is None:
            engine.runtime.decline(ticket)  # ends the `expect`


def create_app(options: Namespace) -> FastAPI:
    app, engine = worker_app(options)

    @app.post("/")
    async def start(job: DecodeJob) -> Response:
        return answer(decode(engine, job))

    return app
