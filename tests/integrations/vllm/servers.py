"""Real vLLM servers and the real vllm-router, on loopback."""

import json
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx

from tests.support import tiny_models
from tests.support.forks import preload, run_forked
from tests.support.inference import PATIENCE, Process, execute, free_port, until

preload("tests.integrations.vllm.serving")

REAL_MODEL = "distilbert/distilgpt2"
BLOCK = 32
CLAIM_TIMEOUT = 12
LOAD_TIMEOUT = 12

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
# What vllm-router sends to prefill.
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}

_models = tempfile.TemporaryDirectory(prefix="akv-models-")
_running = []


def tiny_model(model_type="llama", **config):
    """Return the folder of a model from `tiny_models.save`. Each is made once."""
    return _saved(model_type, json.dumps(config))


@cache
def _saved(model_type, config):
    folder = tempfile.mkdtemp(prefix=model_type, dir=_models.name)
    saved = run_forked(_save, folder, model_type, json.loads(config))
    assert saved.returncode == 0, saved.stderr
    return Path(folder)


def _save(folder, model_type, config):
    tiny_models.save(folder, model_type, **config)


def connector(policy="fail", **options):
    """Return akv's `--kv-transfer-config`."""
    timeouts = {"claim_timeout": CLAIM_TIMEOUT, "load_timeout": LOAD_TIMEOUT}
    return {
        "kv_connector": "AkvConnector",
        "kv_connector_module_path": "akv.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": timeouts | options,
    }


def body(prompt, params=None, **options):
    defaults = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    transfer = {} if params is None else {"kv_transfer_params": params}
    return defaults | {"prompt": prompt, "return_token_ids": True} | transfer | options


def answer_of(response):
    """Return each choice's tokens, and their log probabilities."""
    assert response.is_success, response.text
    choices = response.json()["choices"]
    return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]


class Endpoint(Process):
    """A process that answers OpenAI's API."""

    def __init__(self, log, port, *call, environment=None):
        super().__init__(log, *call, environment=environment)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        # A kept connection could be closed by the server just as it is used again.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, limits=limits, trust_env=False
        )

    def wait(self):
        def healthy():
            assert self.alive, self.log.read_text()[-12000:]
            with suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        until(healthy, PATIENCE)

    def post(self, prompt, params=None, **options):
        return self.http.post("/v1/completions", json=body(prompt, params, **options))

    def complete(self, prompt, params=None, **options):
        return answer_of(self.post(prompt, params, **options))

    @contextmanager
    def abandoned(self, prompt, params=None, **options):
        """Send a request, and hang up at the end of the block."""
        data = json.dumps(body(prompt, params, **options)).encode()
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                % (len(data), data)
            )
            yield


class Server(Endpoint):
    """`vllm serve`, with the connector that `transfer` names. Later flags override earlier ones."""

    def __init__(self, log, transfer=None, *flags, model=None, blocks=128, environment=None):
        self.model, port = model or tiny_model(), free_port()
        arguments = [
            str(self.model),
            *f"--host 127.0.0.1 --port {port} --enforce-eager --dtype float32".split(),
            *f"--max-model-len 1024 --max-num-seqs 4 --block-size {BLOCK}".split(),
            *f"--num-gpu-blocks-override {blocks} --kv-cache-memory-bytes {1 << 28}".split(),
            *("--max-num-batched-tokens", "200", "--disable-uvicorn-access-log"),
            *(["--kv-transfer-config", json.dumps(transfer)] if transfer else []),
            *map(str, flags),
        ]
        environment = {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1),
            "VLLM_SERVER_DEV_MODE": "1",  # for `call`
        } | (environment or {})
        super().__init__(log, port, _serve, arguments, environment=environment)

    def wait(self):
        super().wait()
        self.complete([5, 6], max_tokens=2)  # a first step can outlast `CLAIM_TIMEOUT`

    def prefill(self, prompt, **options):
        """Do a router's first half, and return the `kv_transfer_params` for decode."""
        response = self.post(prompt, FOR_PREFILL, **options | {"max_tokens": 1})
        assert response.is_success, response.text
        return response.json()["kv_transfer_params"]

    def call(self, method, *arguments):
        """Call a method of `plugin.worker.TorchWorker`, and return each rank's result."""
        response = self.http.post("/collective_rpc", json={"method": method, "args": arguments})
        assert response.is_success, response.text
        return response.json()["results"]

    @contextmanager
    def down(self):
        """Kill it, and start it again at the end of the block."""
        self.kill()
        try:
            yield
        finally:
            self.start()
            self.wait()

    @contextmanager
    def busy(self):
        """Fill its batch, so that a new request waits. Yield a function that counts those."""
        with self.abandoned([[5]] * 64, max_tokens=300):
            until(lambda: self.metric("num_requests_waiting") == 60)
            # Ours leave the queue four at a time.
            yield lambda: self.metric("num_requests_waiting") % 4

    @contextmanager
    def loading(self, tokens):
        """Check that the block makes it load exactly so many tokens, and that no load fails."""
        loaded, failures = self.loaded, self.failures
        yield
        with suppress(AssertionError):  # the metric can trail the answer
            until(lambda: self.loaded - loaded >= tokens, 20)
        assert (self.loaded - loaded, self.failures) == (tokens, failures)

    def forget(self):
        """Empty vLLM's own prefix cache, and wait until the stores have all that was published."""
        until(lambda: not self.metric("num_requests_running"))
        assert self.http.post("/reset_prefix_cache").json()["success"]
        until(self.is_empty)
        until(lambda: not self.metric("akv_open_transfers"))

    def has_unread_request(self):
        """Whether more than a health check waits in its sockets. Ask this while it is frozen."""
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        ours = [each for each in sockets if each[1].endswith(f":{self.port:04X}")]
        return any(int(each[4].split(":")[1], 16) > 300 for each in ours)

    def metric(self, name, label=""):
        pattern = rf"^vllm:{name}{{.*{label}.*}} (\S+)$"
        values = re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)
        assert values, name
        return sum(map(float, values))

    @property
    def loaded(self):
        """How many tokens the connector has been asked to load."""
        return self.metric("external_prefix_cache_hits_total")

    @property
    def failures(self):
        return re.findall(r"Receive failed with (\w+)", self.log.read_text())

    @property
    def expiries(self):
        """How many of its offers no decode has taken or declined in time."""
        return self.log.read_text().count("Send failed with TicketExpiredError")

    def is_empty(self):
        names = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
        return not any(map(self.metric, names))


def _serve(arguments):
    from tests.integrations.vllm.serving import (
        serve,  # only the fork server pays for importing vLLM
    )

    serve(arguments)


class Router(Endpoint):
    """vllm-router in front of one prefill and one decode server."""

    def __init__(self, log, prefill, decode, *flags):
        self.prefill, self.decode, port = prefill, decode, free_port()
        argv = [
            *(str(Path(sys.executable).with_name("vllm-router")), "--vllm-pd-disaggregation"),
            *("--prefill", prefill.url, "--decode", decode.url),
            *f"--host 127.0.0.1 --port {port} --worker-startup-check-interval 1".split(),
            *f"--prometheus-host 127.0.0.1 --prometheus-port {port + 1}".split(),
            *map(str, flags),
        ]
        super().__init__(log, port, execute, argv, environment={"no_proxy": "127.0.0.1"})


@contextmanager
def running(*endpoints):
    """Start these side by side, and wait until each answers. At the end, check and kill them."""
    with ExitStack() as stack:
        for endpoint in endpoints:
            endpoint.start()
            stack.callback(endpoint.kill)
            _running.append(endpoint)
            stack.callback(_running.remove, endpoint)
        for endpoint in endpoints:
            endpoint.wait()
        yield endpoints
        assert_no_block_in_use(endpoints)


def assert_no_block_in_use(endpoints=_running):
    for endpoint in endpoints:
        if isinstance(endpoint, Server) and endpoint.alive:
            until(endpoint.is_empty)


@contextmanager
def halfway(router, prompt, **options):
    """Hold a request between its prefill and its decode, by freezing decode until the block ends.

    Yields a future of the response.
    """
    with router.decode.frozen():
        response = in_background(router.post, prompt, **options)
        until(router.decode.has_unread_request)
        yield response


def in_background(function, *arguments, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def route(prefill, decode, prompt, **options):
    """Do what a router does, for a test that has none."""
    return decode.complete(prompt, prefill.prefill(prompt, **options), **options)
