"""Time the first token of each turn of some conversations, with each way to reuse earlier turns.

    make bench-vllm

vLLM's own cache has room for one conversation, and the conversations take turns, so whatever is
reused comes from the connector. Fails if the answers differ, or if akv is not the fastest.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from tests.integrations.vllm.measure import WIDE, spread
from tests.integrations.vllm.servers import Server, body, connector, running, tiny_model
from tests.support.inference import PATIENCE, Process, execute, free_port, new_prompt, same, until

BLOCK = 16  # vLLM's default
GIB = 2  # of host memory for each connector, which is more than the conversations need
RIVALS = "tests.integrations.vllm.rivals"
# Its default on a CPU, in which the engine copies, and that on a GPU, in which its server does.
LMCACHE_MODES = {"lmcache": "engine_driven", "lmcache-server": "lmcache_driven"}
ARMS = "akv", "none", "offloading", "offloading-sync", *LMCACHE_MODES
PRIVATE = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}


@dataclass
class Arm:
    """One server, with its processes, and its figures for all turns but the first."""

    name: str
    server: Server
    processes: list[Process]
    milliseconds: list[float] = field(default_factory=list)
    reused: int = 0


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="by default, a random one with 64 KiB of KV for each token")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--conversations", type=int, default=4)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--opening", type=int, default=1500, help="tokens of the first message")
    parser.add_argument("--message", type=int, default=21, help="tokens of each later message")
    parser.add_argument("--reply", type=int, default=12, help="tokens of each reply")
    parser.add_argument("--lmcache-chunk", type=int, default=BLOCK, help="tokens in each chunk")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the servers' logs")
    options = parser.parse_args()
    if options.conversations < 3 or options.turns < 3:
        parser.error("it takes at least three conversations, and three turns")
    return options


def rival(name, module, options):
    return {
        "kv_connector": name,
        "kv_connector_module_path": f"{RIVALS}.{module}",
        "kv_role": "kv_both",
        "kv_connector_extra_config": options,
    }


def offloading(**options):
    """It must be told to keep generated tokens."""
    defaults = {"cpu_bytes_to_use": GIB << 30, "offload_prompt_only": False}
    return rival("OffloadingConnector", "offloading", defaults | options)


@contextmanager
def lmcache(logs, mode, chunk):
    """Yield the connector's configuration and LMCache's server, which holds the memory."""
    port = free_port()
    argv = [
        *(sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", "127.0.0.1"),
        *f"--port {port} --l1-size-gb {GIB} --no-l1-use-lazy --eviction-policy LRU".split(),
        *f"--chunk-size {chunk} --supported-transfer-mode {mode}".split(),
        *(["--shm-name", f"pool_{port}"] if mode == "engine_driven" else []),
        "--disable-observability",
    ]
    settings = {"host": "tcp://127.0.0.1", "port": port, "mp_transfer_mode": mode}
    settings |= {"save_decode_cache": True, "eager_prefetch": True}
    extra = {f"lmcache.mp.{name}": value for name, value in settings.items()}
    process = Process(logs / mode, execute, argv, environment=PRIVATE)

    def listens():
        assert process.alive, process.log.read_text()[-12000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    process.start()
    try:
        until(listens, PATIENCE)
        yield rival("LMCacheMPConnector", "lmcache_connector", extra), process
    finally:
        process.kill()


@contextmanager
def serving(name, logs, options):
    length = options.opening + options.turns * (options.message + options.reply)
    with ExitStack() as stack:
        if mode := LMCACHE_MODES.get(name):
            transfer, *others = stack.enter_context(lmcache(logs, mode, options.lmcache_chunk))
        else:
            stores = {"stores": [f"memory://?max_bytes={GIB}GiB"]}
            transfers = {
                "akv": connector("recompute") | {"kv_connector_extra_config": stores},
                "offloading": offloading(),
                "offloading-sync": offloading(sync_load_budget_bytes=GIB << 30),
            }
            transfer, others = transfers.get(name), []
        server = Server(
            logs / name,
            transfer,
            *("--max-model-len", length, "--block-size", BLOCK, "--max-num-batched-tokens", 2048),
            "--enable-prompt-tokens-details",
            model=options.model or tiny_model(**WIDE),
            blocks=length // BLOCK + 4,
            environment=PRIVATE | {"VLLM_KV_CACHE_LAYOUT": "LBHNC"},  # as akv and offloading ask
        )
        stack.enter_context(running(server))
        yield Arm(name, server, [server, *others])


@contextmanager
def alone(arm, arms):
    """Freeze the other arms, whose idle polling would otherwise be this one's load."""
    with ExitStack() as frozen:
        for process in (each for other in arms if other is not arm for each in other.processes):
            frozen.enter_context(process.frozen())
        time.sleep(0.1)  # this arm may have just thawed
        yield
        until(arm.server.is_empty)


def turn(server, prompt, tokens):
    """Return the answer, the milliseconds to its first token, and how many tokens were reused."""
    request = body(prompt, max_tokens=tokens, stream=True, stream_options={"include_usage": True})
    chunks, started = [], time.perf_counter()
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        assert response.is_success, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append((time.perf_counter(), json.loads(line.removeprefix("data: "))))
    choices = [choice for _, chunk in chunks for choice in chunk["choices"]]
    ids = [token for choice in choices for token in choice["token_ids"]]
    logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]
    details = chunks[-1][1]["usage"].get("prompt_tokens_details") or {}
    return [(ids, logprobs)], 1000 * (chunks[0][0] - started), details.get("cached_tokens", 0)


def converse(arms, options):
    """Give every arm the same turns. Return how many tokens the timed prompts had."""
    histories, asked = [[] for _ in range(options.conversations)], 0
    for number in range(options.turns):
        for history in histories:
            history += new_prompt(options.message if number else options.opening)
            answers = {}
            for arm in random.sample(arms, len(arms)):
                with alone(arm, arms):
                    answers[arm.name], milliseconds, reused = turn(
                        arm.server, history, options.reply
                    )
                if number:
                    arm.milliseconds.append(milliseconds)
                    arm.reused += reused
            expected = answers.get("none", answers[arms[0].name])
            for name, answer in answers.items():
                assert answer == same(expected), (
                    f"the answer of {name} differs in turn {number + 1}"
                )
            asked += len(history) if number else 0
            history += expected[0][0]
    return asked


def median_with_interval(values):
    """Return the median between the ends of its 95% confidence interval, by the sign test."""
    ordered, outside = sorted(values), max(0, round(len(values) / 2 - len(values) ** 0.5) - 1)
    return ordered[outside], statistics.median(ordered), ordered[-1 - outside]


def report(arms, asked):
    """Print the table. Return the arms that are not slower than the first, turn by turn."""
    first, level = arms[0], []
    print(f"{len(first.milliseconds)} turns with {asked} prompt tokens. All answers are equal.")
    print("Median milliseconds, with the quartiles of a time and the 95% interval of a difference")
    print(
        f"{'':16}{'To the first token':28}{f'More than {first.name}':28}Reused  From vLLM's cache"
    )
    for arm in arms:
        pairs = zip(arm.milliseconds, first.milliseconds, strict=True)
        more = median_with_interval([own - other for own, other in pairs])
        times, local = statistics.quantiles(arm.milliseconds, n=4), "prefix_cache_hits_total"
        print(
            f"{arm.name:16}{spread(times):28}{'' if arm is first else spread(more):28}"
            f"{arm.reused:6}  {arm.server.metric(local):.0f}"
        )
        if arm is not first and more[1] <= 0:
            level.append(arm.name)
    return level


def main():
    options = parse()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (logs := options.logs or Path(folder)).mkdir(exist_ok=True)
        names = [name for name in ARMS if name in options.arms]
        arms = [stack.enter_context(serving(name, logs, options)) for name in names]
        packages = ["vllm", "lmcache"] if LMCACHE_MODES.keys() & names else ["vllm"]
        print(", ".join(f"{each} {version(each)}" for each in packages))
        level = report(arms, converse(arms, options))
    if level and names[0] == "akv":
        sys.exit(f"akv is not ahead of {', '.join(level)}.")


if __name__ == "__main__":
    main()
