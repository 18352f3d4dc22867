"""What `akv doctor` says of the paths, of RDMA and of the engines."""

import json

import pytest

import akv
from akv.cli import loopback
from akv.cli.doctor import command as doctor
from akv.cli.doctor import rdma
from akv.cli.main import main
from tests.support.caches import SCOPE, Kv


@pytest.fixture
def examine(capsys, sysfs):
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
    async def no_nixl(_):  # this ends the examination before its slow part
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


def test_verbs_alone_are_named_as_what_keeps_the_self_test_from_running(examine, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "rc_verbs,ud_verbs,self")
    _, found = examine()
    for check in "settings", "cpu self-test":
        assert found[check]["status"] == "warning"
        assert "leaves out TCP, and a runtime that listens on loopback" in found[check]["detail"]
    assert "between hosts" in found  # which is an error unless this host has RDMA
    assert "NIXL_ERR" not in str(found)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"engine_config": "NET_DEVICES=eth0"}, True),
        ({"engine_config": "TLS=rc"}, True),
        ({"backend": "LIBFABRIC"}, True),
        ({"engine_config": "TLS=sm"}, False),
    ],
)
def test_each_refusal_that_another_address_would_cure_is_recognised(options, expected):
    with pytest.raises(akv.ConfigError) as refusal:
        akv.Runtime(Kv().cache, SCOPE, transport_options=options)
    assert loopback.is_refusal(str(refusal.value)) == expected


@pytest.fixture
def about_rdma(sysfs, monkeypatch):
    monkeypatch.setattr(rdma, "_SYS", sysfs.root)

    def about_rdma(gpus=0):
        return {each.check: " | ".join(filter(None, each[1:])) for each in rdma.examine(gpus)}

    return about_rdma


def test_each_reason_for_having_no_rdma_port_is_told_apart(sysfs, about_rdma):
    alias = "bus/pci/devices/0000:18:00.0/modalias"
    sysfs.write(alias, "pci:v00008086d00001521sv00008086sd00000001bc02sc00i00")
    assert about_rdma()["RDMA"].startswith("ok | this host has no RDMA device")
    sysfs.write(alias, "pci:v000015B3d00001021sv000015B3sd00000041bc02sc07i00")
    assert about_rdma()["RDMA"].startswith("warning | there is a card at 0000:18:00.0")
    sysfs.port(0, given=False)
    assert "give a container --device /dev/infiniband" in about_rdma()["RDMA"]
    sysfs.port(0, state="1: DOWN")
    assert about_rdma()["RDMA"].startswith("warning | no port of mlx5_0 is active")
    sysfs.port(0)
    assert about_rdma()["RDMA"] == "ok | active ports: mlx5_0:1"


def test_a_low_memlock_limit_gets_a_warning(sysfs, about_rdma):
    sysfs.port(0)
    sysfs.lock_at_most(64 << 10)
    assert about_rdma()["memlock"].startswith("warning | this process may lock only 64 KiB")
    sysfs.lock_at_most(-1)
    assert about_rdma()["memlock"].startswith("ok")


def test_gpudirect_needs_the_module_or_dma_buf(sysfs, about_rdma, monkeypatch):
    for card in range(2):
        sysfs.card(card, f"root{card}/card")
    monkeypatch.setattr(rdma.topology, "place_of", lambda gpu: sysfs.pci(f"root{gpu}/gpu"))
    for kernel, exports, status in (
        ("6.8.0-1", False, "warning"),
        ("5.4.0", True, "warning"),
        ("5.15.0", True, "ok"),
    ):
        monkeypatch.setattr(rdma.platform, "release", kernel.strip)
        monkeypatch.setattr(rdma, "_exports_dma_buf", lambda _, exports=exports: exports)
        assert about_rdma(gpus=2)["GPUDirect"].startswith(status)
    sysfs.write("module/nvidia_peermem/version", "580.65")
    found = about_rdma(gpus=2)
    assert found["GPUDirect"] == "ok | through the peer memory module"
    assert found["nearest ports"] == "ok | GPU 0: mlx5_0:1; GPU 1: mlx5_1:1"
