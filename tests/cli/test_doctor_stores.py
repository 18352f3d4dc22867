"""What `akv doctor` says of the stores."""

import json
import os
from dataclasses import replace

import pytest
import redis

import akv
from akv.backends import StoreSpec
from akv.cli.doctor import command as doctor
from akv.cli.doctor.stores import examine
from akv.conformance.lending import lend, new_names
from tests.support import servers, stores
from tests.support.redis_groups import Sentinel
from tests.support.servers import HOST, PATIENT


def tried(url, **settings):
    return examine("store", akv.StoreSettings(url, **{"timeout": PATIENT} | settings))


def contents(folder):
    return {path: path.is_file() and path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def server():
    with servers.Redis() as server, redis.Redis(HOST, server.port) as server.client:
        server.url = f"redis://{HOST}:{server.port}"
        yield server


async def test_a_redis_that_is_down_fails_the_doctor(server, sysfs, tmp_path, monkeypatch, capsys):
    async def no_transfers(*_):
        return
        yield

    monkeypatch.setattr(doctor, "_self_tests", no_transfers)
    (config := tmp_path / "akv.toml").write_text(
        f'transport = "tcp"\nstores = ["cache", "redis://:hunter2@{HOST}:{server.port}"]'
    )
    server.kill()
    assert await doctor.run(str(config), as_json=True) == 1
    out, err = capsys.readouterr()
    found = {finding["check"]: finding for finding in json.loads(out)["findings"]}
    assert (found["store 1"]["status"], found["store 2"]["status"]) == ("ok", "error")
    assert found["store 2"]["detail"].startswith(f"{server.url}: the write failed")
    assert "start the server" in found["store 2"]["remedy"]
    assert "hunter2" not in out + err
    assert os.listdir(tmp_path) == ["akv.toml"]


async def test_redis_is_written_only_if_it_is_published_to_and_keeps_nothing(server):
    assert (await tried(server.url, publish=False)).status == "ok"
    assert not {"cmdstat_set", "cmdstat_unlink"} & set(server.client.info("commandstats"))
    assert (await tried(server.url)).status == "ok"
    assert {"cmdstat_set", "cmdstat_getrange"} <= set(server.client.info("commandstats"))
    assert not server.client.keys()


async def test_the_step_that_redis_refuses_is_named(server):
    for command, step in {"set": "write", "getrange": "read", "unlink": "delete"}.items():
        assert not server.client.keys()
        server.client.execute_command("ACL SETUSER akv on >hunter2 ~* +@all", f"-{command}")
        found = await tried(server.url, options={"username": "akv", "password": "hunter2"})
        assert (found.status, f"the {step} failed" in found.detail) == ("error", True)
        assert "login" in found.remedy
    assert [server.client.ttl(key) > 0 for key in server.client.scan_iter()] == [True]
    with server.frozen():
        assert "did not answer" in (await tried(server.url, timeout=0.02)).detail


async def test_a_sentinel_is_followed_or_its_names_are_given(server):
    with Sentinel({"kv": server}) as sentinel:
        assert (await tried(f"redis://{HOST}:{sentinel.port}")).status == "ok"
        found = await tried(f"redis://{HOST}:{sentinel.port}?master=other")
    assert (found.status, "'kv'" in found.detail, "master" in found.remedy) == ("error", True, True)


@pytest.mark.parametrize("publish", [True, False])
async def test_a_directory_is_left_as_it_was_though_it_is_over_its_limit(tmp_path, publish):
    async with lend(StoreSpec(tmp_path.as_uri(), PATIENT, {})) as lent:
        await lent.write(new_names(4), [b"value"] * 4)
    before = contents(tmp_path)
    assert (await tried(tmp_path, publish=publish, options={"max_bytes": "4Ki"})).status == "ok"
    missing = await tried(tmp_path / "not/yet", publish=publish)
    assert missing.status == ("ok" if publish else "warning")
    assert contents(tmp_path) == before


async def test_a_file_is_no_directory(tmp_path):
    (tmp_path / "file").touch()
    found = await tried(tmp_path / "file/below")
    assert (found.status, found.remedy) == ("error", "give the path of a directory")


async def test_a_store_of_others_that_hangs_or_quotes_its_password(tmp_path, monkeypatch):
    monkeypatch.setattr("akv.cli.doctor.stores._GRACE", 0)
    store = stores.install(monkeypatch, tmp_path)()
    store.errors["read"] = KeyError("hunter2 is wrong")
    monkeypatch.setattr(store, "create", lambda spec, f=store.create: f(replace(spec, options={})))
    found = await tried(store.url, options={"password": "hunter2"})
    assert found.detail.endswith("the read failed: '*** is wrong'")
    assert not stores.files_of(store.folder)
    store.stall("start")
    assert "the start failed: it did not answer" in (await tried(store.url, timeout=0.02)).detail
    store.resume()
