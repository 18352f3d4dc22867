"""Options from a file, variables and arguments."""

import dataclasses
import math
from pathlib import Path

import pytest

import akv
from tests.support.caches import SCOPE, Kv

FILE = """
# A comment, with Ünïcode
transport = "tcp"
staging_bytes = "16MiB"
slot_bytes = "1 MB"
peer_timeout = 12
isolation = "when_needed"
peers = ["127.0.0.1", "localhost"]
transport_options = { port = 0 }
stores = [
    "near",
    { url = "far", publish = false, lease_bytes = "2GiB", options = { max_bytes = 8192 } },
]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "akv.toml").write_text(FILE)
    return tmp_path / "akv.toml"


async def test_arguments_override_variables_and_those_the_file(file, monkeypatch):
    variables = {"CONFIG": str(file), "PEER_TIMEOUT": "7.5", "MAX_SENDS": "3", "CHECKSUM": "true"}
    variables |= {"PEERS": "127.0.0.0/8, ::1", "KEY": "", "SERVICE_HOST": "a pod's"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AKV_{name}", value)
    options = akv.load_options(max_sends=5, stage_below="4KiB")
    assert options["settings"] == akv.Settings(
        staging_bytes=16 << 20,
        slot_bytes=1_000_000,
        stage_below=4096,
        peer_timeout=7.5,
        isolation="when_needed",
        max_sends=5,
        checksum=True,
    )
    assert options["peers"] == ["127.0.0.0/8", "::1"]
    assert options["stores"][1].lease_bytes == 2 << 30
    async with akv.Runtime(Kv().cache, SCOPE, **options) as runtime:
        assert runtime.routes["publish", "cpu"] == (str(file.parent / "near"),)


def test_a_file_from_windows_reads_the_same(file):
    clean = akv.load_options(file)
    file.write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    assert akv.load_options(file) == clean
    file.write_text(FILE, encoding="utf-16")
    with pytest.raises(akv.ConfigError, match="not UTF-8"):
        akv.load_options(file)


def test_every_problem_is_named_with_its_origin_and_a_hint(file, monkeypatch):
    file.write_text('stagin_bytes = 1\nslot_bytes = "64m"\nstores = [{ url = "a", timeot = 1 }]\n')
    monkeypatch.setenv("AKV_PEER_TIMOUT", "3")
    monkeypatch.setenv("AKV_INSECURE", "perhaps")
    with pytest.raises(akv.ConfigError) as raised:
        akv.load_options(file, max_peers=0, isolation="sometimes")
    for words in (
        f"'stagin_bytes' in '{file}' is not an option: did you mean 'staging_bytes'?",
        "must be a size such as 64Mi, not '64m'",
        "a store whose 'timeot' is not an option: did you mean 'timeout'?",
        "AKV_PEER_TIMOUT is not an option: did you mean 'peer_timeout'?",
        "AKV_INSECURE must be true or false, not 'perhaps'",
        "the argument isolation must be one of",
        "the argument max_peers must be an integer of at least 1",
    ):
        assert words in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("a = ", "as TOML"),
        ("a =\n", "as TOML"),
        ("#" * (2 << 20), "longer"),
        ("a = 1\nstaging_bytes = 128Mi", "line 2.*text needs quotes"),
        ("a =\N{NO-BREAK SPACE}1", "found NO-BREAK SPACE"),
    ],
    ids=["missing", "malformed", "no value", "huge", "unquoted", "invisible"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "akv.toml").write_text(text)
    with pytest.raises(akv.ConfigError, match=cause):
        akv.load_options(tmp_path / "akv.toml")


@pytest.fixture
def load(monkeypatch):
    """Load the options with these variables set."""

    def load(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return akv.load_options()

    return load


def refusal(call, *arguments, **keywords):
    with pytest.raises(akv.ConfigError) as raised:
        call(*arguments, **keywords)
    return str(raised.value)


def test_sizes_and_durations_are_taken_wherever_they_are_typed(file, load):
    typed = {"staging_bytes": "128Mi", "stage_below": "8k", "peer_timeout": "1m30s"}
    expected = akv.Settings(staging_bytes=128 << 20, stage_below=8000, peer_timeout=90)
    file.write_text("".join(f'{name} = "{text}"\n' for name, text in typed.items()))
    assert akv.load_options(file)["settings"] == expected
    assert load(**{f"AKV_{name.upper()}": v for name, v in typed.items()})["settings"] == expected
    assert akv.load_options(**typed)["settings"] == expected
    assert akv.Settings(**typed) == dataclasses.replace(akv.Settings(), **typed) == expected
    helm = akv.load_options(staging_bytes=1.34217728e08, max_sends="1e+06")["settings"]
    assert repr((helm.staging_bytes, helm.max_sends)) == "(134217728, 1000000)"

    typed = {"url": "redis://kv", "timeout": "500ms", "lease_bytes": "1Gi"}
    expected = akv.StoreSettings("redis://kv", timeout=0.5, lease_bytes=1 << 30)
    assert akv.load_options(stores=[typed])["stores"] == [akv.StoreSettings(**typed)] == [expected]


@pytest.mark.parametrize("value", [math.inf, math.nan, -1, True, "soon", "1ms", [1]])
def test_a_duration_that_is_none_or_too_short_is_refused(value):
    assert "peer_timeout must be a" in refusal(akv.load_options, peer_timeout=value)
    settings = akv.Settings(peer_timeout=value)
    assert "peer_timeout must be a" in refusal(akv.Runtime, Kv().cache, SCOPE, settings=settings)


@pytest.mark.parametrize("service", ["AKV", "AKV_PREFILL", "AKV_PEERS", "AKV_KEY", "AKV_CONFIG"])
def test_what_kubernetes_and_docker_inject_for_a_service_is_ignored(load, service):
    injected = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "5600",
        "SERVICE_PORT_KV_CONTROL": "5600",
        "PORT": "tcp://10.0.0.1:5600",
        "PORT_5600_TCP": "tcp://10.0.0.1:5600",
        "PORT_5600_TCP_PROTO": "tcp",
        "PORT_5600_TCP_PORT": "5600",
        "PORT_4791_UDP_ADDR": "fd00::1",
        "NAME": "/decode/akv",
        "ENV_AKV_LISTEN": "tcp://0.0.0.0:5600",
    }
    assert load(**{f"{service}_{name}": text for name, text in injected.items()}) == load()


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("AKV_KEY_FILE", "did you mean 'key'?"),
        ("AKV_CONFIG_PATH", "did you mean 'config'?"),
        ("AKV_STORE", "did you mean 'stores'?"),
        ("AKV_PORT", "did you mean 'listen'?"),
        ("AKV_ENGINE_CONFIG", "did you mean 'transport_options'?"),
        ("AKV_ENV_FILE", "those are advertise, "),
        ("AKV_NAME", "those are advertise, "),
    ],
)
def test_any_other_variable_is_reported_without_its_value(load, variable, hint):
    message = refusal(load, **{variable: "5600"})
    assert message.startswith(f"the variable {variable} is not an option: {hint}")
    assert "5600" not in message


def test_a_reference_that_was_not_expanded_is_refused_wherever_it_is(file, load):
    file.write_text(
        'key = "${SECRETS}/fleet.key"\n'
        'peers = { "$(PEER)" = "akv-public-" }\n'
        'stores = [{ url = "s3://kv", options = { region = "${REGION:-s3cr}" } }]\n'
    )
    stores = "/near,$(FAR)"
    message = refusal(load, AKV_CONFIG=str(file), AKV_STORES=stores, AKV_SLOT_BYTES="$(SLOT)")
    message += refusal(load, AKV_CONFIG="$(FILE)", AKV_ADVERTISE="$(POD_IP)")
    message += refusal(akv.load_options, stores="redis://:a${s3cr}@kv")
    for words in (
        f"'key' in '{file}' has ${{SECRETS}}, which was not expanded",
        f"'peers' in '{file}' has $(PEER)",
        "a store whose 'options' has ${REGION}",
        "AKV_STORES has a store whose 'url' has $(FAR)",
        "AKV_SLOT_BYTES has $(SLOT)",
        "AKV_CONFIG has $(FILE)",
        "AKV_ADVERTISE has $(POD_IP)",
        "the argument stores has a store whose 'url' has a variable",
    ):
        assert words in message
    assert "s3cr" not in message


@pytest.mark.parametrize("form", ["{}\n", " {}\r", '"{}"', "'{}'\n"])
def test_quotes_and_newlines_around_a_variable_change_nothing(file, load, form):
    clean = {
        "AKV_CONFIG": str(file),
        "AKV_KEY": "/etc/akv/fleet.key",
        "AKV_STORES": "/near,redis://kv",
        "AKV_PEERS": '["10.0.0.0/8"]',
        "AKV_FENCE_TIMEOUT": "2s",
        "AKV_LISTEN": "",
    }
    assert load(**{name: form.format(text) for name, text in clean.items()}) == load(**clean)


@pytest.mark.parametrize("text", ["[::1]:5600,kv", '"[::1]:5600", "kv"', "[::1]:5600\nkv\n"])
def test_a_list_has_commas_or_lines(load, text):
    assert load(AKV_PEERS=text)["peers"] == ["[::1]:5600", "kv"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"/near', "stray quote"),
        ("/near # the fast disk", "a comment"),
        ("redis://:s3cr\n@kv", "a newline"),
        ("[/near /far]", "must be JSON"),
    ],
)
def test_a_garbled_list_of_stores_names_no_directory(load, text, cause):
    message = refusal(load, AKV_STORES=text)
    assert cause in message
    assert "s3cr" not in message


def test_paths_are_relative_to_the_file(file):
    file.write_text(
        "key = '10:00.key'\n"
        "stores = ['near', './a:b', '~/kv', 'redis://kv']\n"
        "peers = { a = 'a.pub', b = ['akv-public-0', 'b.pub'] }\n"
        "operators = ['akv-public-1', '/etc/operators']\n"
    )
    options, folder = akv.load_options(file), file.parent
    assert options["key"] == folder / "10:00.key"
    paths = [folder / "near", folder / "a:b", Path.home() / "kv"]
    assert [store.url for store in options["stores"]] == [*paths, "redis://kv"]
    assert options["peers"] == {"a": f"{folder}/a.pub", "b": ["akv-public-0", f"{folder}/b.pub"]}
    assert options["operators"] == ["akv-public-1", "/etc/operators"]


@pytest.mark.parametrize("mistake", ["localhost:6379", "10.0.0.7", "redis:/kv", "$STORE", " near"])
def test_a_mistyped_store_does_not_become_a_path_beside_the_file(file, mistake):
    file.write_text(f"stores = ['{mistake}']")
    assert refusal(akv.load_options, file).startswith(f"'stores' in '{file}' has a store whose")


def test_a_backends_options_become_strings_or_are_reported(file):
    file.write_text(
        "transport_options = { port = 5601 }\n"
        "stores = [{ url = 's3://kv', options = { allow_http = true } }]"
    )
    options = akv.load_options(file)
    assert options["transport_options"] == {"port": "5601"}
    assert options["stores"][0].options == {"allow_http": "true"}
    for value, kind in ("['TLS=tcp']", "list"), ("{ TLS = 'tcp' }", "dict"):
        file.write_text(f"transport_options = {{ engine_config = {value} }}")
        assert f"'engine_config' one string, not a {kind}" in refusal(akv.load_options, file)


def test_one_bad_store_or_file_does_not_hide_another_problem(tmp_path):
    stores = [{"timeout": 1}, {"url": "a", "fetch": False, "publish": False}]
    key = "akv-secret-" + "5" * 64
    message = refusal(akv.load_options, tmp_path / "absent.toml", stores=stores, key=key)
    for words in "No such file", "'url' must be", "neither fetch nor publish", "a secret key":
        assert words in message
    assert "5555" not in message.replace(str(tmp_path), "")


def test_an_engines_own_options_are_checked_with_the_others():
    own = {"claim_timeout": float}
    assert akv.load_options(None, own, claim_timeout="2m")["claim_timeout"] == 120
    message = refusal(akv.load_options, None, own, claim_timout=1, max_peers=0)
    assert "did you mean 'claim_timeout'?; the argument max_peers must" in message
    assert "claim_timeout must be a" in refusal(akv.load_options, None, own, claim_timeout=[])
