"""The examples that the README tells a reader to run. Its code is run in test_docs.py."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest

import akv
from tests.support.forks import preload, run_forked, run_script, running
from tests.support.workers import free_address

preload("akv.integrations.transformers")

ROOT = Path(__file__).parents[2]
LAST_LINES = {
    "producer.py": "sent 655360 bytes\n",
    "consumer.py": "received 655360 bytes and first token 42\n",
}


def test_every_example_is_run_here():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {
        *LAST_LINES,
        "frozen_peer.py",
        "hybrid_models.py",
        "speculative.py",
    }
    packages = (ROOT / "examples").glob("*/__main__.py")
    assert [path.parent.name for path in packages] == ["serving"]  # in test_serving.py


def example(name):
    return run_forked(run_script, ROOT / "examples" / name)


def run_losing(groups, name):
    """Run an example, with receives that claim success and leave `groups` out."""
    receive = akv.Runtime.receive

    def lossy(runtime, ticket, pages, **_):
        have = {group: ticket.tokens * (group in groups) for group in pages}
        return receive(runtime, ticket, pages, have=have)

    akv.Runtime.receive = lossy
    run_script(ROOT / "examples" / name)


def test_hybrid_models_give_the_same_logits_and_stale_pages_stay_behind():
    done = example("hybrid_models.py")
    assert done.returncode == 0, done.stdout + done.stderr
    token = 2 * 4 * 16 * 4  # bytes in one layer
    moved, whole = (150 + 5 * 36) * token, 6 * 150 * token  # six pages of six cover the window
    assert f"moved {moved:,} bytes, where full attention would take {whole:,}" in done.stdout


def test_hybrid_models_fails_when_a_window_or_state_is_lost():
    done = run_forked(run_losing, ["window 32", "state"], "hybrid_models.py")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "MISMATCH: Gemma3, Jamba")


@pytest.mark.timeout(480)  # the first run downloads the models
def test_speculation_accepts_as_much_after_a_handoff_and_less_without_the_drafters_pages():
    done = example("speculative.py")
    assert done.returncode == 0, done.stdout + done.stderr
    alone, handed_off, withheld = map(float, re.findall(r"([\d.]+) tokens a round", done.stdout))
    assert alone == handed_off > withheld


@pytest.mark.timeout(480)
def test_speculative_fails_when_the_drafters_cache_is_lost_though_the_text_is_right():
    done = run_forked(run_losing, ["drafter"], "speculative.py")
    assert "The text is the same." in done.stdout, done.stderr
    assert done.returncode == 1
    assert "NOT TRUE: Every round accepts as many drafts." in done.stderr


def test_a_frozen_peer_holds_no_page_and_harms_nobody_when_it_thaws():
    done = example("frozen_peer.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[0].endswith("over shared-slots.")
    assert "its send ends with a TransferTimeoutError" in done.stdout
    assert done.stdout.splitlines()[-1].endswith("all 160 pages are free.")


@pytest.mark.parametrize("order", [list(LAST_LINES), list(LAST_LINES)[::-1]], ids=lambda o: o[0])
def test_the_producer_and_the_consumer_start_in_either_order(order):
    address, processes = free_address(), {}
    with ExitStack() as stack:
        for name in order:
            script = running(run_script, ROOT / "examples" / name, address)
            _, output = processes[name] = stack.enter_context(script)
            assert address in output.readline()  # it is up, and waiting
        for name, (process, output) in processes.items():
            assert output.read() == LAST_LINES[name]
            process.join()
            assert process.exitcode == 0


def test_the_api_page_names_everything_public():
    code = re.findall(r"`([^`\n]+)`", (ROOT / "docs/api.md").read_text())
    page = set(re.findall(r"\w+", " ".join(code)))
    names = [*akv.__all__, *akv.Settings.__dataclass_fields__, *akv.Scope.__dataclass_fields__]
    kinds = akv.Runtime, akv.Transfer, akv.Stream, akv.PagePool, akv.Cache, akv.Group
    kinds += akv.BlockingRuntime, akv.BlockingTransfer, akv.PrefixLookup
    names += [name for kind in kinds for name in vars(kind)]
    assert [name for name in names if not name.startswith("_") and name not in page] == []


def test_the_api_page_gives_each_error_its_real_advice():
    rows = re.findall(r"(?m)^\| `(\w+Error)` \|.*\| `(\w+)`", (ROOT / "docs/api.md").read_text())
    kinds = sorted(name for name in akv.__all__ if name.endswith("Error") and name != "AkvError")
    assert rows == [(name, getattr(akv, name).retry) for name in kinds]
