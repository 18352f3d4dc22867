import random

import pytest

from tests.integrations.sglang.servers import Server, running, save_model
from tests.support.inference import PATIENCE


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(PATIENCE))  # a test's time includes its servers' start


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama with random weights."""
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def single(model, tmp_path_factory):
    """A server that does both prefill and decode. Its answers are the right ones."""
    log = tmp_path_factory.mktemp("single") / "single.log"
    with running(Server(log, model)) as [server]:
        yield server


@pytest.fixture(scope="module")
def logs(request, tmp_path_factory):
    """A folder for the logs of the servers that a module's tests share."""
    return tmp_path_factory.mktemp(request.path.stem)


@pytest.fixture(autouse=True)
def _seed(request):
    """Give a test the same prompts in every run, so that it cannot meet a rare tie of logits."""
    random.seed(request.node.nodeid)
