"""Each setting of `engine_config` takes effect or is reported, and none undoes akv's own."""

import os
import re
import socket

import pytest

import akv
import akv_nixl
from akv.backends import TransportSpec
from tests.support.caches import SCOPE, Kv
from tests.support.forks import preload, run_forked
from tests.support.ports import free_ports

preload(__name__)


def runtime(config):
    return akv.Runtime(Kv().cache, SCOPE, transport_options={"engine_config": config})


def path(config):
    spec = TransportSpec("test", "cpu", 0, "127.0.0.1", False, {"engine_config": config})
    return akv_nixl.create(spec).paths[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("TLS=rc,tcp", "the list 'rc,tcp'.*set UCX_TLS in the environment"),
        ("TLS=tcp,TCP_NODELAY", "write each as NAME=value"),
        ("tcp", "such as TLS=tcp.*got 'tcp'"),
        ("=tcp", "got '=tcp'"),
        ("TLS=tcp TCP_NODELAY=n", "with commas between them"),
        ("TLS=tcp\0", r"got 'TLS=tcp\\x00'"),
        ("*_DEVICES=all", r"got '\*_DEVICES=all'"),  # UCX takes a name as a pattern
        ("UCX_TLS=tcp", "write the name as TLS"),
        ("tls=tcp", "write the name as TLS"),
        ("TLS=tcp,TLS=rc", "sets TLS twice, to 'tcp' and to 'rc'"),
        ("TCP_CONN_NB=n", "TCP_CONN_NB to 'n'.*unset it"),
    ],
)
def test_a_mistake_of_form_is_refused_when_the_runtime_is_built(config, message):
    with pytest.raises(akv.ConfigError, match=message):
        runtime(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("MAX_RMA_RAIL=4", "no such setting on this host. Did you mean MAX_RMA_RAILS?"),
        ("MAX_RMA_RAILS=many", "'MAX_RMA_RAILS=many', but UCX expects unsigned"),
        ("TCP_NODELAY=maybe", "UCX expects <y|n>"),
        ("TCP_NODELAY=", "UCX expects <y|n>"),
        ("MODULES=^ib", "set UCX_MODULES in the environment"),
        ("MEM_EVENTS=n", "set UCX_MEM_EVENTS in the environment"),
        ("TCP_AF_PRIO=ipv6", "UCX expects inet or inet6"),
        ("TLS=^tpc", "UCX has no transport 'tpc'"),
        ("NET_DEVICES=lo,mlx9_9:1", "no device 'mlx9_9:1', only"),
        ("NET_DEVICES=lo[0-99999999999]", "at most 64 devices"),
    ],
)
def test_what_only_ucx_can_judge_is_refused_by_the_first_agent(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        path(config).open_inlet([])


async def test_the_start_reports_every_such_mistake():
    with pytest.raises(akv.TransportError, match=r"'TSL=tcp'.*'TCP_MAX_BW=fast'"):
        async with runtime("TSL=tcp,TCP_MAX_BW=fast"):
            pass


def test_spaces_do_not_keep_a_setting_from_ucx():
    (port,) = free_ports(1)
    inlet = path(f" TLS = tcp , TCP_PORT_RANGE = {port}, MAX_RMA_RAILS=1,").open_inlet([])
    try:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
    finally:
        inlet.close()


def test_a_setting_that_the_environment_overrides_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda")
    path("TLS=tcp,cuda").open_inlet([]).close()
    assert not caplog.messages
    runtime("TLS=all")
    assert caplog.messages == [
        "UCX_TLS='tcp,cuda' in the environment overrides TLS='all' in engine_config"
    ]


@pytest.mark.parametrize(("name", "value"), [("SHM_DEVICES", "all"), ("TCP_CONN_NB", "n")])
def test_a_variable_that_is_set_later_cannot_undo_akvs_settings(monkeypatch, name, value):
    nixl = path("")
    nixl.open_inlet([]).close()
    monkeypatch.setenv(f"UCX_{name}", value)
    with pytest.raises(ValueError, match=f"{name} to '{value}'"):
        nixl.open_inlet([])


def _open_beside_files(folder):
    """UCX reads its files once, so this needs a new process."""
    os.environ.update(UCX_CONFIG_DIR=folder, UCX_ENV_PREFIX="MY", MY_UCX_SHM_DEVICES="all")
    path("LOG_LEVEL=debug").open_inlet([]).close()


def test_neither_ucx_conf_nor_a_prefix_undoes_them(tmp_path):
    (tmp_path / "ucx.conf").write_text("UCX_SHM_DEVICES=all\nUCX_TCP_CONN_NB=n\n")
    log = run_forked(_open_beside_files, str(tmp_path)).stderr
    assert set(re.findall(r"created interface.* using (\w+)/", log)) == {"self", "tcp"}
    assert re.findall(r"apply UCT configuration TCP_CONN_NB=(\w+)", log) == ["y"]
