"""What the suites of vLLM and SGLang share: servers as process groups, prompts and answers."""

import os
import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support.forks import forks

PATIENCE = 600

# Each test run takes these in an order of its own, so that two runs rarely meet. They
# lie below the kernel's range, from which an engine's own sockets are given theirs.
_PORTS = range(10000, 20000, 8)
_unused_ports = iter(random.sample(_PORTS, len(_PORTS)))


def free_port():
    """Return the first of eight free ports."""
    for first in _unused_ports:
        with suppress(OSError):
            for port in range(first, first + 8):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise AssertionError("no free ports")


def until(condition, seconds=180):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return value


def new_prompt(tokens, vocabulary=512):
    """Return random tokens, which are in no server's prefix cache."""
    return random.choices(range(8, vocabulary), k=tokens)


def same(answer):
    """Match a list of (tokens, log probabilities).

    Equal tokens could be luck, but the log probabilities move with any wrong block.
    """
    return [(tokens, pytest.approx(logprobs, abs=5e-4)) for tokens, logprobs in answer]


class Process:
    """Calls `function` in a child of the fork server. Signals reach all of its descendants too.

    Its output is appended to `log`. It can be started again after it has been killed.
    """

    def __init__(self, log, function, *arguments, environment=None):
        self.log, self._call = log, (environment or {}, function, arguments)
        self._child = None

    def start(self):
        self.log.touch()
        self._child = forks().Process(target=_lead_a_group, args=(self.log, *self._call))
        self._child.start()
        self.pid = self._child.pid
        # If the test run is killed, this shell's input ends, and it kills even a frozen group.
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read _; kill -KILL -{self.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def alive(self):
        return self._child is not None and self._child.is_alive()

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        if self._child is None:
            return
        self._child.kill()  # it may not have made its group yet
        self.signal(signal.SIGKILL)
        self._child.join()
        self._child = None
        with self._guard:
            self._guard.kill()

    @contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)


def execute(argv):
    """The function for a `Process` that runs a program."""
    os.execvp(argv[0], argv)


def _lead_a_group(log, environment, function, arguments):
    os.setsid()
    with log.open("a") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
    os.environ.update(environment)
    function(*arguments)
