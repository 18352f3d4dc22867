"""Compare akv with SGLang's own NIXL back end: tokens, time to the first token, and idle CPU.

    tests/integrations/sglang/isolated .venv-sglang/bin/python -m tests.integrations.sglang.measure

Both get the same requests through the router, in turn. Arguments that this does not know go to
every server, such as `--page-size 1`. All servers have `--sleep-on-idle`. The NIXL back end still
spins a thread in each, which slows its own forward passes on a machine with few cores.
"""

import argparse
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import ROLES, Server, routed, running, save_model
from tests.support.inference import new_prompt, same, until

# Its cache has 64 KiB for each token, and the rest of it is small so that a CPU is quick.
MODEL = {
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
FLAGS = "--chunked-prefill-size", "256"

# A prompt that prefill has cached takes one forward pass, so little of its transfer is hidden.
CASES = [(64, False), (1024, False), (1024, True)]
PATHS = {
    "with default settings on one host": {"akv": {}, "nixl": {}},
    "over TCP": {
        "akv": {"AKV_TRANSPORT_OPTIONS": '{"engine_config": "TLS=tcp"}'},
        "nixl": {"UCX_TLS": "tcp"},
    },
}
IDLE_SECONDS = 5


@contextmanager
def thawed(pair):
    """Only one pair runs at a time, or the other's spinning would be counted against it."""
    for process in pair:
        process.signal(signal.SIGCONT)
    time.sleep(0.2)  # for the timers that have run out meanwhile
    yield
    until(pair.is_empty)
    for process in pair:
        process.signal(signal.SIGSTOP)


def first_token(pair, prompt, cached):
    """Return the milliseconds to the first token, and the answer to a longer request."""
    if cached:
        pair.router.complete(prompt, tokens=1)
        until(pair.is_empty)
    started = time.perf_counter()
    pair.router.complete(prompt, tokens=1)
    milliseconds = 1000 * (time.perf_counter() - started)
    return milliseconds, pair.router.complete(prompt, tokens=4)


def compare(pairs, tokens, cached, rounds):
    times = {backend: [] for backend in pairs}
    for number in range(1 + rounds):
        prompt, answers = new_prompt(tokens), {}
        for backend in sorted(pairs, reverse=number % 2):
            with thawed(pairs[backend]):
                milliseconds, answers[backend] = first_token(pairs[backend], prompt, cached)
            if number:  # the first round warms up
                times[backend].append(milliseconds)
        assert answers["akv"] == same(answers["nixl"])
    times["akv less nixl"] = [a - b for a, b in zip(times["akv"], times["nixl"], strict=True)]
    print(f"  {tokens} tokens{', cached on prefill' if cached else ''}: equal answers")
    for name, each in times.items():
        low, median, high = statistics.quantiles(each, n=4)
        print(f"    {name}: first token {median:.0f} ms (quartiles {low:.0f}, {high:.0f})")


def cpu_seconds(server):
    parent = psutil.Process(server.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [parent, *parent.children(recursive=True)])


def report_idle_cpu(backend, pair):
    with thawed(pair):
        before = cpu_seconds(pair.prefill), cpu_seconds(pair.decode)
        time.sleep(IDLE_SECONDS)
        prefill = (cpu_seconds(pair.prefill) - before[0]) / IDLE_SECONDS
        decode = (cpu_seconds(pair.decode) - before[1]) / IDLE_SECONDS
    print(f"  {backend}, idle: prefill {prefill:.0%} of a core, decode {decode:.0%}")


@contextmanager
def frozen_pair(logs, model, flags, backend, environment):
    # A peer that is frozen between its turns must not be taken for dead.
    environment = environment | {
        "AKV_PEER_TIMEOUT": "1h",
        "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "1000",
    }
    options = {"backend": backend, "environment": environment}
    servers = [
        Server(logs / f"{backend}-{role}.log", model, role, *flags, **options) for role in ROLES
    ]
    with running(*servers), routed(*servers) as pair:
        with thawed(pair):
            pair.router.complete(new_prompt(8))
        yield pair


def measure(logs, flags, rounds):
    model = save_model(logs / "model", **MODEL)
    for title, environments in PATHS.items():
        with ExitStack() as stack:
            pairs = {
                backend: stack.enter_context(frozen_pair(logs, model, flags, backend, environment))
                for backend, environment in environments.items()
            }
            with thawed(pairs["akv"]):
                [[path]] = (each.paths for each in pairs["akv"].decode.ask(Rank.statistics))
            print(f"Both {title} (akv's path is {path})")
            for tokens, cached in CASES:
                compare(pairs, tokens, cached, rounds)
            for backend, pair in pairs.items():
                report_idle_cpu(backend, pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=15)
    options, flags = parser.parse_known_args()
    print(", ".join(f"{name} {version(name)}" for name in ("sglang", "sglang-router", "nixl")))
    with tempfile.TemporaryDirectory() as logs:
        measure(Path(logs), [*FLAGS, *flags], options.rounds)


if __name__ == "__main__":
    main()
