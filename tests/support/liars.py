"""Transports for the conformance suite and `akv qualify` to judge. Most have one planted fault."""

import ctypes
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace

import akv_tcp
from akv.backends import Network, Path, Revocation, Transport
from akv.copy.sockets import FramedSocket
from akv_nixl.agent import Agent
from akv_nixl.inlet import NixlInlet
from akv_nixl.outlet import NixlOutlet
from akv_nixl.ucx import Ucx, UcxBackend
from akv_tcp.inlet import TcpInlet
from akv_tcp.outlet import TcpOutlet

leaked, threads, over = [], [], threading.Event()


def tidy():
    over.set()
    while threads:
        threads.pop().join()
    while leaked:
        os.close(leaked.pop())
    over.clear()


def tcp(spec):
    """The tcp transport with the fault that the option `lie` names."""
    lie = spec.options["lie"]
    [path] = akv_tcp.create(replace(spec, options={})).paths
    path = replace(
        path,
        revocation=Revocation.BY_CLOSING if lie == "done needs no answer" else path.revocation,
        open_inlet=lambda _: Inlet(lie),
        open_outlet=lambda regions: Outlet(lie, regions),
    )
    return Transport([path], "cpu", False)


def narrow(spec):
    """The same, with socket buffers so small that a frozen receiver leaves any chunk half sent."""
    [path] = (transport := tcp(spec)).paths

    def narrowed(open_gateway, method):
        def open_narrow(regions):
            gateway = open_gateway(regions)
            inner = getattr(gateway, method)
            setattr(gateway, method, lambda signals, *rest: inner(narrow_down(signals), *rest))
            return gateway

        return open_narrow

    path = replace(
        path,
        open_inlet=narrowed(path.open_inlet, "accept"),
        open_outlet=narrowed(path.open_outlet, "connect"),
    )
    return transport._replace(paths=[path])


def narrow_down(signals):
    with socket.socket(fileno=os.dup(signals.fileno())) as same:
        for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
            same.setsockopt(socket.SOL_SOCKET, option, 64 << 10)
    return signals


def mapping(spec):
    """NIXL with `cma`, whose writer stores to the receiver's memory as one over CUDA IPC does.

    It is honest unless the option `revocation` claims more than `WITH_WRITER`.
    """
    if set(spec.options) != {"revocation"}:
        raise ValueError("its one option is revocation")

    def agent():
        return Agent(uuid.uuid4().hex, spec, UcxBackend(Ucx(spec), "all"))

    path = Path(
        name="cma",
        shared=True,
        revocation=Revocation[spec.options["revocation"]],
        open_inlet=lambda regions: NixlInlet(agent(), regions),
        open_outlet=lambda regions: NixlOutlet(agent(), regions, on_host=True),
    )
    return Transport([path], "cpu", False)


class Inlet(TcpInlet):
    def __init__(self, lie):
        super().__init__()
        self.lie, self.known, self.kept, self.last = lie, {}, None, None

    def accept(self, signals):
        if self.lie == "inlet stays open":
            signals = self.kept = duplicate(signals)
        return super().accept(signals)

    def poll(self, locate):
        def remembering(signal):
            return self.known.setdefault(signal, locate(signal))

        self.locate, before = locate, set(self.known)
        if self.lie == "signal is early":
            super().poll(remembering)
            return list(self.known.keys() - before)
        if self.lie == "a byte comes again":
            for signal in (landed := super().poll(locate)):
                if blocks := locate(signal):
                    self.last = ctypes.string_at(address := int(blocks[0].starts()[0]), 1), address
            return landed
        return super().poll(remembering if self.lie == "places are kept" else locate)

    def close(self):
        if self.kept:
            carry_on(lambda: self.poll(self.locate), self.kept)
        if self.last:  # as from a buffer that closing has not emptied
            byte, address = self.last
            carry_on(lambda: ctypes.memmove(address, byte, 1))
        if self.lie == "descriptor leaks":
            leaked.append(os.open(os.devnull, os.O_RDONLY))


class Outlet(TcpOutlet):
    def __init__(self, lie, regions):
        super().__init__()
        self.lie, self.regions, self.kept, self.unreported = lie, regions, None, 0
        if lie == "none, but it has fallen back":
            self.network = Network("tcp", ("tcp/eth9",), "its card is unplugged")

    def connect(self, signals, metadata):
        if self.lie == "probe writes" and self.regions:
            ctypes.memset(self.regions[0].address, 0xFF, 1)
        if self.lie == "outlet stays open":
            signals = self.kept = duplicate(signals)
        return super().connect(signals, metadata)

    def write(self, sources, destinations, signal):
        if self.lie == "ranges are mixed up":
            sources = [block._replace(offsets=block.offsets[::-1]) for block in sources]
        super().write(sources, destinations, signal)
        if self.lie == "newest goes first":
            self._unsent.rotate()
        self.unreported += 1

    def poll(self):
        done = super().poll()
        if self.lie == "done is early":
            done, self.unreported = self.unreported, 0
            if self._unsent:
                carry_on(super().poll)
        return done

    def progress(self):
        return 0.01 if self.lie == "never idle" else super().progress()

    def close(self):
        if self.lie == "outlet waits for its peer":
            threads.append(threading.current_thread())
            over.wait()
        elif self.kept:
            carry_on(self.poll, self.kept)


def duplicate(signals):
    return FramedSocket(socket.socket(fileno=os.dup(signals.fileno())))


def carry_on(poll, signals=None):
    """Poll on a thread until `tidy`. The memory that it touches must outlive that."""

    def run():
        with suppress(OSError):
            while not over.is_set():
                poll()
                time.sleep(0.001)
        if signals:
            signals.close()

    threads.append(threading.Thread(target=run, daemon=True))
    threads[-1].start()
