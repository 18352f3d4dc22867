"""The serving example's processes, on a tiny model whose forward passes a test can hold up."""

import asyncio
import ctypes
import os
import re
import runpy
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import httpx
import openai
import tokenizers
import torch
import transformers

from tests.chaos.network import enter
from tests.support.forks import forks, preload

preload(__name__, "uvicorn", "transformers.models.llama.modeling_llama")
preload(*(f"examples.serving.{role}" for role in ("router", "prefill", "decode")))

CONTEXT, PAGES = 128, 32
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, but httpx's default is slow to make


class Model:
    """A random model with a token for each byte, so that wide characters are split.

    A `plain` one replies only in ASCII, so that a reply has the same ids in the next turn.
    """

    def __init__(self, folder, plain=False, window=None):
        self.name, self.expected = str(folder), cache(self._generate)
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(
            tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
        )
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE + " " * plain
        )
        kind = partial(transformers.MistralConfig, sliding_window=window)
        config = (kind if window else transformers.LlamaConfig)(
            vocab_size=257,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            initializer_range=1.0,
            eos_token_id=256,
        )
        torch.manual_seed(0)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        if plain:
            self.model.lm_head.weight.data[alphabet.index("~") + 1 :] = 0
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _generate(self, prompt, max_tokens, earlier=()):
        """What transformers' own greedy search says: the text, why it ended, and the usage."""
        encoded = self.tokenizer.apply_chat_template(messages(*earlier, prompt))
        ids = torch.tensor([encoded["input_ids"]])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, pad_token_id=256
        )[0].tolist()
        reply = output[ids.shape[1] :]
        text = self.tokenizer.decode(reply, skip_special_tokens=True)
        return text, "stop" if reply[-1] == 256 else "length", ids.shape[1], len(reply), len(output)


def messages(*texts):
    """The user speaks first, and then every other time."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


async def until(condition):
    """Return the first true result. Only a test that has failed meets the deadline."""
    async with asyncio.timeout(60):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


class Gate:
    """Stops forward passes at one place in the model, and counts them."""

    def __init__(self, folder, kind):
        self._closed, self._passes = folder / f"{kind}.closed", folder / f"{kind}.passes"
        self._passes.touch()

    def reset(self):
        self._passes.write_text("")

    def close(self):
        self.reset()
        self._closed.touch()

    def open(self):
        self._closed.unlink(missing_ok=True)

    def passes(self):
        return list(map(int, self._passes.read_text().split()))

    async def reached(self):
        """Return the id of the first process to get here since the gate closed."""
        return (await until(self.passes))[0]

    def wait(self):
        with self._passes.open("a") as file:
            file.write(f"{os.getpid()}\n")
        while self._closed.exists():
            time.sleep(0.005)


class Command:
    """One run of `python -m examples.serving`."""

    def __init__(self, model, folder, *arguments, namespace=None):
        folder.mkdir(exist_ok=True)
        self.model, self._log, self._namespace = model, folder / "log", namespace
        self._log.touch()
        self.gates = {kind: Gate(folder, kind) for kind in ("prefill", "decode", "last layer")}
        common = "--model", model.name, "--revision", 1, "--context", CONTEXT, "--port", 0
        arguments = [*common, *arguments]
        self.process = forks().Process(
            target=_run, args=(list(map(str, arguments)), self.gates, self._log, namespace)
        )
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for gate in self.gates.values():
            gate.open()
        self.process.kill()  # its workers follow
        self.process.join()
        print(self.output())

    def output(self):
        return self._log.read_text()

    def urls(self, role=r"\w+"):
        found = re.findall(rf"{role} \(pid (\d+)\) at (\S+)\n", self.output())
        return {int(pid): url for pid, url in found}

    async def started(self, role="router"):
        await until(lambda: self.urls(role) or self.process.exitcode is not None)
        assert self.process.exitcode is None, self.output()
        (self.url,) = self.urls(role).values()
        if role == "router":
            following = until(self._follows_its_workers)
            await (following if self._namespace is None else inside(self._namespace, following))
        return self

    async def _follows_its_workers(self):
        reports = (await self.own_health()).values()
        return all(each and each["stored_pages"] is not None for each in reports)

    async def exit_status(self):
        await until(lambda: self.process.exitcode is not None)
        return self.process.exitcode

    def client(self):
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=_TLS)
        return openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=http
        )

    async def own_health(self):
        async with httpx.AsyncClient(trust_env=False, verify=_TLS, timeout=60) as http:
            return (await http.get(f"{self.url}/health")).json()

    async def health(self):
        """Return the health of each worker that answers, by its process id."""
        report = await self.own_health()
        return {pid: report[url] for pid, url in self.urls().items() if report.get(url)}

    async def pages(self, pid):
        health = (await self.health()).get(pid)
        return health and (health["free_pages"], health["leased_pages"])

    async def all_pages_return(self, workers):
        async def idle():
            reports = (await self.health()).values()
            found = [(each["free_pages"], each["leased_pages"], each["held"]) for each in reports]
            return found == [(PAGES, 0, [])] * workers

        await until(idle)


async def turn(command, prompt, max_tokens, earlier=(), stream=True, **options):
    """Return what `Model.expected` does, and how many tokens were reused."""
    async with command.client() as client:
        request = {"model": command.model.name, "messages": messages(*earlier, prompt)}
        create = partial(client.chat.completions.create, **request | options, max_tokens=max_tokens)
        if stream:
            chunks = await create(stream=True, stream_options={"include_usage": True})
            *chunks, last = [chunk async for chunk in chunks]
            choices = [chunk.choices[0] for chunk in chunks]
            assert choices[0].delta.role == "assistant"
            assert not any(choice.finish_reason for choice in choices[:-1])
            text, choice = "".join(choice.delta.content for choice in choices), choices[-1]
        else:
            (choice,) = (last := await create()).choices
            text = choice.message.content
    counts = last.usage.prompt_tokens, last.usage.completion_tokens, last.usage.total_tokens
    return (text, choice.finish_reason, *counts), last.usage.prompt_tokens_details.cached_tokens


def is_listening(url, pid="self"):
    return "0A" in _states(url, pid)


def is_connected(url):
    """Whether the server has yet to close some connection, besides that of its events."""
    return sum(state in ("01", "08") for state in _states(url, "self")) > 1


def _states(url, pid):
    """Return the TCP states of the server's sockets, as seen in that process's namespace."""
    host, port = url.removeprefix("http://").split(":")
    local = f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{int(port):04X}"
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines())
    return [row[3] for row in rows if row[1] == local]


async def inside(namespace, coroutine):
    """Run a coroutine on a new thread that has joined a network namespace."""

    def run():
        with open(f"/proc/{namespace}/ns/net") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        return asyncio.run(asyncio.wait_for(coroutine, 60))

    thread = ThreadPoolExecutor(1)
    result = asyncio.wrap_future(thread.submit(run))
    thread.shutdown(wait=False)
    return await result


def _run(arguments, gates, log, namespace):
    if namespace is not None:
        enter(namespace)
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)

    def hold_up(module, inputs):
        layer = getattr(getattr(module, "self_attn", None), "layer_idx", None)
        if layer == 1:
            gates["prefill" if inputs[0].shape[1] > 1 else "decode"].wait()
        elif layer == 2:
            gates["last layer"].wait()

    torch.nn.modules.module.register_module_forward_pre_hook(hold_up)
    torch.set_num_threads(1)
    sys.argv[1:] = arguments
    runpy.run_module("examples.serving", run_name="__main__")
