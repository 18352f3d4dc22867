"""What is taken for a directory, what for a URL, and what for a mistake."""

import json
import os
import traceback
from pathlib import Path

import pytest

import akv
from akv.cli.main import main
from akv.runtime.load_backends import tier_of
from tests.support.caches import SCOPE, Kv

MISTAKES = {
    "redis://host:port": [
        *("localhost:6379", "kv:6379/0", "kv:", ":6379", "//kv:6379", "kv:6379?ttl=1", "localhost"),
        *("10.0.0.7", "10.0.0.7:6379/0", "::1", "fd00::7", "[fd00::7]:6379", "[::1]", "fe80::1%lo"),
        *("kv.prod.svc.cluster.local", "kv.cache.amazonaws.com", ":hunter2@kv", "me:hunter2@kv:1"),
        "kv:6379,password=hunter2",
    ],
    "scheme://": ["redis:/kv:6379", "redis:kv", "redis//kv", "file:cache", "://:hunter2@kv"],
    "never expanded": [
        *("$(REDIS_URL)", "${STORE}", "$STORE", "$store", "{{ .Values.store }}", "%STORE%"),
        *("/cache/$(POD_NAME)", "/cache/pod-$ID", "${URL:-redis://:hunter2@kv}", "<no value>"),
        *("redis://$(HOST):6379", "redis://:hunter2@kv:${PORT}", "redis://:$(PASSWORD)@kv"),
        *("redis://kv?namespace=$(FLEET)", "s3://bucket/{{ env }}", "file:///$HOME/cache"),
        *("redis://:$REDIS_PASSWORD@kv", "me:a$Hunter2@kv", "redis://:a?b=$Hunter2@kv"),
    ],
    "a space or a line break": [" ", " /cache", "/cache\n", "redis://:hunter2@kv "],
    "remove the quotes": ['"/cache"', "'redis://:hunter2@kv'", '""'],
    "several stores": [
        *("/a,/b", "/a /b", "/a:/b", "a,b", "/a;redis://:hunter2@kv", "/a,kv:6379", '["/a"]'),
        *("redis://a,redis://b", "redis://:hunter2@a, /b", "redis://a?ttl=1,s3://b", "s3://a/b,/c"),
    ],
    "placeholder": ["None", "null", "<store>", "{store}", "AKV_STORES=cache"],
    "file:///path\\?option=value": ["/cache?max_bytes=1Gi"],
    "three slashes": ["file://cache", "file://./cache", "file://~/cache"],
    "does not exist": ["~no-such-user/cache"],
    "brackets": ["redis://fd00::7:6379", "redis://:hunter2@::1"],
    "one name": ["redis://a,b", "redis://a b:6379", "redis://a..b", "redis://<host>"],
    "longer than": ["a," * 10_000],
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    yield
    assert not os.listdir(folder)


@pytest.mark.parametrize("advice", MISTAKES)
def test_a_mistake_is_refused_with_what_to_type_and_no_password(advice):
    cache = Kv().cache
    for typed in MISTAKES[advice]:
        with pytest.raises(akv.ConfigError, match=advice) as caught:
            akv.Runtime(cache, SCOPE, transport="tcp", stores=[typed])
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)).lower(), typed


def test_a_file_is_checked_before_its_folder_is_joined(tmp_path):
    for typed in "localhost:6379", "10.0.0.7", "%STORE%", "a,b", " cache":
        (file := tmp_path / "akv.toml").write_text(f"stores = {json.dumps([typed])}")
        with pytest.raises(akv.ConfigError, match=r"akv\.toml"):
            akv.load_options(file)


def test_the_demo_refuses_a_mistake_before_it_loads_a_model(capsys, tmp_path):
    assert main(["demo", "--model", str(tmp_path), "--store", "localhost:6379"]) == 2
    assert "redis://host:port" in (said := capsys.readouterr().err)
    assert "loading" not in said


def test_a_variable_in_an_option_is_refused():
    for options in {"namespace": "$(FLEET)"}, {"password": "${PASSWORD}"}:
        with pytest.raises(ValueError, match="never expanded"):
            tier_of(akv.StoreSettings("redis://kv", options=options))


def test_paths_are_directories():
    for typed in [
        *("cache", "a/b", ".", "..", ".cache", "../cache", "~/cache", "redis", "cache.d", "v1.2"),
        *("./localhost:6379", "/mnt/10.0.0.7:6379", "cache:v2", "my cache", "/a,b", "é #1?", "50%"),
        *("/run/2026-01-01T10:30", "/mnt/c$", "/mnt/a%20b%20c", "/lustre/me@lab", "/a=b/{c}"),
    ]:
        for given in typed, Path(typed).expanduser().absolute():
            assert tier_of(given).name == str(Path(typed).expanduser().absolute())
    assert tier_of(Path("/$(HOME)").as_uri()).name == "file:///%24%28HOME%29"


def test_urls_keep_their_odd_passwords_and_take_sizes_and_durations():
    for url, name in {
        "redis://:pa$SWORD{{@kv": "redis://kv",
        "redis://:$Ecret,1@kv:1/2?namespace={akv}&ttl=1h30m": "redis://kv:1/2",
        "redis://[fe80::1%25eth0]:1": "redis://[fe80::1%25eth0]:1",
        "file:///caf%C3%A9B%20?max_bytes=128Mi": "file:///caf%C3%A9B%20",
    }.items():
        assert tier_of(url).name == name
    stores = [tier_of(f"file:///cache?max_bytes={size}").store for size in ("128Mi", 128 << 20)]
    assert stores[0].capacity(4096) == stores[1].capacity(4096)
