"""These come first, since a peer that is killed can leave a thread of NIXL's spinning."""

from typing import ClassVar

from akv.conformance import TransportSuite
from tests.libfabric import ADDRESS, OPTIONS


class TestLibfabric(TransportSuite):
    transport, host = "nixl", ADDRESS
    options: ClassVar = OPTIONS
