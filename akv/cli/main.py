"""Parsing the command line, and turning failures into exit codes."""

import argparse
import asyncio
import importlib.util
import sys
from collections.abc import Sequence
from importlib.metadata import version

from akv.cli import keygen
from akv.cli.bench import command as bench
from akv.cli.children import ChildError
from akv.cli.demo import command as demo
from akv.cli.terminal import printable

_EPILOG = "Exit status: 0 on success, 1 if a check fails, 2 if the command could not run."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="akv",
        description="Move a language model's KV cache between processes.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=version("akv-runtime"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        command.add_argument("--json", action="store_true", help="print one JSON object")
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
    command = add("bench", "measure akv beside bare NIXL, between two local processes")
    command.add_argument("--quick", action="store_true", help="fewer sizes and rounds, no stores")
    command.add_argument("--only", choices=bench.PARTS, help="run one part")
    command.add_argument(
        "--mib",
        type=int,
        choices=[2**power for power in range(9)],
        default=256,
        help="the most that one transfer moves (default: %(default)s)",
    )
    command = add("keygen", "write a secret key for Runtime(key=...), and print its public key")
    command.add_argument("file", nargs="?", default="akv.key", help="(default: %(default)s)")
    command.add_argument("--public", action="store_true", help="only read an existing file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.command == "keygen":
            return keygen.run(args.file, public_only=args.public, as_json=args.json)
        if args.command == "bench":
            return asyncio.run(
                bench.run(quick=args.quick, mib=args.mib, only=args.only, as_json=args.json)
            )
        if importlib.util.find_spec("transformers") is None:
            parser.error("the demo needs transformers: install akv-runtime with its [demo] extra")
        try:
            (args.model + args.prompt).encode()
        except UnicodeEncodeError:
            parser.error("--model and --prompt must be valid UTF-8")
        return asyncio.run(
            demo.run(
                args.model, args.prompt, stream=args.stream, stores=args.store, as_json=args.json
            )
        )
    except ChildError as error:
        print(f"akv {args.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
