"""Real vLLM servers on loopback, and a router like those made for vLLM's NIXL connector."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

MODEL = "distilbert/distilgpt2"
BLOCK = 32
CLAIM_TIMEOUT = 12
LOAD_TIMEOUT = 12
PATIENCE = 900

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker then needs no process of its own
}
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def connector(policy="fail", **options):
    timeouts = {"claim_timeout": CLAIM_TIMEOUT, "load_timeout": LOAD_TIMEOUT}
    return {
        "kv_connector": "AkvConnector",
        "kv_connector_module_path": "akv.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": timeouts | options,
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def new_prompt(tokens, vocabulary=1000):
    """It is in no server's prefix cache."""
    return random.choices(range(3, vocabulary), k=tokens)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)


class Server:
    def __init__(self, log, transfer=None, *flags, model=MODEL, mebibytes=128):
        self.log, self.port = log, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self._command = [
            *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)),
            *f"--host 127.0.0.1 --port {self.port} --enforce-eager --dtype float32".split(),
            *f"--max-model-len 1024 --max-num-seqs 4 --block-size {BLOCK}".split(),
            *["--max-num-batched-tokens", "200", "--gpu-memory-utilization", "0.05"],
            *["--kv-cache-memory-bytes", str(mebibytes << 20)],
            *(["--kv-transfer-config", json.dumps(transfer)] if transfer else []),
            *flags,
        ]

    def start(self):
        environment = os.environ | ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self):
        def healthy():
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            with suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        until(healthy, PATIENCE)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def post(self, prompt, params=None, **options):
        return self.http.post("/v1/completions", json=body(prompt, params, **options))

    def complete(self, prompt, params=None, **options):
        """Return each choice's tokens, and their log probabilities."""
        response = self.post(prompt, params, **options)
        assert response.is_success, response.text
        choices = response.json()["choices"]
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]

    def prefill(self, prompt, **options):
        response = self.post(prompt, FOR_PREFILL, **options | {"max_tokens": 1})
        assert response.is_success, response.text
        return response.json()["kv_transfer_params"]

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

    def metric(self, name):
        pattern = rf"^vllm:{name}{{.*}} (\S+)$"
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

    def is_empty(self):
        names = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
        return not any(map(self.metric, names))


@contextmanager
def running(*servers):
    with ExitStack() as stack:
        for server in servers:
            server.start()
            stack.callback(server.kill)
        for server in servers:
            server.wait()
            server.complete([5, 6], max_tokens=2)  # a first step can outlast `CLAIM_TIMEOUT`
        yield servers


def body(prompt, params=None, **options):
    fixed = {"prompt": prompt, "kv_transfer_params": params, "return_token_ids": True}
    return {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True} | fixed | options


def route(prefill, decode, prompt, **options):
    return decode.complete(prompt, prefill.prefill(prompt, **options), **options)


def same(answer):
    """Equal tokens could be luck. Log probabilities move with any wrong block."""
    return [(tokens, pytest.approx(logprobs, abs=2e-3)) for tokens, logprobs in answer]
