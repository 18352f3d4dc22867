"""Serve a model through a router, prefill workers and decode workers, or run just one of them."""

import argparse
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
from argparse import Namespace
from contextlib import ExitStack
from multiprocessing.process import BaseProcess

import httpx
import torch
import uvicorn

from . import decode, prefill, router

APPS = {"router": router.create_app, "prefill": prefill.create_app, "decode": decode.create_app}
PR_SET_PDEATHSIG = 1


def parse() -> Namespace:
    parser = argparse.ArgumentParser("python -m examples.serving", description=__doc__)
    add = parser.add_argument
    add("role", nargs="?", choices=APPS, help="run only this one")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--revision", help="the version of the weights in a folder")
    add("--context", type=int, default=2048, help="the most tokens in a prompt and its reply")
    add("--memory", default="1GiB", help="the size of each worker's memory tier")
    add("--host", default="127.0.0.1", help="an address or a name of this machine")
    add("--port", type=int, default=8000, help="for HTTP; 0 takes a free one")
    add("--loop", choices=["auto", "asyncio", "uvloop"], default="auto")
    add("--workers", type=int, nargs=2, default=[2, 1], metavar=("PREFILL", "DECODE"))
    add("--prefill", nargs="+", default=[], metavar="URL", help="for a router on its own")
    add("--decode", nargs="+", default=[], metavar="URL", help="for a router on its own")
    add("--key", help="for a worker beyond loopback: a file from `akv keygen`")
    add("--peers", nargs="+", help="for a worker beyond loopback: hosts or networks")
    options = parser.parse_args()
    if options.role == "router" and not (options.prefill and options.decode):
        parser.error("a router needs --prefill and --decode")
    if not 0 <= options.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    if min(options.context, *options.workers) < 1:
        parser.error("--context and --workers must be at least 1")
    return options


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    """Open the HTTP socket. As in a runtime, a name's IPv4 address comes before its IPv6 one."""
    found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0])
    return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")


def serve(role: str, options: Namespace, listener: socket.socket) -> None:
    try:
        app = APPS[role](options)
    except (OSError, ValueError) as error:
        sys.exit(f"{role}: {error}")
    server = uvicorn.Server(uvicorn.Config(app, loop=options.loop, log_level="warning"))
    app.state.server = server
    # After its drain, uvicorn raises the signal again. With these handlers that does not kill us.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, server.handle_exit)
    print(f"{role} (pid {os.getpid()}) at {url_of(listener)}\n", end="", flush=True)
    server.run([listener])
    if not server.started or server.lifespan.shutdown_failed:
        sys.exit(1)


def serve_as_child(role: str, options: Namespace, listener: socket.socket) -> None:
    os.setsid()  # only the router gets Ctrl-C, because it needs the workers while it drains
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // sum(options.workers)))
    serve(role, Namespace(**vars(options) | {"host": "127.0.0.1"}), listener)


def stop(worker: BaseProcess) -> None:
    running = worker.is_alive()
    worker.terminate()
    worker.join()
    if running and worker.exitcode:
        sys.exit(f"the worker with pid {worker.pid} did not close cleanly")


def start_workers(options: Namespace, stack: ExitStack) -> None:
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    for role, count in zip(["prefill", "decode"], options.workers, strict=True):
        for _ in range(count):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                worker = fork.Process(target=serve_as_child, args=(role, options, listener))
                worker.start()
                stack.callback(stop, worker)
                getattr(options, role).append(url_of(listener))
    for url in options.prefill + options.decode:
        try:
            httpx.get(f"{url}/health", timeout=None, trust_env=False)  # answered once it is up
        except httpx.TransportError:
            sys.exit(f"the worker at {url} did not start")


def main() -> None:
    options = parse()
    with ExitStack() as stack:  # the router drains first, and then the workers
        if options.role is None:
            start_workers(options, stack)
        try:
            listener = stack.enter_context(listen(options.host, options.port))
        except (OSError, UnicodeError) as error:
            sys.exit(f"cannot listen: {error}")
        serve(options.role or "router", options, listener)


if __name__ == "__main__":
    main()
