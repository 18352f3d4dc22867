"""An emulated machine with two Soft-RoCE devices, for a host that has no RDMA of its own."""

MARK = "PYTEST_AKV_RDMA_GUEST"  # this variable is set inside the guest, and nowhere else


class GuestError(Exception):
    """The guest could not be built or did not run the command to its end."""
