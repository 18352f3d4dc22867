"""The nixl transport meets the transport contract over verbs."""

import os
import signal
from types import SimpleNamespace
from typing import ClassVar

import pytest

from akv.conformance import TransportSuite, child
from tests.chaos.processes import halted
from tests.rdma.ports import active_ports
from tests.support.bare_nixl import until
from tests.support.forks import forks
from tests.support.slowdown import SLOWDOWN


class ForkedChild(child.PeerProcess):
    """It comes from the fork server, because a new interpreter takes minutes in the guest."""

    def launch(self, end):
        (process := forks().Process(target=_serve, args=(end,), daemon=True)).start()
        self._pid = process.pid
        return SimpleNamespace(send_signal=self._signal, kill=process.kill, wait=process.join)

    def freeze(self):
        """Only its parent could wait for it to stop, so this watches its threads."""
        self._signal(signal.SIGSTOP)
        until(lambda: halted(self._pid))

    def _signal(self, number):
        os.kill(self._pid, number)


def _serve(end):
    child.main(end.detach())


class TestNixlOverVerbs(TransportSuite):
    transport = "nixl"
    options: ClassVar = {"engine_config": "TLS=rc"}
    host = next((port.address for port in active_ports()), None)
    patience = TransportSuite.patience * SLOWDOWN
    quiet = TransportSuite.quiet * SLOWDOWN

    @pytest.fixture(scope="class")
    @classmethod
    def child(cls):
        forked = ForkedChild()
        yield forked
        forked.end()

    @pytest.mark.without_rdma
    def test_an_unknown_option_is_a_value_error(self):
        super().test_an_unknown_option_is_a_value_error()
