"""Running the command that is asked for, and turning failures into exit codes."""

import argparse
import asyncio
import importlib.util
import os
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from akv.cli import keygen, status, store
from akv.cli.arguments import build_parser, check_bench, check_qualify
from akv.cli.bench import remote
from akv.cli.children import ChildError
from akv.cli.demo import command as demo
from akv.cli.hosts import Rendezvous
from akv.cli.qualify.parts import USUAL_MIB
from akv.cli.terminal import progress
from akv.errors import AkvError


def _bench(args: argparse.Namespace) -> Coroutine[Any, Any, int]:
    if args.listen:
        return remote.listen(Rendezvous(args.listen, args.key, args.insecure))
    from akv.cli.bench.command import Benchmark

    return Benchmark(args).run()


def _qualify(args: argparse.Namespace) -> Coroutine[Any, Any, int]:
    from akv.cli.qualify import command
    from akv.cli.qualify.options import Limits

    limits = Limits(
        args.timeout, args.release_within or args.timeout, args.watch or args.timeout / 120
    )
    if args.listen:
        rendezvous = Rendezvous(args.listen, args.key, args.insecure)
        return command.listen(rendezvous, args.config, args.device, limits)
    peer = Rendezvous(args.connect, args.key, args.insecure) if args.connect else None
    request = command.QualifyRequest(
        args.mib or USUAL_MIB, args.only, args.path, args.address, peer, args.other_device
    )
    return command.run(request, args.config, args.device, limits, as_json=args.json)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.command in ("status", "confirm-dead"):
        target = status.Target(args.address, args.key, args.runtime_key, args.timeout)
    match args.command:  # only the commands that need torch wait for it to be imported
        case "keygen":
            return keygen.run(args.file, args.step or "create", as_json=args.json)
        case "confirm-dead":
            return status.confirm_dead(target, args.peer, confirmed=args.yes, as_json=args.json)
        case "store":
            return store.run(args)
        case "status":
            work = status.show(target, every=1.0 if args.watch else None, as_json=args.json)
        case "doctor":
            from akv.cli.doctor import command as doctor

            work = doctor.run(args.config, as_json=args.json)
        case "qualify":
            check_qualify(parser, args)
            work = _qualify(args)
        case "bench":
            check_bench(parser, args)
            work = _bench(args)
        case _:
            if importlib.util.find_spec("transformers") is None:
                parser.error("the demo needs transformers: install akv-runtime[demo]")
            try:
                (args.model + args.prompt).encode()
            except UnicodeEncodeError:
                parser.error("--model and --prompt must be valid UTF-8")
            work = demo.run(
                args.model, args.prompt, stream=args.stream, stores=args.store, as_json=args.json
            )
    return asyncio.run(work)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    return exit_status(f"akv {args.command}", lambda: _run(parser, args))


def exit_status(name: str, command: Callable[[], int]) -> int:
    """Run a command, and turn the failures that a user can cause into a message and a status."""
    try:
        return command()
    except (ChildError, AkvError) as error:
        progress(f"{name}: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; without this, the flush at exit would complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
