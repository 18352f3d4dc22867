"""NIXL agents with no runtime around them, in this process or in one to freeze or kill.

No agent has a progress thread, so each moves only while a test calls into it.
"""

import os
import random
import signal
import socket
import time
import uuid
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

import akv_nixl
from akv.backends import Region, TransportSpec
from akv.copy.sockets import FramedSocket
from akv_nixl import agent
from akv_nixl.library import bindings
from akv_nixl.polling import BUSY
from tests.support.forks import forks, preload
from tests.support.slowdown import SLOWDOWN

preload("pytest", __name__)  # a child imports `__main__` again

TCP = "SHM_DEVICES="  # as akv sets it. With loopback for its one device, that leaves TCP
DEFAULTS = ""  # within a host, UCX then chooses cma
DONE, PENDING = "done", "pending"  # any other state is the name of NIXL's exception
SIZE = 16 << 20  # several times what Linux buffers for a socket that is not being read
PATIENCE = 30 * SLOWDOWN

# The fork server imports this module, so every child has its own memory at this one address,
# and none pays for loading NIXL or its plug-in. Neither starts a thread of UCX's.
_INHERITED = np.zeros(SIZE, np.uint8)
_nixl = bindings()
_BARE = _nixl.nixlAgentConfig()
_BARE.useProgThread = _BARE.useListenThread = False
_nixl.nixlAgent("preload", _BARE).getPluginParams("UCX")


def verbs(port):
    """The configuration of an agent that has this RDMA port and nothing else."""
    return f"TLS=rc,SHM_DEVICES=,NET_DEVICES={port}"


class Card(NamedTuple):
    metadata: bytes
    address: int


class Host:
    """Memory, and the agent that serves it. The memory outlives any agent, as a cache does."""

    def __init__(self, config, memory=None):
        self._config = config
        self.memory = np.zeros(SIZE, np.uint8) if memory is None else memory
        self._agent = None

    def open(self, port):
        devices = "" if "NET_DEVICES=" in self._config else "NET_DEVICES=lo"
        ucx = ["TCP_CONN_NB=y", devices, f"TCP_PORT_RANGE={port}", self._config]
        self._agent = _nixl.nixlAgent(uuid.uuid4().hex, _BARE)
        self._agent.createBackend("UCX", {"engine_config": ",".join(filter(None, ucx))})
        entry = (self.memory.ctypes.data, len(self.memory), 0, "")
        self._registered = _nixl.nixlRegDList(_nixl.DRAM_SEG, [entry])
        self._agent.registerMem(self._registered)
        self._addresses, self.port = {}, port

    def card(self):
        return Card(self._agent.getLocalMD(), self.memory.ctypes.data)

    def load(self, card):
        remote = self._agent.loadRemoteMD(card.metadata).decode()
        self._addresses[remote] = card.address
        return remote

    def unload(self, remote):
        self._agent.invalidateRemoteMD(remote)

    def prepare(self, remote, size=SIZE, piece=1 << 20, *, backwards=False):
        """Return the handle of a write to the same place in the peer's memory.

        NIXL may join pieces that follow each other, which it cannot do if they go `backwards`.
        """
        piece = min(piece, size)
        offsets = np.arange(0, size, piece, dtype=np.uint64) if size else np.zeros(1, np.uint64)
        offsets, sides = offsets[::-1] if backwards else offsets, []
        for base in self.memory.ctypes.data, self._addresses[remote]:
            table = np.zeros((len(offsets), 3), np.uint64)
            table[:, 0], table[:, 1] = offsets + base, piece
            sides.append(_nixl.nixlXferDList(_nixl.DRAM_SEG, table))
        return self._agent.createXferReq(_nixl.NIXL_WRITE, *sides, remote)

    def prepare_probe(self, remote):
        return self.prepare(remote, 0)

    def post(self, handle):
        return self._state("postXferReq", handle)

    def check(self, handle):
        return self._state("getXferStatus", handle)

    def release(self, handle):
        self._agent.releaseXferReq(handle)

    def progress(self):
        if self._agent is not None:
            self._agent.getNotifs({})

    def fill(self, value):
        self.memory.fill(value)

    def count(self, value):
        return int(np.count_nonzero(self.memory == value))

    def deregister(self):
        if self._registered is not None:
            self._agent.deregisterMem(self._registered)
            self._registered = None

    def destroy(self):
        if self._agent is not None:
            self.deregister()
            self._agent = None

    def reference(self):
        return weakref.ref(self._agent)

    def _state(self, method, handle):
        try:
            status = getattr(self._agent, method)(handle)
        except Exception as error:
            if not type(error).__name__.startswith("nixl"):
                raise
            return type(error).__name__
        return {_nixl.NIXL_SUCCESS: DONE, _nixl.NIXL_IN_PROG: PENDING}[status]


class AkvInlet(Host):
    """A `Host` that only receives, with the agent that akv makes for its "nixl" path."""

    def open(self, port):
        options = {"engine_config": f"TCP_PORT_RANGE={port},{self._config}".rstrip(",")}
        [path] = akv_nixl.create(
            TransportSpec(uuid.uuid4().hex, "cpu", 0, "127.0.0.1", True, options)
        ).paths
        self._agent = path.open_inlet([Region(self.memory.ctypes.data, len(self.memory))])
        ours, theirs = socket.socketpair()
        with ours, theirs:  # an inlet drives its agent only for a writer that says it is busy
            FramedSocket(theirs).send(BUSY)
            self._agent.accept(FramedSocket(ours)).poll({}.get)

    def card(self):
        card = msgspec.msgpack.decode(self._agent.metadata, type=agent.AgentMetadata)
        return Card(card.agent, self.memory.ctypes.data)

    def progress(self):
        if self._agent is not None:
            self._agent.progress()

    def destroy(self):
        if self._agent is not None:
            self._agent.close()
            self._agent = None


class Child:
    """A `Host` in a process of its own. It has the same methods."""

    def __init__(self, config):
        self._pipe, theirs = forks().Pipe()
        self._process = forks().Process(target=_serve, args=(theirs, config), daemon=True)
        self._process.start()
        theirs.close()

    def __getattr__(self, method):
        return partial(self._call, method)

    def begin(self, method, *arguments, **keywords):
        self._pipe.send((method, arguments, keywords))

    def result(self):
        assert self._pipe.poll(PATIENCE), "a call into NIXL did not return"
        return self._pipe.recv()

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        stat = Path(f"/proc/{self._process.pid}/stat")
        until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T")

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        if self._process.is_alive():
            self._process.kill()
        self._process.join()
        self._pipe.close()

    def _call(self, method, *arguments, **keywords):
        self.begin(method, *arguments, **keywords)
        return self.result()


def _serve(pipe, config):
    host = Host(config, _INHERITED)
    with suppress(EOFError):
        while True:
            method, arguments, keywords = pipe.recv()
            pipe.send(getattr(host, method)(*arguments, **keywords))


@contextmanager
def private_port():
    """A TCP port that nothing else takes, even while no agent listens on it.

    A write aimed at a destroyed agent goes to whoever has its port, which must never be another
    test. The kernel does not hand out ports below its ephemeral range, and holding the UDP port
    of the same number keeps other runs of this function away.
    """
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = range(max(1024, ephemeral - 10_000), ephemeral)
    for port in random.SystemRandom().choices(ports, k=100):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            with suppress(OSError):
                claim.bind(("127.0.0.1", port))
            if claim.getsockname()[1] and _is_free(port):
                yield port
                return
    raise RuntimeError("no port is free below the ephemeral range")


def _is_free(port):
    with socket.socket() as listener, suppress(OSError):
        listener.bind(("127.0.0.1", port))
        return True
    return False


def sockets():
    """The sockets that this process has open."""
    links = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    return {link for link in links if link.startswith("socket:")}


def until(condition, *hosts):
    """Progress `hosts` until `condition` holds."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE} s"
        for host in hosts:
            host.progress()
        os.sched_yield()


def linger(*hosts):
    """Give bytes every chance to move. Counting turns keeps that true on a loaded machine."""
    for _ in range(50 * SLOWDOWN):
        for host in hosts:
            host.progress()
        time.sleep(0.001)


def finish(writer, handle, *hosts, state=PENDING):
    """Progress the writer and `hosts` until a posted write is no longer pending."""

    def ended():
        nonlocal state
        if state == PENDING:
            state = writer.check(handle)
        return state != PENDING

    until(ended, *hosts)
    return state


def write(writer, handle, *hosts):
    return finish(writer, handle, *hosts, state=writer.post(handle))


def connect(writer, receiver):
    """Load the receiver's card and land a probe, which makes the connection a used one."""
    remote = writer.load(receiver.card())
    probe = writer.prepare_probe(remote)
    assert write(writer, probe, receiver) == DONE
    writer.release(probe)
    return remote
