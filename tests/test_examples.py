"""Everything that the README tells a reader to run or copy."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import akv
from tests.support.workers import free_address

ROOT = Path(__file__).parents[1]
LAST_LINES = {
    "producer.py": "sent 655360 bytes\n",
    "consumer.py": "received 655360 bytes and first token 42\n",
}


def test_every_example_is_run_here():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {
        *LAST_LINES,
        "frozen_peer.py",
    }


def test_a_frozen_peers_late_write_harms_nobody():
    command = [sys.executable, ROOT / "examples/frozen_peer.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].endswith("all 160 pages are free.")


@pytest.mark.parametrize("order", [list(LAST_LINES), list(LAST_LINES)[::-1]], ids=lambda o: o[0])
def test_the_producer_and_the_consumer_start_in_either_order(order):
    address, processes = free_address(), {}
    with ExitStack() as stack:
        for name in order:
            command = [sys.executable, ROOT / "examples" / name, address]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            assert address in process.stdout.readline()  # it is up, and waiting
            processes[name] = process
        for name, process in processes.items():
            assert (process.stdout.read(), process.wait()) == (LAST_LINES[name], 0)


def test_the_readmes_code_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "786432 bytes, first token 17\n"), done.stderr


def test_the_api_page_names_everything_public():
    code = re.findall(r"`([^`]+)`", (ROOT / "docs/api.md").read_text())
    page = set(re.findall(r"\w+", " ".join(code)))
    names = [*akv.__all__, *akv.Settings.__dataclass_fields__, *akv.Scope.__dataclass_fields__]
    names += [name for kind in (akv.Runtime, akv.Transfer, akv.PagePool) for name in vars(kind)]
    assert [name for name in names if not name.startswith("_") and name not in page] == []
