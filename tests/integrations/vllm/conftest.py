"""Servers that the whole run shares. All have the default tiny model."""

import random
from contextlib import ExitStack
from importlib.metadata import version

import pytest

from tests.integrations.vllm.servers import (
    Router,
    Server,
    assert_no_block_in_use,
    connector,
    running,
)
from tests.support.inference import free_port


def pytest_configure(config):
    config.addinivalue_line("markers", "every_release: runs on each supported release of vLLM")


def pytest_report_header():
    return ", ".join(f"{name} {version(name)}" for name in ("vllm", "vllm-router"))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))
        if item.path.name.startswith(("test_in_process", "test_layout")):
            item.add_marker(pytest.mark.every_release)


@pytest.fixture(autouse=True)
def same_prompts_in_every_run(request):
    """Otherwise, one run in many would meet two tokens so close that rounding picks the winner."""
    random.seed(request.node.nodeid)


@pytest.fixture(autouse=True)
def no_block_leaks():
    yield
    assert_no_block_in_use()


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="session")
def single(logs):
    """It has no connector, and gives the right answers."""
    with running(Server(logs / "single")) as (server,):
        yield server


@pytest.fixture(scope="session")
def prefill(logs):
    """It keeps its address when it is restarted."""
    transfer = connector(listen=f"tcp://127.0.0.1:{free_port()}")
    with running(Server(logs / "prefill", transfer)) as (server,):
        yield server


@pytest.fixture(scope="session")
def decode(logs):
    """It fails a request whose load fails. Its cache has room for 1,760 tokens."""
    with running(Server(logs / "decode", connector("fail"), blocks=56)) as (server,):
        yield server


@pytest.fixture(scope="session")
def tp2(logs):
    """It has two ranks, and recomputes a request whose load fails."""
    with running(Server(logs / "tp2", connector("recompute"), "-tp", 2)) as (server,):
        yield server


@pytest.fixture
def start(tmp_path):
    """Starts a server for one test. It takes the arguments of `Server`, with a name for the log."""
    with ExitStack() as stack:

        def start(name, *arguments, **options):
            return stack.enter_context(running(Server(tmp_path / name, *arguments, **options)))[0]

        yield start


@pytest.fixture
def router_for(tmp_path):
    """Starts a router for one test, so that it remembers no other test's failures."""
    with ExitStack() as stack:

        def router_for(prefill, decode, *flags):
            router = Router(tmp_path / "router", prefill, decode, *flags)
            return stack.enter_context(running(router))[0]

        yield router_for


@pytest.fixture
def router(router_for, prefill, decode):
    return router_for(prefill, decode)
