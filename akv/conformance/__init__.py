"""Tests that any transport's author can run, with pytest and pytest-asyncio.

    from akv.conformance import TransportSuite

    class TestMine(TransportSuite):
        transport = "mine"
        options = {"lanes": "2"}

They move real bytes in host memory, within one process and to and from a child that they freeze.
"""

import pytest

pytest.register_assert_rewrite("akv.conformance.suite")

from akv.conformance.suite import TransportSuite  # noqa: E402

__all__ = ["TransportSuite"]
