"""Workers on hosts of their own: each has its own interfaces, names and /sys, and no way out."""

import ctypes
import os
import subprocess
import tempfile
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

import akv
import akv_nixl
from akv.backends import TransportSpec
from tests.support.forks import preload
from tests.support.remote import Remote, child_serving
from tests.support.workers import until

preload(__name__)

_NEW_NETWORK_AND_MOUNTS, _ALL_PRIVATE, _BIND = 0x40020000, 0x44000, 0x1000
_NEW_NETWORK, _OUR_NETWORK = 0x40000000, "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None)


def _run(*command, lines=()):
    text = "".join(f"{line}\n" for line in lines)
    return subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE, text=True).stdout


class Neighbour(Remote):
    """A worker that may be stopped before it has started."""

    def __init__(self):
        super().__init__()
        self._exits = AsyncExitStack()


class Host(Neighbour):
    """What runs in the child."""

    _inlet = None

    async def isolate(self, folder):
        self._folder, self._files = folder, {}
        if _libc.unshare(_NEW_NETWORK_AND_MOUNTS):
            return False
        assert not _libc.mount(None, b"/", None, _ALL_PRIVATE, None)
        assert not _libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None)
        await self.replace("/etc/nsswitch.conf", "hosts: files\n")
        await self.ip(["link set lo up"])
        return True

    async def replace(self, path, text):
        """Show this host another file at `path`."""
        if path not in self._files:
            file = self._files[path] = Path(self._folder, uuid.uuid4().hex)
            file.touch()  # noqa: ASYNC240
            assert not _libc.mount(bytes(file), path.encode(), None, _BIND, None)
        self._files[path].write_text(f"{text}\n")

    async def borrow_sysfs(self, lines):
        """Show this host the /sys of another network namespace, which those commands fill."""
        own = os.open(_OUR_NETWORK, os.O_RDONLY)
        assert not _libc.unshare(_NEW_NETWORK)
        os.open(_OUR_NETWORK, os.O_RDONLY)  # or it would end when we leave it
        await self.ip(lines)
        assert not _libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None)
        assert not _libc.setns(own, _NEW_NETWORK)

    async def ip(self, lines):
        _run("ip", "-batch", "-", lines=lines)

    async def settle(self, **states):
        """A link's state follows its carrier a moment later, or when somebody asks."""
        await self.ip([f"link show dev {name}" for name in states])
        for name, state in states.items():
            file = Path("/sys/class/net", name, "operstate")
            await until(lambda: file.read_text().strip() == state)  # noqa: B023

    async def setenv(self, **variables):
        for name, value in variables.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    async def open(self, host, advertise=None, engine_config=""):
        """Replace the inlet with one of a new transport, and return where it listens."""
        loopback, options = host.startswith(("127.", "::1")), {"engine_config": engine_config}
        spec = TransportSpec(uuid.uuid4().hex, "cpu", 0, host, loopback, options, advertise)
        [self._path] = akv_nixl.create(spec).paths
        return await self.rotate()

    async def rotate(self):
        if self._inlet:
            self._inlet.close()
        try:
            self._inlet = self._path.open_inlet([])
        except (ValueError, RuntimeError) as error:
            return str(error)
        return await self.listening()

    async def refusal(self, source):
        with pytest.raises(akv.TransportError) as caught:
            await self.connect(source)
        return str(caught.value)

    async def outdated(self):
        return self._inlet.outdated()

    async def listening(self):
        """The addresses of this host's listening sockets."""
        rows = _run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        return {row.split()[3].rpartition(":")[0].strip("[]") for row in rows}


@asynccontextmanager
async def own_host(*, fresh=False):
    with tempfile.TemporaryDirectory() as folder:
        async with child_serving(Host, fresh=fresh) as child:
            if not await child.call("isolate", folder=folder):
                pytest.skip("this machine does not allow a network namespace")
            yield child


def addresses(name, *networks):
    """The commands that give an interface its addresses, usable at once, and bring it up."""
    added = [f"address add {each} dev {name}{' nodad' * (':' in each)}" for each in networks]
    return [*added, f"link set {name} up"]


def dead_end(name, *networks):
    """The commands that make a link with nobody at its other end."""
    made = [f"link add name {name} type veth peer name {name}-end", f"link set {name}-end up"]
    return made + addresses(name, *networks)
