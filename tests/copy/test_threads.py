"""The thread of an inlet: its end is a proof, and nothing else waits for it."""

import queue
import socket
import threading
import time

import numpy as np
import pytest

from akv.backends import Block
from akv.copy import signals
from akv.copy.host import HostCopier
from akv.copy.orders import Attach, Closed, JobEnded, Opened, Slots, StartRead
from akv.copy.receiver import ReceiveEngine
from akv.copy.sockets import FramedSocket
from akv.copy.threads import CopyThread
from akv.planning.description import Copy
from akv_tcp.inlet import TcpInlet
from akv_tcp.vectors import HEADER
from tests.support.forks import run_forked


class Stalled:
    """An inlet whose thread is about to store the first 40 of 100 bytes, once `go` is set."""

    def __init__(self):
        self.events, self.go, asked = queue.SimpleQueue(), threading.Event(), threading.Event()
        self.pages, emit = np.zeros(100, np.uint8), self.events.put

        def describe():
            asked.set()
            self.go.wait()
            return Copy([(Block.at(self.pages.ctypes.data, 100), [0])])

        def engine_for(inlet):
            return ReceiveEngine(inlet, HostCopier(), Slots(1, 0), emit)

        self.thread = CopyThread("akv-test", TcpInlet, engine_for, emit, emit, inline=False)
        assert self.events.get() == Opened(b"")
        self.sender, theirs = socket.socketpair()
        self.thread.post(Attach(0, FramedSocket(theirs)))
        self.thread.post(StartRead(0, 1, 0, 100, describe, None))
        self.thread.kick()
        signal = signals.encode(signals.Filled([signals.Chunk(1, 0, 100, 0)]))
        self.sender.sendall(HEADER.pack(len(signal), 100) + signal + b"\1" * 40)
        asked.wait()


def test_an_inlet_closes_once_its_thread_has_stopped_storing_and_its_writer_need_not_finish():
    stalled = Stalled()
    stalled.thread.close()
    time.sleep(0.1)
    early = not stalled.events.empty()
    stalled.go.set()
    assert not early
    assert [stalled.events.get() for _ in range(2)] == [JobEnded(1, 0), Closed()]
    with stalled.sender, pytest.raises(ConnectionError):
        stalled.sender.sendall(b"\1" * 60)
    assert stalled.pages.sum() == 40


def leave_two_stalled():
    Stalled()
    Stalled().thread.abandon()


def test_stalled_threads_do_not_keep_the_process_alive():
    result = run_forked(leave_two_stalled)
    assert (result.returncode, result.stderr) == (0, "")
