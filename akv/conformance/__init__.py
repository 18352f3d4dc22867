"""Tests that any backend's author can run with pytest. The store tests need pytest-asyncio.

    from akv.conformance import StoreSuite, TransportSuite

    class TestMine(TransportSuite):
        transport = "mine"
        options = {"lanes": "2"}

    class TestMyStore(StoreSuite):
        @pytest.fixture
        def spec(self):
            return StoreSpec("mine://localhost/tests", timeout=30, options={})

They move real bytes in host memory, within one process and to and from a child that they freeze.
"""

import pytest

pytest.register_assert_rewrite("akv.conformance.stores", "akv.conformance.suite")

from akv.conformance.stores import StoreSuite  # noqa: E402
from akv.conformance.suite import TransportSuite  # noqa: E402

__all__ = ["StoreSuite", "TransportSuite"]
