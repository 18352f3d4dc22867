"""One of the demo's processes. It plays prefill, decode or the reference, as it is asked."""

import asyncio
import hashlib
import random
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash

import akv
from akv.cli.children import serve
from akv.integrations.common.checkpoint import digest_of
from akv.integrations.transformers import PagedKV, cache_argument

_PAGE_TOKENS = 8
_SPARE = 3  # times the pages that the prompt needs


class DemoWorker:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def load(self, name: str) -> None:
        try:
            commit = extract_commit_hash(cached_file(name, CONFIG_NAME), None)  # a folder has none
            self._tokenizer = AutoTokenizer.from_pretrained(name, revision=commit)
            self._model = AutoModelForCausalLM.from_pretrained(
                name, revision=commit, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"could not load the model {name!r}: {error}") from error
        self._scope = akv.Scope(model=name, revision=commit or _fingerprint(Path(name)))
        stop = self._model.generation_config.eos_token_id
        self._stop = [stop] if isinstance(stop, int) else list(stop or [])

    async def tokenize(self, prompt: str, new_tokens: int) -> list[int]:
        if self._tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            encoded = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        else:
            encoded = self._tokenizer(prompt)
        ids = list(encoded["input_ids"])
        if not ids:
            raise ValueError("the prompt is empty")
        limit = getattr(self._model.config, "max_position_embeddings", None)
        if limit is not None and len(ids) + new_tokens > limit:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, and this model takes {limit - new_tokens} "
                f"before a reply of {new_tokens}"
            )
        return ids

    async def generate(self, ids: list[int], new_tokens: int) -> dict[str, Any]:
        """The reference: transformers' own greedy search, with nothing of akv in it."""
        # A fresh config, or the checkpoint's repetition penalty would make it not quite greedy.
        self._model.generation_config = GenerationConfig(eos_token_id=self._stop or None)
        prompt = torch.tensor([ids])
        output = self._model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens
        )
        return self._reply(output[0, len(ids) :].tolist())

    async def start(self, tokens: int, stores: list[str]) -> str:
        pages = _SPARE * (tokens // _PAGE_TOKENS + 1)
        self._kv = PagedKV(self._model, pages, _PAGE_TOKENS, states=1)
        self._pool = akv.PagePool(self._kv.cache)
        self._kv.run([0], warming := await self._pool.allocate(1))  # a first run is slower
        self._pool.free(warming)
        # A pool that has been serving for a while has its free pages all over.
        taken = await self._pool.allocate(tokens=pages * _PAGE_TOKENS, history=0)
        self._pool.free({g: random.sample(t, len(t) // _SPARE or 1) for g, t in taken.items()})
        try:
            runtime = akv.Runtime(self._kv.cache, self._scope, stores=stores)
            self._runtime = await self._exits.enter_async_context(runtime)
        except akv.ConfigError as error:
            raise ValueError(str(error)) from error
        return runtime.endpoint

    async def connect(self, source: str) -> None:
        await self._runtime.connect(source)

    async def admit(self, ids: list[int]) -> dict[str, Any]:
        self._ids, content = ids, hashlib.sha256(repr(ids).encode()).hexdigest()
        source = self._runtime.endpoint
        self._ticket = akv.Ticket("demo", source=source, tokens=len(ids), content=content)
        return self._ticket.to_dict()

    async def prefill(self, stream: bool) -> dict[str, float]:
        """Prefill and send. The times are on the monotonic clock, which processes share."""
        loop, prompt = asyncio.get_running_loop(), akv.Prompt(self._ids, key="demo")
        pages = await self._pool.allocate(len(prompt), history=0)
        opened = self._runtime.stream(self._ticket) if stream else None

        def on_layer(layer: int) -> None:
            if opened is not None:
                loop.call_soon_threadsafe(partial(opened.feed, pages, layers=[layer]))

        def run() -> tuple[int, float]:
            logits = self._kv.run(
                self._ids[cached:], pages, history=cached, on_layer=on_layer, logits_to_keep=1
            )
            return int(logits[-1].argmax()), time.monotonic()

        started = time.monotonic()
        offer = await self._runtime.lookup(prompt, tokens=len(prompt) - 1)  # the last gives logits
        if "state" in self._kv.cache.groups and offer < len(prompt) - 1:
            offer = 0  # after recurrent state, `PagedKV` runs the rest slowly, a token at a time
        cached = (await self._runtime.fetch(prompt, pages, tokens=offer)).tokens
        token, ended = await asyncio.to_thread(run)
        if opened is not None:
            opened.finish(aux={"first_token": token})  # every layer has been fed
        await (opened or self._runtime.send(self._ticket, pages, aux={"first_token": token}))
        if self._runtime.statistics().stores:
            await self._runtime.publish(
                prompt, pages, tokens=len(prompt), have=cached, history=cached
            )
        self._pool.free(pages)
        return {"started": started, "ended": ended, "cached": cached}

    async def time_whole_prefill(self) -> float:
        """Return the seconds that the same prompt takes with nothing reused."""
        pages, started = await self._pool.allocate(len(self._ids), history=0), time.monotonic()
        await asyncio.to_thread(self._kv.run, self._ids, pages, logits_to_keep=1)
        self._pool.free(pages)
        return time.monotonic() - started

    async def receive(self, ticket: dict[str, Any]) -> None:
        self._ticket = akv.Ticket.from_dict(ticket)
        self._pages = await self._pool.allocate(self._ticket.tokens)
        # There is no timeout, since prefill may be slow and the router notices if it dies.
        self._receive = self._runtime.receive(self._ticket, self._pages, timeout=None)

    async def arrival(self) -> dict[str, Any]:
        result = await self._receive
        at = time.monotonic()
        pages = sum(page != akv.NO_PAGE for table in self._pages.values() for page in table)
        (path,) = self._runtime.statistics().paths
        return {"at": at, "bytes": result.bytes, "pages": pages, "path": path}

    async def decode(self, new_tokens: int) -> dict[str, Any]:
        ids = [self._receive.result().aux["first_token"]]
        past = await asyncio.to_thread(self._kv.load, self._pages, self._ticket.tokens)
        self._pool.free(self._pages)
        while len(ids) < new_tokens and ids[-1] not in self._stop:
            ids.append(await asyncio.to_thread(self._step, ids[-1], past))
        return self._reply(ids)

    async def stop(self) -> None:
        await self._exits.aclose()

    @torch.inference_mode()
    def _step(self, token: int, past: Any) -> int:
        cache = {cache_argument(self._model): past}
        output = self._model(torch.tensor([[token]]), use_cache=True, **cache)
        return int(output.logits[0, -1].argmax())

    def _reply(self, ids: list[int]) -> dict[str, Any]:
        return {"ids": ids, "text": self._tokenizer.decode(ids, skip_special_tokens=True)}


def _fingerprint(folder: Path) -> str:
    """Hash a local checkpoint, which has no commit, so that a store never mixes two of them."""
    config = hashlib.sha256((folder / CONFIG_NAME).read_bytes()).hexdigest()
    return config + digest_of(folder, Path(HF_HOME, "akv", "digests"))


if __name__ == "__main__":
    asyncio.run(serve(DemoWorker()))
