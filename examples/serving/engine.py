"""What both kinds of worker have: a model, its pages, a compute thread and a runtime."""

import asyncio
import hashlib
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

import torch
from fastapi import FastAPI, Response
from transformers import AutoModelForCausalLM
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash

import akv
from akv.integrations.transformers import PagedKV

from .wire import Messages, answer

PAGE_TOKENS = 16
FULL_REQUESTS = 4  # how many requests of the greatest length fit in the pool
MOST_EVENTS = 1024  # that may wait for a slow router
HEARTBEAT = 1.0

Pages = dict[str, list[int]]


def content_of(ids: list[int]) -> str:
    return hashlib.sha256(repr(ids).encode()).hexdigest()


class Engine:
    def __init__(self, options: Namespace) -> None:
        commit = extract_commit_hash(cached_file(options.model, CONFIG_NAME), None)
        if not (revision := commit or options.revision):  # other weights may be at the same path
            raise SystemExit(f"{options.model} is a folder: name its version with --revision")
        model = AutoModelForCausalLM.from_pretrained(
            options.model, revision=commit, dtype=torch.float32
        )
        stop = model.generation_config.eos_token_id
        self.stop_tokens = [stop] if isinstance(stop, int) else stop or []
        self.kv = PagedKV(model, FULL_REQUESTS * -(-options.context // PAGE_TOKENS), PAGE_TOKENS)
        self.pool = akv.PagePool(self.kv.cache)
        self.thread = ThreadPoolExecutor(max_workers=1)  # `pages` relies on a single thread
        # After recurrent state, `PagedKV` runs a token at a time, which is slower than a prefill.
        reusable = "state" not in self.kv.cache.groups
        self.runtime = akv.Runtime(
            self.kv.cache,
            akv.Scope(model=options.model, revision=revision),
            listen=f"tcp://{options.host}:0",
            key=options.key,
            peers=options.peers,
            stores=[f"memory://?max_bytes={options.memory}"] if reusable else [],
        )
        self.version = 0  # how often the memory tier has changed

    @asynccontextmanager
    async def pages(self, tokens: int, *, history: int) -> AsyncIterator[Pages]:
        """Allocate a request's pages, and free them once nothing can write to them any more."""
        pages = await self.pool.allocate(tokens, history=history)
        try:
            yield pages
        finally:
            # The pool waits for transfers, but not for the compute thread, which a cancellation
            # does not stop. So queue the free on that thread, behind any work that still writes.
            loop = asyncio.get_running_loop()
            self.thread.submit(loop.call_soon_threadsafe, self.pool.free, pages)

    def next_token(
        self,
        ids: list[int],
        pages: Pages,
        *,
        history: int = 0,
        on_layer: Callable[[int], None] = lambda _: None,
    ) -> asyncio.Future[int]:
        def run() -> int:
            logits = self.kv.run(ids, pages, history=history, on_layer=on_layer, logits_to_keep=1)
            return int(logits[-1].argmax())

        return asyncio.get_running_loop().run_in_executor(self.thread, run)

    def count(self, _: akv.StoreEvent) -> None:
        self.version += 1

    async def events(self, stopping: Callable[[], bool]) -> Messages:
        """Tell a router which pages the memory tier has, and then which it stores and removes.

        This ends if the router falls too far behind. The router then subscribes again.
        """
        backlog: list[akv.StoreEvent] = []
        group, changed = next(iter(self.kv.cache.groups)), asyncio.Event()  # one group is enough

        def note(event: akv.StoreEvent) -> None:
            if event.group == group and len(backlog) < MOST_EVENTS:
                backlog.append(event)
            changed.set()

        stop = self.runtime.watch(note)
        try:
            while len(backlog) < MOST_EVENTS and not stopping():
                pages = {name.hex(): e.kind == "stored" for e in backlog for name in e.names}
                backlog.clear()
                changed.clear()
                yield {"address": self.runtime.address, "version": self.version, "pages": pages}
                with suppress(TimeoutError):  # an empty message shows that the worker is alive
                    await asyncio.wait_for(changed.wait(), HEARTBEAT)
        finally:
            stop()


def worker_app(options: Namespace) -> tuple[FastAPI, Engine]:
    engine = Engine(options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine.runtime:  # it drains on SIGTERM, after uvicorn has finished its requests
            engine.runtime.watch(engine.count)
            yield
            await asyncio.to_thread(engine.thread.shutdown)

    app = FastAPI(lifespan=lifespan)

    @app.post("/events")
    async def events(_: dict[str, Any]) -> Response:  # a `Reply` needs the body to have been read
        # uvicorn waits for every open response before it exits, so this one has to end by itself.
        return answer(engine.events(lambda: app.state.server.should_exit))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {
            "free_pages": engine.pool.free_pages,
            "leased_pages": engine.kv.cache.leased_pages,
            "held": [str(held) for held in engine.runtime.held()],
            "paths": engine.runtime.statistics().paths,
            "loop": type(asyncio.get_running_loop()).__module__,
        }

    return app, engine
