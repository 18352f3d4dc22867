"""The code blocks of the docs, and a stage that supplies the names which they assume."""

import ast
import asyncio
import inspect
import re
import textwrap
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

import torch

import akv
from akv.runtime.control import keys
from tests.support.caches import AXES, SCOPE

ROOT = Path(__file__).parents[2]
TOKENS, PAGES = 48, 128
_FENCE = re.compile(r"^( *)```(python|py|toml)\b.*?\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    language: str
    code: str

    @property
    def name(self):
        return f"{self.page}: {self.code.splitlines()[0][:40]}"

    @property
    def names(self):
        return {node.id for node in ast.walk(ast.parse(self.code)) if isinstance(node, ast.Name)}


def blocks():
    return [
        Block(path.name, "toml" if language == "toml" else "python", textwrap.dedent(code))
        for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
        for _, language, code in _FENCE.findall(path.read_text())
    ]


class InjectedError(Exception):
    pass


class Allocator:
    """Stands in for an engine's own allocator, which knows nothing of leases."""

    def __init__(self, cache):
        self._cache, self.frees = cache, []

    def free(self, pages):
        self.frees.append((pages, self._cache.leased_pages))


class Stage:
    """Runs blocks in one namespace, and keeps the caches, pools and runtimes that they make.

    A *step* is a call that a block makes to start a transfer, to resize a request or to compute.
    `fault` is called at each with its number.
    """

    def __init__(self, folder, monkeypatch, redis_url):
        self.folder, self.stack, self._redis_url = folder, AsyncExitStack(), redis_url
        self.fault, self.steps = None, 0
        self.peer = None  # the transfer at the other end of `ticket`
        self.caches, self.pools, self.runtimes = [], [], []
        self.patch, self._playing = monkeypatch, False
        monkeypatch.chdir(folder)
        self._keep(akv.Cache, self.caches)
        self._keep(akv.PagePool, self.pools)
        self._keep(akv.Runtime, self.runtimes)
        for name in "send", "receive", "stream", "fetch", "publish":
            self._count(akv.Runtime, name)
        self._count(akv.PagePool, "resize")
        kv = [torch.ones(2, PAGES, 16, 2, 4) for _ in range(5)]
        self.cache = akv.Cache.from_tensors(kv, AXES)
        self.names = {
            "__name__": "snippet",
            **{each.__name__: each for each in (akv, asyncio, torch, partial, asynccontextmanager)},
            **dict.fromkeys(["compute", "prefill", "decode"], self._compute),
            **dict.fromkeys(["name", "commit", "tenant"], "text"),
            "kv": kv,
            "axes": AXES,
            "cache": self.cache,
            "scope": SCOPE,
            "layers": range(len(kv)),
            "pages": [4, 9, 2],
            "tokens": TOKENS,
            "token_ids": list(range(TOKENS)),
            "token": 17,
            "reply_ids": [17],
            "hint": None,
        }

    async def start(self, cache=None):
        """Start a runtime, by default on a cache of its own that is like the stage's."""
        cache = cache or akv.Cache.from_tensors([each + 1 for each in self.names["kv"]], AXES)
        return await self.stack.enter_async_context(akv.Runtime(cache, SCOPE, transport="tcp"))

    async def supply(self, block):
        """Make the pool, allocator, runtime and ticket that the block uses but does not make."""
        nodes = [node for node in ast.walk(ast.parse(block.code)) if isinstance(node, ast.Name)]
        made = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
        wanted, names = block.names - made - set(self.names), self.names
        if "pool" in wanted:
            names["pool"] = akv.PagePool(self.cache)
        if "allocator" in wanted:
            names["allocator"] = Allocator(self.cache)
        if "runtime" in wanted:
            names["runtime"] = await self.start(self.cache)
        if "ticket" in wanted:
            own, peer = names["runtime"], await self.start()
            source = peer if ".receive(" in block.code else own
            names["ticket"] = ticket = akv.Ticket("r", source=source.endpoint, tokens=TOKENS)
            self.peer = (peer.send if source is peer else peer.receive)(ticket, [0, 1, 2])

    async def run(self, block):
        """Run a block. If it runs a loop of its own or calls a server, it gets a thread."""
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(self.localized(block.code), block.name, "exec", flags)

        async def play():
            if code.co_flags & inspect.CO_COROUTINE:
                await eval(code, self.names)
            elif re.search(r"asyncio\.run\(|openai\.", block.code):
                await asyncio.to_thread(exec, code, self.names)
            else:
                exec(code, self.names)

        self._playing = True
        try:
            await asyncio.create_task(play())
        finally:
            self._playing = False

    def localized(self, text):
        """Put loopback, a server and files of our own in the place of those that the docs name."""
        if "redis://" in text:
            text = re.sub(r'redis://[^"?]*', self._redis_url(), text)
        text = re.sub(r'tcp://[^"]*', "tcp://127.0.0.1:0", text)
        text = re.sub(r"[\w*.-]+\.internal\b", "localhost", text).replace('"10.', '"127.')
        text = text.replace("peer://10.", "peer://127.")
        text = re.sub(r'NET_DEVICES=[^" ]*', "NET_DEVICES=lo", text)
        text = re.sub(r'"/(?=\w)', f'"{self.folder}/', text)
        text = re.sub(r"akv-public-\.\.\.", lambda _: repr(keys.Key.new()), text)
        for path in (self.folder / name for name in re.findall(r'"([^"]+\.key)"', text)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                keys.generate(path)
        for host in re.findall(r'(?:://|"(?=\d+\.\d+\.\d+\.\d))([^/:"?]+)', text):
            assert host.startswith("127."), f"the tests have no stand-in for {host}"
        return text

    async def check_nothing_leaked(self):
        """Call this while the stage's runtimes still run, since closing one ends its transfers."""
        allocator = self.names.get("allocator")

        def leaks():
            leased = [cache for cache in self.caches if cache.leased_pages]
            kept = [pool for pool in self.pools if any(s.allocated.any() for s in pool._spaces)]
            return leased + kept + ([allocator] if allocator and not allocator.frees else [])

        with suppress(TimeoutError):
            async with asyncio.timeout(10):  # only a test that has failed meets this
                while leaks():  # noqa: ASYNC110
                    await asyncio.sleep(0.002)
        assert not leaks()
        if allocator:
            assert allocator.frees == [(self.names["pages"], 0)], "once, and after the release"

    async def _compute(self, *_):
        self._step()
        await asyncio.sleep(0)

    def _step(self):
        if self._playing:
            self.steps += 1
            if self.fault:
                self.fault(self.steps)

    def _keep(self, kind, made):
        build = kind.__init__

        @wraps(build)
        def kept(instance, *arguments, **options):
            build(instance, *arguments, **options)
            made.append(instance)

        self.patch.setattr(kind, "__init__", kept)

    def _count(self, kind, name):
        method = getattr(kind, name)

        def counted(*arguments, **options):
            self._step()
            return method(*arguments, **options)

        self.patch.setattr(kind, name, counted)
