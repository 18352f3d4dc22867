"""The router. It carries tickets from prefill to decode and retries, with no runtime of its own."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from itertools import product
from typing import Any

import httpx
from fastapi import FastAPI

import akv

from .chat import add_chat_api
from .engine import PAGE_TOKENS
from .fleet import Worker, ranked
from .wire import Messages, call

LEAST_ATTEMPTS = 3
# How long to wait for a worker's next message. The request may be queued, or the worker frozen.
TIMEOUT = httpx.Timeout(300, connect=5)
SILENCE = 10  # seconds without an event or a heartbeat, after which a worker's pages are forgotten

Pair = tuple[Worker, Worker]


class Router:
    def __init__(self, prefills: list[str], decodes: list[str]) -> None:
        self.prefills, self.decodes = list(map(Worker, prefills)), list(map(Worker, decodes))
        self.workers = self.prefills + self.decodes
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(timeout=TIMEOUT, limits=limits, trust_env=False)
        self.events = httpx.AsyncClient(timeout=SILENCE, limits=limits, trust_env=False)

    def choose(self, ids: list[int], tried: list[Pair]) -> tuple[Worker, Worker, str | None]:
        """Return the best pair of those tried least, and who has a longer prefix, if any does."""
        names = akv.Prompt(ids[:-1]).page_names(PAGE_TOKENS)  # the last token is always computed
        pairs = product(ranked(self.decodes), ranked(self.prefills, names))
        decode, prefill = min(pairs, key=tried.count)
        tried.append((decode, prefill))
        longest = max([prefill, *self.workers], key=lambda worker: worker.prefix(names))
        return prefill, decode, None if longest is prefill else longest.address

    async def generate(self, key: str, prompt: list[int], max_tokens: int) -> Messages:
        """Yield each token once. A retry prefills the reply so far too, and goes on from there."""
        ids, end, tried = list(prompt), len(prompt) + max_tokens, list[Pair]()
        attempts = max(LEAST_ATTEMPTS, len(self.prefills) * len(self.decodes))
        for attempt in range(attempts):
            prefill, decode, source = self.choose(ids, tried)
            for worker in prefill, decode:
                worker.requests.add(key)
                worker.served += 1
            try:
                offer = call(
                    self.http, prefill.url, key=key, attempt=attempt, ids=ids, source=source
                )
                async with aclosing(offer):
                    job = {"ticket": await anext(offer), "ids": ids, "max_tokens": end - len(ids)}
                    async with aclosing(call(self.http, decode.url, **job)) as steps:
                        step = await first_step(offer, steps)
                        prefill.requests.discard(key)
                        while not step["finish_reason"]:
                            ids.append(step["token"])
                            yield step
                            step = await anext(steps)
                await decode.catch_up(step["version"])  # so that the next turn finds this one
                yield step
                return
            except akv.AkvError as error:
                logging.warning("attempt %d of %s failed: %r", attempt, key, error)
                if error.retry == "give_up" or attempt == attempts - 1:
                    raise
            finally:
                for worker in prefill, decode:
                    worker.requests.discard(key)

    async def health(self, worker: Worker) -> Any:
        try:
            report = (await self.http.get(f"{worker.url}/health", timeout=5)).json()
        except httpx.HTTPError:
            return None
        stored = len(worker.pages) if worker.address else None
        return report | {"stored_pages": stored, "served": worker.served}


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
    router = Router(options.prefill, options.decode)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with router.http, router.events, asyncio.TaskGroup() as group:
            tasks = [group.create_task(worker.follow(router.events)) for worker in router.workers]
            yield
            for task in tasks:
                task.cancel()

    app = FastAPI(lifespan=lifespan)
    add_chat_api(app, options.model, options.context, router.generate)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        reports = await asyncio.gather(*map(router.health, router.workers))
        return {worker.url: each for worker, each in zip(router.workers, reports, strict=True)}

    return app
