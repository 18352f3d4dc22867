"""The process's one fork server, which spares each child the seconds that importing torch takes."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from unittest import mock

_PRELOADED = []


def preload(*modules):
    """Call this on import, so that the server knows every module before the first child."""
    _PRELOADED.extend(modules)


@cache
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_PRELOADED, "tests.support.settled"])
    # Older fork servers ignore their parent's path, and skip in silence what they cannot import.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        os.environ.pop("UCX_TLS", None)  # or the test that starts it chooses every child's path
        forkserver.ensure_running()
    return context


def start_as_a_copy():
    """Start the server as a fork of this process, which spares it importing torch once more.

    That takes over a minute in the RDMA guest. Call this before any test has left state behind.
    """
    if threading.active_count() == 1:  # otherwise it starts as usual, on first use
        resource_tracker.ensure_running()  # which must stay a new interpreter
        with mock.patch("multiprocessing.util.spawnv_passfds", _fork_instead):
            forks()


def _fork_instead(_, arguments, descriptors):
    """Do in a fork what `python -c` would do with these arguments and descriptors."""
    if child := os.fork():
        return child
    try:
        # The server ends when its pipe has no writer left, so it must not keep the other end.
        pipes = {os.fstat(each).st_ino for each in descriptors}
        for each in set(map(int, os.listdir("/proc/self/fd"))) - set(descriptors):
            with suppress(OSError):
                if os.fstat(each).st_ino in pipes:
                    os.close(each)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # pytest has replaced them
        exec(arguments[-1], {})
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def run_module(name, end):
    """As `python -m name`, with the socket `end` for standard input and output."""
    for descriptor in 0, 1:
        os.dup2(end.fileno(), descriptor)
    sys.stdin = os.fdopen(0)
    sys.modules.pop(name, None)
    runpy.run_module(name, run_name="__main__")


def run_forked(function, *arguments):
    """Call `function` in a child, and return its exit status and output as `subprocess` would."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "err")]
        process = forks().Process(target=_captured, args=(outputs, function, arguments))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        texts = map(Path.read_text, outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def run_script(path, *arguments):
    """As `python path arguments`. Call it in a child."""
    sys.argv[:] = str(path), *arguments
    runpy.run_path(str(path), run_name="__main__")


@contextmanager
def running(function, *arguments):
    """Call `function` in a child. Yield the process, and a file of its output of both kinds."""
    ours, theirs = socket.socketpair()
    with theirs:
        (process := forks().Process(target=_piped, args=(theirs, function, arguments))).start()
    try:
        with ours, ours.makefile() as output:
            yield process, output
    finally:
        process.kill()
        process.join()


def _piped(end, function, arguments):
    for descriptor in 1, 2:
        os.dup2(end.fileno(), descriptor)
    function(*arguments)


def _captured(outputs, function, arguments):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    function(*arguments)
