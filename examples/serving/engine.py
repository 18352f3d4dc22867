"""What both kinds of worker have: a model, its pages, a compute thread and a runtime."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import torch
from fastapi import FastAPI
from transformers import AutoModelForCausalLM
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash

import akv
from akv.integrations.transformers import PagedKV

PAGE_TOKENS = 16
FULL_REQUESTS = 4  # how many requests of the greatest length fit in the pool

Pages = dict[str, list[int]]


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
        self.runtime = akv.Runtime(
            self.kv.cache,
            akv.Scope(model=options.model, revision=revision),
            listen=f"tcp://{options.host}:0",
            key=options.key,
            peers=options.peers,
        )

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

    async def next_token(
        self,
        ids: list[int],
        pages: Pages,
        *,
        history: int = 0,
        on_layer: Callable[[int], None] = lambda _: None,
    ) -> int:
        def run() -> int:
            logits = self.kv.run(ids, pages, history=history, on_layer=on_layer, logits_to_keep=1)
            return int(logits[-1].argmax())

        return await asyncio.get_running_loop().run_in_executor(self.thread, run)


def worker_app(options: Namespace) -> tuple[FastAPI, Engine]:
    engine = Engine(options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine.runtime:  # it drains on SIGTERM, after uvicorn has finished its requests
            yield
            await asyncio.to_thread(engine.thread.shutdown)

    app = FastAPI(lifespan=lifespan)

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
