"""A server that akv cannot make safe does not start. One that has not chosen akv is left alone."""

import sys
from functools import partial

import pytest

from tests.integrations.sglang.servers import Server, running
from tests.support.inference import until

DECODE_DEADLINE = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT"
PREFILL_DEADLINE = "SGLANG_DISAGGREGATION_PREFILL_RELEASE_DRAIN_TIMEOUT"
RELEASE = "sglang.srt.managers.scheduler_components.request_retirer.RequestRetirer.release"


@pytest.fixture
def refusal(tmp_path, model):
    """Start a server, and return the ConfigError that it stops with."""

    def start(role, *flags, **options):
        server = Server(tmp_path / "refused.log", model, role, *flags, **options)
        try:
            server.start()
            until(lambda: not server.alive or "ready to roll" in server.log.read_text())
        finally:
            server.kill()
        log = server.log.read_text()
        assert "ready to roll" not in log
        errors = [line for line in log.splitlines() if "ConfigError: " in line]
        assert errors, log[-4000:]
        return errors[0]

    return start


def pose_as(version):
    import sglang

    sglang.__version__ = version


def hook_first(target):
    """As another plug-in would. SGLang then skips later hooks on that name, and says nothing."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, lambda *_, **__: None, HookType.BEFORE)


def rename_the_end_of_an_update():
    from sglang.srt.managers.scheduler_components import weight_updater

    del weight_updater.SchedulerWeightUpdaterManager.end_weight_update


def ignore_changes_to(name):
    from sglang.srt.environ import envs

    getattr(envs, name).set = lambda _: None


def traces_of_akv(_rank):
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.environ import envs

    modules = [name for name in sys.modules if name.startswith("akv.integrations.sglang")]
    deadlines = [getattr(envs, name).get() for name in (DECODE_DEADLINE, PREFILL_DEADLINE)]
    return modules, hasattr(TransferBackend, "AKV"), deadlines


def test_a_server_that_has_not_chosen_akv_loads_only_its_entry_point(single):
    assert single.ask(traces_of_akv) == [(["akv.integrations.sglang"], False, [30, 5])]


def test_an_unknown_release_is_refused_by_name(refusal):
    error = refusal("decode", prepare=partial(pose_as, "1.7.2"))
    assert "akv supports sglang 1.0, and this is sglang 1.7.2" in error


def test_a_hook_that_sglang_skips_stops_the_server(refusal):
    assert f"{RELEASE} did not take" in refusal("prefill", prepare=partial(hook_first, RELEASE))


def test_a_hook_with_nothing_to_wrap_stops_the_server(refusal):
    assert "end_weight_update did not take" in refusal(
        "decode", prepare=rename_the_end_of_an_update
    )


@pytest.mark.parametrize(
    ("role", "name", "seconds"), [("decode", DECODE_DEADLINE, 30), ("prefill", PREFILL_DEADLINE, 5)]
)
def test_a_deadline_that_is_not_lifted_stops_the_server(refusal, role, name, seconds):
    error = refusal(role, prepare=partial(ignore_changes_to, name))
    assert f"could not lift {name}, so SGLang would reuse pages after {seconds} s" in error


def test_every_unsafe_feature_is_refused_by_name_at_once(refusal):
    flags = "--enable-pd-role-switch", "--disaggregation-enable-kv-checksum"
    variables = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": "0"}
    error = refusal("decode", *flags, environment=variables)
    assert [name for name in (*flags, *variables) if name not in error] == []


def test_a_server_that_may_leave_loopback_must_be_given_its_peers(refusal):
    variables = {"AKV_INSECURE": "true", "AKV_LISTEN": "tcp://0.0.0.0:0"}
    assert "AKV_PEERS" in refusal("decode", environment=variables)


def test_metadata_that_is_too_large_for_a_payload_is_refused_at_the_start(refusal):
    variables = {"SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES": str(1 << 20)}
    assert "a request's metadata takes" in refusal("prefill", environment=variables)


def test_a_second_prefill_does_not_take_over_the_bootstrap_port_of_the_first(
    refusal, tmp_path, model
):
    with running(Server(tmp_path / "first.log", model, "prefill")) as [first]:
        error = refusal("prefill", "--disaggregation-bootstrap-port", str(first.bootstrap_port))
    assert "it belongs to another prefill server" in error
