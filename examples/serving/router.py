"""The router. It carries tickets from prefill to decode and retries, with no runtime of its own."""

import asyncio
import itertools
import logging
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx
from fastapi import FastAPI

import akv

from .chat import add_chat_api
from .wire import Messages, call

LEAST_ATTEMPTS = 3
# How long to wait for a worker's next message. The request may be queued, or the worker frozen.
TIMEOUT = httpx.Timeout(300, connect=5)


class Router:
    def __init__(self, prefills: list[str], decodes: list[str]) -> None:
        self.pairs = [(prefill, decode) for decode in decodes for prefill in prefills]
        self.turns = itertools.count()
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(timeout=TIMEOUT, limits=limits, trust_env=False)

    async def generate(self, key: str, prompt: list[int], max_tokens: int) -> Messages:
        """Yield each token once. A retry prefills the reply so far too, and goes on from there."""
        ids, end, turn = list(prompt), len(prompt) + max_tokens, next(self.turns)
        attempts = max(LEAST_ATTEMPTS, len(self.pairs))
        for attempt in range(attempts):
            prefill, decode = self.pairs[(turn + attempt) % len(self.pairs)]
            try:
                offer = call(self.http, prefill, key=key, attempt=attempt, ids=ids)
                async with aclosing(offer):
                    ticket = await anext(offer)
                    steps = call(self.http, decode, ticket=ticket, max_tokens=end - len(ids))
                    async with aclosing(steps):
                        step = await first_step(offer, steps)
                        while not step["finish_reason"]:
                            ids.append(step["token"])
                            yield step
                            step = await anext(steps)
                yield step
                return
            except akv.AkvError as error:
                logging.warning("attempt %d of %s failed: %r", attempt, key, error)
                if error.retry == "give_up" or attempt == attempts - 1:
                    raise

    async def health(self, url: str) -> Any:
        try:
            return (await self.http.get(f"{url}/health", timeout=5)).json()
        except httpx.HTTPError:
            return None


async def first_step(offer: Messages, steps: Messages) -> dict[str, Any]:
    """Return decode's first token, or raise the first error of either worker.

    If a worker dies, its HTTP connection breaks at once, but its peer may only notice at a timeout.
    """
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(anext(offer))
            step = group.create_task(anext(steps))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return step.result()


def create_app(options: Namespace) -> FastAPI:
    router, workers = Router(options.prefill, options.decode), options.prefill + options.decode

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with router.http:
            yield

    app = FastAPI(lifespan=lifespan)
    add_chat_api(app, options.model, options.context, router.generate)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return dict(zip(workers, await asyncio.gather(*map(router.health, workers)), strict=True))

    return app
