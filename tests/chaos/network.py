"""Network namespaces for workers, joined by a bridge in one more, with links that can be cut.

Each namespace is anonymous, and is kept by a process that ends when our pipe to it closes. None has
a route to anywhere else, and the host's namespace is not touched.
"""

import ctypes
import os
import subprocess
import tempfile
from contextlib import ExitStack

from tests.chaos.processes import run_once, shared_path

_SUBNET, _PORT = "10.77.0", 5600
# UCX finds devices in /sys, which shows the namespace of whoever mounted it.
_KEEPER = ["unshare", "--net", "--mount", "sh", "-c", "mount -t sysfs sysfs /sys && exec ip -b -"]


class UnavailableError(Exception):
    pass


def loopback_address(number):
    """An address that stays free while its worker restarts.

    The host is this process's own, and the kernel gives no such port to outgoing connections.
    """
    host = ".".join(map(str, (os.getpid() + (1 << 22)).to_bytes(3)))
    return f"tcp://127.{host}:{10000 + number % 20000}"


def enter(namespace):
    """Move this process, which must have one thread, into a worker's namespace."""
    libc, directory = ctypes.CDLL(None, use_errno=True), os.getcwd()
    for kind in "net", "mnt":
        with open(f"/proc/{namespace}/ns/{kind}") as file:
            if libc.setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.chdir(directory)


class _Namespace:
    """One `ip` stays running in it, since starting one takes longer than a write does."""

    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        keeper = subprocess.Popen(_KEEPER, bufsize=0, start_new_session=True, **pipes)
        self._keeper, self.pid = stack.enter_context(keeper), keeper.pid
        self.run("link set dev lo up")

    def run(self, *commands):
        # `ip` says nothing of success, so a question follows.
        self._keeper.stdin.write("\n".join([*commands, "link show dev lo\n"]).encode())
        if not (answer := self._keeper.stdout.readline().decode()).startswith("1: lo"):
            raise OSError(answer.strip() or "`ip` has exited")
        self._keeper.stdout.readline()


class Network:
    """Raises `UnavailableError` without the privilege or the tools."""

    def __init__(self, workers):
        try:
            with ExitStack() as stack:
                self._build(stack, workers)
                self.close = stack.pop_all().close
        except OSError as error:
            raise UnavailableError(str(error)) from error

    def _build(self, stack, workers):
        self._hub = _Namespace(stack)
        self._hub.run("link add name hub type bridge", "link set dev hub up")
        self._insides = []
        for number in range(workers):
            inside = _Namespace(stack)
            self._hub.run(
                f"link add name port{number} type veth peer name eth0 netns {inside.pid}",
                f"link set dev port{number} master hub up",
            )
            inside.run(f"address add {_SUBNET}.{number + 1}/24 dev eth0", "link set dev eth0 up")
            self._insides.append(inside)
        self.namespaces = [inside.pid for inside in self._insides]
        with tempfile.TemporaryDirectory() as directory:
            run_once("akv.runtime.control.keys:generate", f"{directory}/key")
            key = os.open(f"{directory}/key", os.O_RDONLY)
        stack.callback(os.close, key)
        self.options = {"key": shared_path(key), "peers": [f"{_SUBNET}.0/24"]}

    def address(self, number, port=_PORT):
        return f"tcp://{_SUBNET}.{number + 1}:{port}"

    def cut(self, number, *, carrier):
        """With `carrier`, packets just vanish. Without, the worker's interface knows it."""
        self._hub.run(f"link set dev port{number} {'nomaster' if carrier else 'down'}")

    def cut_data(self, number):
        """Let nothing leave a worker but the packets of control connections."""
        spared = [f"rule add priority 1 {end} {_PORT} lookup main" for end in ("sport", "dport")]
        self._insides[number].run(*spared, "rule add priority 2 blackhole")

    def mend_data(self, number):
        self._insides[number].run("rule delete priority 2")

    def mend(self, number):
        self._hub.run(f"link set dev port{number} master hub up")
