"""The commands and their options."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version

from akv.backends import parse_duration
from akv.cli.bench.parts import PARTS, QUICK_PARTS
from akv.cli.demo import command as demo
from akv.cli.qualify.parts import CHECKS, LEAST_MIB, MOST_MIB, USUAL_MIB

_EPILOG = "Exit status: 0 on success, 1 if a check fails, 2 if the command could not run."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="akv",
        description="Move a language model's KV cache between processes.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=version("akv-runtime"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        add_json(command)
        return command

    command = add("demo", "prefill in one process, decode in another, and compare with one process")
    command.add_argument(
        "--model", default=demo.MODEL, help="a Hugging Face name or a folder (default: %(default)s)"
    )
    command.add_argument("--prompt", default=demo.PROMPT, help="(default: %(default)r)")
    command.add_argument(
        "--no-stream",
        dest="stream",
        action="store_false",
        help="send the cache after prefill, instead of layer by layer during it",
    )
    command.add_argument(
        "--store",
        action="append",
        default=[],
        metavar="DIR_OR_URL",
        help="reuse and save the prompt's prefix there; repeat it for tiers",
    )
    command = add("bench", "measure akv beside bare NIXL, between two processes or two hosts")
    add_bench(command, PARTS, QUICK_PARTS)
    _add_qualify(add("qualify", "prove akv's guarantees on this host, or between two hosts"))
    command = add("doctor", "check this host, and find the path that a transfer takes on it")
    command.add_argument("--config", metavar="FILE", help="options to check (default: $AKV_CONFIG)")
    command = add("status", "show a worker's peers, transfers and held memory")
    _add_target(command)
    command.add_argument("--watch", action="store_true", help="show it again every second")
    command = add("confirm-dead", "vouch to a worker that one of its peers' processes has exited")
    _add_target(command)
    command.add_argument("peer", metavar="PEER", help="its endpoint, as `akv status` shows it")
    command.add_argument("--yes", action="store_true", help="do not ask")
    summary = "show, verify or remove what a store or a worker's tiers hold"
    _add_store(commands.add_parser("store", help=summary, description=summary, epilog=_EPILOG))
    command = add("keygen", "write a secret key for Runtime(key=...), and print its public key")
    command.add_argument("file", nargs="?", default="akv.key", help="(default: %(default)s)")
    steps = command.add_mutually_exclusive_group()
    for step, summary in {
        "public": "only print the public keys of an existing file",
        "add": "step 1 of changing a key: add a new one, which workers will accept",
        "promote": "step 2: put the new key first, so that workers use it",
        "retire": "step 3: delete every key but the first",
    }.items():
        steps.add_argument(f"--{step}", dest="step", action="store_const", const=step, help=summary)
    return parser


def add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def add_bench(
    command: argparse.ArgumentParser, parts: dict[str, str], quick_parts: Sequence[str]
) -> None:
    command.add_argument(
        "--quick",
        action="store_true",
        help=f"fewer sizes and rounds, and by default only these parts: {', '.join(quick_parts)}",
    )
    _add_only(command, "part", parts)
    command.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where the pools are; cuda runs transfers and models (default: %(default)s)",
    )
    command.add_argument(
        "--mib",
        type=int,
        choices=[2**power for power in range(9)],
        default=256,
        help="the most that one transfer moves (default: %(default)s)",
    )
    _add_hosts(command)


def check_bench(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Exit with the usage if the options do not go together."""
    if args.listen or args.connect:
        if args.only:
            parser.error("between two hosts only transfers are measured: leave --only out")
        if args.device != "cpu":
            parser.error("between two hosts the pools are in host memory: leave --device out")
    _check_hosts(parser, args)


def check_qualify(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Exit with the usage if the options do not go together."""
    _check_hosts(parser, args)
    if args.address is not None and (args.listen or args.connect):
        parser.error("--address is for one host: between two, the workers listen where they meet")
    if args.other_device and (args.listen or args.connect):
        parser.error("--other-device is for one host: between two, each gives its own --device")
    for name in "only", "path", "mib", "json":
        if args.listen and getattr(args, name):
            parser.error(f"--{name} goes with --connect: the host that listens only serves")


def _check_hosts(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if "" in (args.listen, args.connect):
        parser.error("--listen and --connect need an address, such as 10.0.0.5:5700")
    if (args.key or args.insecure) and not (args.listen or args.connect):
        parser.error("--key and --insecure go with --listen or --connect")
    if args.key and args.insecure:
        parser.error("--key and --insecure contradict each other: give one")


def _add_only(command: argparse.ArgumentParser, noun: str, summaries: dict[str, str]) -> None:
    command.add_argument(
        "--only",
        action="append",
        default=[],
        choices=summaries,
        metavar=noun.upper(),
        help=f"run this {noun}; it may be repeated. "
        + "; ".join(f"{name}: {summary}" for name, summary in summaries.items()),
    )


def _add_hosts(command: argparse.ArgumentParser) -> None:
    sides = command.add_mutually_exclusive_group()
    sides.add_argument("--listen", metavar="ADDRESS", help="serve one run for another host")
    sides.add_argument("--connect", metavar="ADDRESS", help="run against a host that listens")
    command.add_argument("--key", metavar="FILE", help="a secret key that both hosts have")
    command.add_argument("--insecure", action="store_true", help="go beyond loopback with no key")


def _add_qualify(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", metavar="FILE", help="options to use (default: $AKV_CONFIG)")
    command.add_argument(
        "--device",
        type=_device,
        default="cpu",
        help="where this host's pages are: cpu, cuda or cuda:N (default: %(default)s)",
    )
    command.add_argument(
        "--other-device",
        type=_device,
        metavar="DEVICE",
        help="on one host, where the other side's pages are, such as cuda:1 (default: --device)",
    )
    _add_only(command, "check", CHECKS)
    command.add_argument(
        "--path",
        action="append",
        default=[],
        help="check this path, such as nixl; it may be repeated (default: each that there is)",
    )
    command.add_argument(
        "--mib", type=_mib, metavar="N", help=f"the size of a request (default: {USUAL_MIB})"
    )
    command.add_argument(
        "--timeout",
        type=_duration,
        default="60s",
        metavar="DURATION",
        help="how long one step may take; other waits grow with it (default: %(default)s)",
    )
    command.add_argument(
        "--release-within",
        type=_duration,
        metavar="DURATION",
        help="memory that takes longer to come back fails its check (default: --timeout)",
    )
    command.add_argument(
        "--watch",
        type=_duration,
        metavar="DURATION",
        help="how long to wait for a late byte, at each point (default: a 120th of --timeout)",
    )
    command.add_argument(
        "--address",
        metavar="IP",
        help="on one host, where the workers listen (default: beside an RDMA port, or loopback)",
    )
    _add_hosts(command)


def _add_store(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    worker = "a worker's address, such as tcp://127.0.0.1:5600"

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        add_json(command)
        target = worker if name == "remove" else f"a store's directory or URL, or {worker}"
        command.add_argument("target", metavar="TARGET", help=target)
        _add_access(command, timeout="1h")
        return command

    add("show", "count the entries and their bytes")
    command = add("verify", "read every entry, and count those that are damaged or blank")
    command.add_argument("--repair", action="store_true", help="remove those")
    command = add("remove", "remove one prompt from all of a worker's tiers")
    command.add_argument(
        "--tokens",
        required=True,
        metavar="FILE",
        help="the prompt's token ids, as JSON or as plain numbers; - is standard input",
    )
    command.add_argument(
        "--have", type=_count, default=0, metavar="N", help="leave its first N tokens"
    )
    salts = command.add_mutually_exclusive_group()
    salts.add_argument("--salt", default="", help="that of its akv.Prompt")
    salts.add_argument("--cache-salt", metavar="SALT", help="that of its request to vLLM")
    command.add_argument("--adapter", metavar="DIGEST", help="that of its akv.Prompt")
    command.add_argument(
        "--media",
        type=_input,
        action="append",
        default=[],
        metavar="POSITION=DIGEST",
        help="one of its multimodal inputs; give it once for each",
    )
    command = add("clear", "remove everything, of every model")
    command.add_argument("--yes", action="store_true", help="do not ask")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"must be a number of tokens, not {text!r:.80}")
    return int(text)


def _input(text: str) -> tuple[int, str]:
    position, _, digest = text.partition("=")
    if not digest:
        raise argparse.ArgumentTypeError(f"must be POSITION=DIGEST, not {text!r:.80}")
    return _count(position), digest


def _add_target(command: argparse.ArgumentParser) -> None:
    command.add_argument("address", metavar="ADDRESS", help="such as tcp://127.0.0.1:5600")
    _add_access(command, timeout="5s")


def _add_access(command: argparse.ArgumentParser, timeout: str) -> None:
    command.add_argument("--key", metavar="FILE", help="an operator's secret key, if it has keys")
    command.add_argument(
        "--runtime-key",
        metavar="PUBLIC",
        help="the worker's public key, or a file of keys that it may have (default: --key)",
    )
    command.add_argument(
        "--timeout",
        type=_duration,
        default=timeout,
        metavar="DURATION",
        help="how long to wait for an answer (default: %(default)s)",
    )


def _duration(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("must be above 0")
    return seconds


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {text!r}")
    return text


def _mib(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and LEAST_MIB <= int(text) <= MOST_MIB):
        raise argparse.ArgumentTypeError(f"must be a whole number from {LEAST_MIB} to {MOST_MIB}")
    return int(text)
