"""Real SGLang servers on a CPU, and SGLang's own router."""

import json
import math
import os
import secrets
import socket
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.integrations.sglang import probe
from tests.integrations.sglang.launch import launch
from tests.integrations.sglang.probe import Rank
from tests.support import tiny_models
from tests.support.forks import run_forked
from tests.support.inference import PATIENCE, Process, execute, free_port, until

HOST = "127.0.0.1"
PAGE, CHUNK = 16, 64
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # of the tiny Llama: K and V, layers, heads, their size, float32
ROLES = "prefill", "decode"
# Servers on one host use shared slots. With this, a writer reaches the pages, as it does by RDMA.
OVER_NIXL = {"AKV_TRANSPORT_OPTIONS": '{"engine_config": "TLS=tcp"}', "AKV_STAGE_BELOW": "0"}

# SGLang reads some of these as it is imported, so the fork server must have them too.
os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * 8),  # unused, but it lets ranks share a NUMA node
    SGLANG_HOST_IP=HOST,
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",  # or a first step with several ranks compiles for a minute
    HF_HUB_OFFLINE="1",
)
_ON_CPU = """--device cpu --dtype float32 --attention-backend torch_native
    --sampling-backend pytorch --grammar-backend none"""
_SMALL = f"""--context-length 2048 --max-total-tokens 4096 --max-running-requests 8
    --page-size {PAGE} --chunked-prefill-size {CHUNK}"""
_THRIFTY = "--sleep-on-idle --skip-server-warmup"


class Endpoint(Process):
    """A server or a router, as a client sees it."""

    def __init__(self, log, port, *call, environment=None):
        super().__init__(log, *call, environment=environment)
        self.port, self.url = port, f"http://{HOST}:{port}"
        # A connection that is kept could be one to a server that has since been killed.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, limits=limits, trust_env=False
        )

    def start(self):
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "run this under tests/integrations/sglang/isolated"
        super().start()

    def wait_for(self, path):
        def answers():
            assert self.alive, self.log.read_text()[-8000:]
            with suppress(httpx.TransportError):
                return self.http.get(path).is_success

        until(answers, PATIENCE)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response

    def generate(self, prompt, **options):
        """Return SGLang's reply for each choice of each prompt."""
        return replies_of(self.http.post("/generate", json=request(prompt, **options)))

    def complete(self, prompt, **options):
        """Return each choice's tokens, and their log probabilities."""
        return answer_of(self.generate(prompt, **options))

    @contextmanager
    def abandoned(self, prompt):
        """Send a request, and hang up at the end of the block."""
        data = json.dumps(request(prompt)).encode()
        with socket.create_connection((HOST, self.port)) as client:
            client.sendall(
                b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (len(data), data)
            )
            yield


class Server(Endpoint):
    """One SGLang server. Later `flags` override earlier ones, and the defaults.

    Args:
        role: "prefill", "decode", or None for a server that does both.
        prepare: Called before SGLang starts, with effect on all of the server's processes.
        gated: Put a `tests.support.gate.Gate` in front of akv's writes, as `Rank.gate`.
        fresh: Start it as a user does, with `sglang serve` and a warm-up, and fork nothing.
    """

    def __init__(
        self,
        log,
        model,
        role=None,
        *flags,
        backend="akv",
        tp=1,
        environment=None,
        prepare=None,
        gated=False,
        fresh=False,
    ):
        port = free_port()
        self.bootstrap_port, self.ranks, self._name = port + 1, tp, f"sglang-{port}"
        arguments = f"{_ON_CPU} {_SMALL} --host {HOST} --port {port} --tp-size {tp}".split()
        key = secrets.token_hex()  # SGLang pauses and updates its weights only for an admin
        arguments += ["--model-path", str(model), "--admin-api-key", key]
        if role:
            arguments += ["--disaggregation-mode", role]
            arguments += ["--disaggregation-transfer-backend", backend]
            arguments += ["--disaggregation-bootstrap-port", str(self.bootstrap_port)]
        if role == "decode":  # the default is a pool of memory that CUDA has pinned
            arguments += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        variables = {probe.ADDRESS: self._name} | ({probe.GATED: "1"} if gated else {})
        if fresh:
            call = execute, [Path(sys.executable).with_name("sglang"), "serve", *arguments, *flags]
        else:
            call = launch, [*arguments, *_THRIFTY.split(), *flags], tp + 1, prepare
            # Otherwise the router's first look at a server takes a forward pass and a second.
            variables["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
        super().__init__(log, port, *call, environment=variables | (environment or {}))
        self.http.headers["Authorization"] = f"Bearer {key}"

    def wait(self):
        self.wait_for("/ready")

    def restart(self):
        self.kill()
        self.start()
        self.wait()

    def ask(self, function, *arguments):
        """Return `function(rank, *arguments)` from each scheduler. See `probe.Rank`."""
        return [self.ask_rank(rank, function, *arguments) for rank in range(self.ranks)]

    def ask_rank(self, rank, function, *arguments):
        return probe.ask(self._name, rank, function, *arguments)

    def has_frozen(self):
        children = psutil.Process(self.pid).children()
        return any(each.status() == psutil.STATUS_STOPPED for each in children)

    def is_empty(self):
        return all(self.ask(Rank.is_empty))

    def wipe(self):
        """Forget every prefix, and fill every page with zeros."""
        until(self.is_empty)
        self.post("/flush_cache")
        self.ask(Rank.wipe)

    @contextmanager
    def stopping_after(self, steps):
        """Hold the schedulers before they begin one more forward pass than `steps`."""
        self.ask(Rank.allow_steps, steps)
        try:
            yield
        finally:
            self.ask(Rank.allow_steps, math.inf)

    def is_held(self):
        return all(self.ask(getattr, "held"))

    def moved_bytes(self, kind):
        """Count what akv has moved in all ranks' transfers of a kind, "send" or "receive"."""
        return sum(each.bytes.get(kind, 0) for each in self.ask(Rank.statistics))

    def outcomes(self, kind):
        """Count all ranks' transfers of a kind by their outcome: "ok", or an error's name."""
        ranks = (each.transfers.get(kind, {}) for each in self.ask(Rank.statistics))
        return sum(map(Counter, ranks), Counter())


class Router(Endpoint):
    def __init__(self, log, prefill, decode, *flags):
        port = free_port()
        command = f"""-m sglang_router.launch_router --pd-disaggregation
            --prefill {prefill.url} {prefill.bootstrap_port} --decode {decode.url}
            --host {HOST} --port {port} --prometheus-host {HOST} --prometheus-port {port + 1}
            --worker-startup-check-interval 1"""
        super().__init__(log, port, execute, [sys.executable, *command.split(), *flags])

    def wait(self):
        self.wait_for("/readiness")


class Pair(NamedTuple):
    prefill: Server
    decode: Server
    router: Router

    def is_empty(self):
        return self.prefill.is_empty() and self.decode.is_empty()

    def complete(self, prompt, **options):
        """As `Endpoint.complete`, through the router, with proof that akv carried the cache."""
        with self.carrying():
            return self.router.complete(prompt, **options)

    @contextmanager
    def carrying(self):
        """Check that akv moves bytes from prefill to decode, and that every page comes back."""
        sent, received = self.prefill.moved_bytes("send"), self.decode.moved_bytes("receive")
        yield
        until(self.is_empty)
        assert self.prefill.moved_bytes("send") > sent
        assert self.decode.moved_bytes("receive") > received


@contextmanager
def routed(prefill, decode, *flags):
    """Put a router in front of two running servers. It hides no failure, and remembers none."""
    log = decode.log.with_name(f"router-{prefill.port}-{decode.port}.log")
    plain = "--disable-retries", "--disable-health-check", "--disable-circuit-breaker"
    with running(Router(log, prefill, decode, *plain, *flags)) as [router]:
        yield Pair(prefill, decode, router)


@contextmanager
def serving(logs, model, *flags, **options):
    """Run a `Pair` whose servers are alike. The arguments are those of `Server`."""
    servers = [Server(logs / f"{role}.log", model, role, *flags, **options) for role in ROLES]
    with running(*servers), routed(*servers) as pair:
        yield pair


@contextmanager
def running(*processes):
    with ExitStack() as stack:
        for process in processes:
            stack.callback(process.kill)
            process.start()
        for process in processes:
            process.wait()
        yield processes


def save_model(folder, *arguments, **config):
    """As `tiny_models.save`, in a process that has transformers imported already."""
    saved = run_forked(partial(tiny_models.save, folder, *arguments, **config))
    assert saved.returncode == 0, saved.stderr
    return folder


def request(prompt, *, tokens=6, sampling=None, **fields):
    """The body for /generate. `prompt` is a list of tokens, or a list of such lists."""
    greedy = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": greedy | (sampling or {})}
    return body | {"return_logprob": True} | fields


def replies_of(response):
    assert response.is_success, response.text
    replies = response.json()
    return replies if isinstance(replies, list) else [replies]


def answer_of(replies):
    return [
        (each["output_ids"], [row[0] for row in each["meta_info"]["output_token_logprobs"]])
        for each in replies
    ]
