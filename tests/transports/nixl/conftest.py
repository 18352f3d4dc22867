import pytest

import akv_nixl
from akv.backends import TransportSpec
from akv_nixl.library import bindings


@pytest.fixture
def created(monkeypatch):
    """The parameters of each back end that NIXL is asked for."""
    agent, given = bindings().nixlAgent, []
    create = agent.createBackend

    def spy(self, name, parameters):
        given.append(parameters)
        return create(self, name, parameters)

    monkeypatch.setattr(agent, "createBackend", spy)
    return given


@pytest.fixture
def opened(created):
    """Open an inlet that has only loopback for TCP. Return it, and the devices that UCX got."""
    inlets = []

    def opened(config="", loopback=False):
        spec = TransportSpec("test", "cpu", 0, "127.0.0.1", loopback, {"engine_config": config})
        inlets.append(akv_nixl.create(spec).paths[0].open_inlet([]))
        return inlets[-1], created[-1]["device_list"].rstrip("\0").split(",")

    yield opened
    for inlet in inlets:
        inlet.close()
