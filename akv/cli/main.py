"""Running the command that is asked for, and turning failures into exit codes."""

import argparse
import asyncio
import importlib.util
import os
import sys
from collections.abc import Coroutine, Sequence
from typing import Any

from akv.cli import keygen, status
from akv.cli.arguments import build_parser
from akv.cli.children import ChildError
from akv.cli.demo import command as demo
from akv.cli.hosts import Meeting
from akv.cli.qualify.parts import USUAL_MIB
from akv.cli.terminal import progress
from akv.errors import AkvError


def _qualify(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Coroutine[Any, Any, int]:
    from akv.cli.qualify import command
    from akv.cli.qualify.options import Limits

    if args.address is not None and (args.listen or args.connect):
        parser.error("--address is for one host: between two, the workers listen where they meet")
    if args.other_device and (args.listen or args.connect):
        parser.error("--other-device is for one host: between two, each gives its own --device")
    limits = Limits(
        args.timeout, args.release_within or args.timeout, args.watch or args.timeout / 120
    )
    if args.listen:
        for name in "only", "path", "mib", "json":
            if getattr(args, name):
                parser.error(f"--{name} goes with --connect: the host that listens only serves")
        meeting = Meeting(args.listen, args.key, args.insecure)
        return command.listen(meeting, args.config, args.device, limits)
    peer = Meeting(args.connect, args.key, args.insecure) if args.connect else None
    request = command.Request(
        args.mib or USUAL_MIB, args.only, args.path, args.address, peer, args.other_device
    )
    return command.run(request, args.config, args.device, limits, as_json=args.json)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.command in ("status", "confirm-dead"):
        target = status.Target(args.address, args.key, args.runtime_key, args.timeout)
    if args.command == "bench":
        between_hosts = args.listen or args.connect
        if args.only and between_hosts:
            parser.error("between two hosts only transfers are measured: leave --only out")
        if args.device != "cpu" and between_hosts:
            parser.error("between two hosts the pools are in host memory: leave --device out")
        if args.chart and args.listen:
            parser.error("--chart goes with --connect: the host that listens has no figures")
    if args.command in ("bench", "qualify"):
        if "" in (args.listen, args.connect):
            parser.error("--listen and --connect need an address, such as 10.0.0.5:5700")
        if (args.key or args.insecure) and not (args.listen or args.connect):
            parser.error("--key and --insecure go with --listen or --connect")
        if args.key and args.insecure:
            parser.error("--key and --insecure contradict each other: give one")
    match args.command:  # only the commands that need torch wait for it to be imported
        case "keygen":
            return keygen.run(args.file, args.step or "create", as_json=args.json)
        case "confirm-dead":
            return status.confirm_dead(target, args.peer, confirmed=args.yes, as_json=args.json)
        case "status":
            work = status.show(target, every=1.0 if args.watch else None, as_json=args.json)
        case "doctor":
            from akv.cli.doctor import command as doctor

            work = doctor.run(args.config, as_json=args.json)
        case "qualify":
            work = _qualify(parser, args)
        case "bench" if args.listen:
            from akv.cli.bench import remote

            work = remote.listen(Meeting(args.listen, args.key, args.insecure))
        case "bench":
            from akv.cli.bench import command as bench

            peer = Meeting(args.connect, args.key, args.insecure) if args.connect else None
            options = bench.Options(args.quick, args.mib, args.only, peer, args.device, args.chart)
            work = bench.run(options, as_json=args.json)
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
    try:
        return _run(parser, args)
    except (ChildError, AkvError) as error:
        progress(f"akv {args.command}: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; without this, the flush at exit would complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
