"""The connector, in a process that stops itself between its first grant and that grant's write."""

import os
import signal

from akv.integrations.vllm import AkvConnector
from tests.support.gate import Gate, install

__all__ = ["AkvConnector"]


class _Writes(list):
    def append(self, ranges):
        super().append(ranges)
        if len(self) == 1:
            os.kill(os.getpid(), signal.SIGSTOP)


_gate = Gate()
_gate.writes = _Writes()
install(lambda: _gate)
