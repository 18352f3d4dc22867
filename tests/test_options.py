"""Options from a file, variables and arguments."""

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
    variables |= {"PEERS": "127.0.0.0/8, ::1", "KEY": "", "SERVICE_HOST": "a pod's", "PORT": "x"}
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
        "AKV_INSECURE is wrong",
        "the argument isolation is wrong",
        "the argument max_peers must be an integer of at least 1",
    ):
        assert words in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("a = ", "as TOML"), ("#" * (2 << 20), "longer")],
    ids=["missing", "malformed", "huge"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "akv.toml").write_text(text)
    with pytest.raises(akv.ConfigError, match=cause):
        akv.load_options(tmp_path / "akv.toml")
