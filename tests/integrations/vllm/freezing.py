"""The connector, in a process that stops itself between its first grant and that grant's write."""

from akv.integrations.vllm import AkvConnector
from tests.support.gate import Gate, install
from tests.support.remote import Freezer

__all__ = ["AkvConnector"]

_gate = Gate()
_gate.writes = Freezer()
install(lambda: _gate)
