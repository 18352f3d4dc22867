"""The tests of other back ends, on NIXL's real libfabric plug-in. Run `make test-libfabric`."""

ADDRESS, OPTIONS = "192.0.2.1", {"backend": "LIBFABRIC"}
