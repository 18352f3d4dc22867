"""What `akv doctor` says of the paths and of the engines."""

import json

import pytest

from akv.cli.doctor import command as doctor
from akv.cli.main import main


@pytest.fixture
def examine(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "RDMA_DEVICES", tmp_path)

    def run(*arguments):
        status = main(["doctor", "--json", *arguments])
        findings = json.loads(capsys.readouterr().out)["findings"]
        return status, {finding["check"]: finding for finding in findings}

    return run


def test_settings_that_turn_shared_slots_off_get_a_warning(examine, tmp_path):
    (config := tmp_path / "akv.toml").write_text("staging_bytes = 0")
    status, found = examine("--config", str(config))
    assert (status, found["cpu self-test"]["status"]) == (0, "warning")
    assert "the right bytes, over nixl (tcp/lo)" in found["cpu self-test"]["detail"]
    assert "staging_bytes" in found["cpu self-test"]["remedy"]


def test_a_setting_that_would_bring_cma_back_is_named(examine, monkeypatch):
    monkeypatch.setenv("UCX_SHM_DEVICES", "memory")
    status, found = examine()
    assert (status, found["settings"]["status"]) == (1, "error")
    assert "sets SHM_DEVICES to 'memory'" in found["settings"]["detail"]


def test_installed_engines_are_named_without_being_imported(examine, monkeypatch, tmp_path):
    async def no_nixl():  # this ends the examination before its slow part
        return doctor.Finding("NIXL back ends", "error", "")

    monkeypatch.setattr(doctor, "_backends", no_nixl)
    assert not examine()[1].keys() & {"vllm", "sglang"}
    for name, version in ("vllm", "0.36.1+cu130"), ("sglang", "0.5.9"):
        (record := tmp_path / "site" / f"{name}-{version}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    _, found = examine()
    assert (found["vllm"]["status"], found["sglang"]["status"]) == ("ok", "warning")
    assert "0.36.1+cu130" in found["vllm"]["detail"]
    assert "this is sglang 0.5.9" in found["sglang"]["detail"]
    assert "install a supported release" in found["sglang"]["remedy"]
