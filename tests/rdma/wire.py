"""Which network has carried a test's bytes, by the kernel's own counters.

The counters are the whole host's, so nothing else should load its ports or its loopback meanwhile.
"""

import time

import psutil

_STALE_FOR = 0.02  # the kernel may repeat a port's counts for 10 ms
_CONTROL_BYTES = 256 << 10  # akv's messages and signals always go by TCP


class Wire:
    """Counts from when it is made, or from the last `restart`."""

    def __init__(self, ports):
        self._ports = ports
        self.restart()

    def restart(self):
        self._received, self._looped = self._read(), _loopback_bytes()

    def by_port(self):
        """The bytes that each port has received. See `Port.received_bytes`."""
        return {name: count - self._received[name] for name, count in self._read().items()}

    def assert_rdma_carried(self, size=1):
        """The ports have received at least `size` bytes, and TCP has carried little beside that."""
        __tracebackhide__ = True
        rdma, tcp = sum(self.by_port().values()), _loopback_bytes() - self._looped
        assert rdma >= size, f"RDMA carried at most {rdma} of {size} bytes, and TCP carried {tcp}"
        assert tcp <= _CONTROL_BYTES + rdma // 10, f"TCP carried {tcp} bytes beside RDMA's {rdma}"

    def _read(self):
        time.sleep(_STALE_FOR)
        return {port.name: port.received_bytes() for port in self._ports}


def _loopback_bytes():
    """TCP between two processes of one host goes by loopback, whichever addresses they have."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_recv
