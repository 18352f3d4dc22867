"""A short soak, and the leaks that a full one is sure to notice."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.__main__ import grown, tolerances
from tests.support.workers import name_of


def test_a_worker_stays_flat_while_its_peers_restart():
    command = [sys.executable, "-m", "tests.soak", "--json", "--path=local", "--path=tcp"]
    command += ["--transfers=1200", "--restarts=5"]  # one for each way in which a peer ends
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
    paths = json.loads(done.stdout)["paths"]

    for path in "local", "tcp":
        figures = paths[path]
        assert (figures["problems"], figures["used"]) == ([], [name_of(path)]), figures
        assert figures["samples"][-1]["transfers"] >= 1200
        assert figures["samples"][-1]["restarts"] == 5
    assert done.returncode == 0
    assert paths["tcp"]["rotations"] > 0


@pytest.mark.parametrize(
    ("name", "leak"),
    [
        ("resident_bytes", 100 * 100_000),
        ("heap_bytes", 100 * 100_000),
        ("python_blocks", 100_000),
        ("descriptors", 100),
        ("slot_mappings", 100),
        ("threads", 100),
        ("tasks", 100),
    ],
)
def test_a_small_leak_per_transfer_or_restart_is_not_flat(name, leak):
    allowed = tolerances(transfers=100_000, restarts=100)
    first = dict.fromkeys(allowed, 7)
    assert grown(first, first | {name: 7 + leak}, allowed) == [name]
