"""Compare akv with vLLM's NixlConnector, on the same requests and behind vllm-router.

    .venv-vllm/bin/python -m tests.integrations.vllm.measure

Fails if decode's part of the time to the first token is longer with akv.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.integrations.vllm.servers import (
    BLOCK,
    NIXL,
    Router,
    Server,
    connector,
    running,
    tiny_model,
)
from tests.support.inference import new_prompt, same, until

# Its cache takes 64 KiB for each token, and it has little else to compute.
WIDE = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
IDLE_SECONDS = 5
ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="by default, a random one with 64 KiB of KV for each token")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 2000])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--tcp", action="store_true", help="use TCP, as if between two hosts")
    return parser.parse_args()


@contextmanager
def serving(logs, name, transfer, options):
    """Yield a router in front of two new servers."""
    length = max(options.tokens) + 1
    flags = "--max-model-len", length, "--max-num-batched-tokens", 512
    common = {
        "model": options.model or tiny_model(**WIDE),
        "blocks": length // BLOCK + 8,
        "environment": {"UCX_TLS": "tcp"} if options.tcp else {},
    }
    servers = [
        Server(logs / f"{name}-{side}", transfer | {"kv_role": role}, *flags, **common)
        for side, role in ROLES.items()
    ]
    with running(*servers), running(Router(logs / f"{name}-router", *servers)) as (router,):
        yield router


@contextmanager
def alone(router, routers):
    """Freeze the other pair, whose idle spinning would otherwise be this pair's load."""
    with ExitStack() as frozen:
        for other in set(routers) - {router}:
            for process in other, other.prefill, other.decode:
                frozen.enter_context(process.frozen())
        time.sleep(0.3)  # this pair may have just thawed
        yield


def first_token(router, prompt):
    """Return the answer, and the milliseconds that the client and decode's API server measure."""
    decode, histogram = router.decode, "time_to_first_token_seconds_sum"
    before, loaded = decode.metric(histogram), decode.loaded
    started = time.perf_counter()
    answer = router.complete(prompt, max_tokens=1)
    whole = time.perf_counter() - started
    until(lambda: decode.loaded - loaded >= len(prompt) - 1, 20)  # a failed load is an HTTP error
    part = until(lambda: decode.metric(histogram) - before)
    until(router.prefill.is_empty)
    return answer, (1000 * whole, 1000 * part)


def compare(routers, tokens, rounds):
    """Print each connector's times, and return the median of decode's part by connector."""
    times, order = {name: [] for name in routers}, list(routers)
    for _ in range(1 + rounds):
        prompt, answers = new_prompt(tokens), []
        for name in order:
            with alone(routers[name], routers.values()):
                answer, row = first_token(routers[name], prompt)
            answers.append(answer)
            times[name].append(row)
        assert answers[0] == same(answers[1])
        order.reverse()
    medians = {}
    for name, (_warm_up, *rows) in times.items():
        whole, part = (statistics.quantiles(each, n=4) for each in zip(*rows, strict=True))
        print(f"{tokens:6}  {name:14}  {spread(whole):24}  {spread(part)}")
        medians[name] = part[1]
    return medians


def spread(quartiles):
    return "{1:.1f} ({0:.1f} to {2:.1f})".format(*quartiles)


def cpu_seconds(server):
    parent = psutil.Process(server.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [parent, *parent.children(recursive=True)])


def idle_load(router):
    """Return the share of a core that prefill and decode each use."""
    before = {server: cpu_seconds(server) for server in (router.prefill, router.decode)}
    time.sleep(IDLE_SECONDS)
    return [(cpu_seconds(server) - used) / IDLE_SECONDS for server, used in before.items()]


def main():
    options = parse()
    defaults = connector() | {"kv_connector_extra_config": {}}
    with tempfile.TemporaryDirectory() as logs, ExitStack() as stack:
        routers = {
            name: stack.enter_context(serving(Path(logs), name, transfer, options))
            for name, transfer in {"akv": defaults, "NixlConnector": NIXL}.items()
        }
        print(", ".join(f"{name} {version(name)}" for name in ("vllm", "vllm-router", "nixl")))
        print(f"Milliseconds: the median of {options.rounds} requests, and the quartiles")
        print(f"{'Tokens':6}  {'Connector':14}  {'To the first token':24}  Decode's part")
        medians = {tokens: compare(routers, tokens, options.rounds) for tokens in options.tokens}
        for name, router in routers.items():
            with alone(router, routers.values()):
                prefill, decode = idle_load(router)
            print(
                f"Idle with {name}: prefill uses {prefill:.1%} of a core, and decode {decode:.1%}"
            )
    if slower := [
        tokens for tokens, each in medians.items() if each["akv"] > each["NixlConnector"]
    ]:
        sys.exit(f"Decode's part is longer with akv, for prompts of {slower} tokens.")


if __name__ == "__main__":
    main()
