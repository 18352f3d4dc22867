"""Logging in to S3 with the profiles in ~/.aws. The proxy plays STS and the metadata service."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from akv.backends import StoreSpec
from akv.conformance.lending import lend, new_names
from akv_stores.s3 import login
from tests.support import servers
from tests.support.servers import PATIENT
from tests.support.workers import until
from tests.transports.stores.s3_proxy import S3Proxy

s3_server = servers.s3_server

SECRET = servers.S3.secret


@pytest.fixture
async def proxy(s3_server, monkeypatch):
    async with S3Proxy(s3_server.port) as proxy:
        for name in "AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT":
            monkeypatch.setenv(name, proxy.endpoint)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def aws(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    (folder := tmp_path / ".aws").mkdir()
    return folder


def keys(profile, user):
    return f"[{profile}]\naws_access_key_id = {user}\naws_secret_access_key = {SECRET}\n"


def opened(timeout=PATIENT, **options):
    return lend(StoreSpec("s3://akv/profiles", timeout, options))


def in_time(**span):
    return (datetime.now(UTC) + timedelta(**span)).strftime("%Y-%m-%dT%H:%M:%SZ")


async def signer(lent, proxy):
    assert await lent.has(new_names(1)) == [False]
    return proxy.requests[-1].signer


async def test_options_outrank_variables_and_variables_outrank_profiles(aws, proxy, monkeypatch):
    async def chosen(**options):
        async with opened(**options) as lent:
            return await signer(lent, proxy)

    (aws / "credentials").write_text(keys("default", "tests") + keys("other", "no-list"))
    (aws / "config").write_text(
        "[default]\nregion = eu-west-1\n[profile other]\nregion = sa-east-1"
    )
    assert await chosen() == ("tests", "eu-west-1")
    monkeypatch.setenv("AWS_PROFILE", "other")
    assert await chosen() == ("no-list", "sa-east-1")
    assert await chosen(profile="default", region="us-west-2") == ("tests", "us-west-2")
    assert await chosen(access_key_id="tests", secret_access_key=SECRET) == ("tests", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tests")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert await chosen() == ("tests", "sa-east-1")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert await chosen() == ("tests", "us-east-1")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "belongs-to-the-variables")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "ap-east-1")
    assert await chosen(profile="other") == ("no-list", "ap-east-1")
    assert "belongs-to-the-variables" not in proxy.requests[-1].head


@pytest.mark.parametrize("way", ["", "services = mine\n[services mine]\ns3 =\n  "])
async def test_a_profile_gives_the_endpoint(aws, proxy, monkeypatch, way):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (aws / "config").write_text(f"{keys('default', 'tests')}{way}endpoint_url = {proxy.endpoint}")
    # Whatever the endpoint turns out to be, the request goes no further than the proxy.
    proxy.answer = lambda _: (404, "")
    async with opened(proxy_url=proxy.endpoint) as lent:
        await signer(lent, proxy)
    assert proxy.requests[-1].path.startswith(f"{proxy.endpoint}/akv/profiles/")


async def test_keys_that_are_replaced_in_the_file_are_picked_up(aws, proxy, monkeypatch):
    (aws / "credentials").write_text(keys("default", "tests"))
    async with opened() as lent:
        assert (await signer(lent, proxy))[0] == "tests"
        (aws / "credentials").write_text(keys("default", "no-list"))
        monkeypatch.setattr(login, "_MAX_AGE", 0)
        while (await signer(lent, proxy))[0] != "no-list":
            pass


async def test_a_process_gives_credentials_off_the_loop_and_again_when_they_expire(
    aws, proxy, monkeypatch
):
    def give(user, **span):
        answer = {"AccessKeyId": user, "SecretAccessKey": SECRET, "Expiration": in_time(**span)}
        (aws / "next").write_text(json.dumps({"Version": 1} | answer))
        (aws / "next").rename(aws / "answer")

    script = f"while [ ! -s {aws}/answer ]; do sleep 0.02; done; cat {aws}/answer"
    (aws / "config").write_text(f"[default]\ncredential_process = timeout 60 sh -c '{script}'")
    monkeypatch.setattr(login, "_REST", 0)
    async with opened(timeout=0.2) as lent:
        with pytest.raises(TimeoutError, match="gave no credentials"):
            await lent.has(new_names(1))
        give("tests", seconds=25)
    async with opened() as lent:
        assert (await signer(lent, proxy))[0] == "tests"
        give("no-list", hours=1)
        assert (await signer(lent, proxy))[0] == "no-list"
        (aws / "answer").write_text("this would be refused")
        assert (await signer(lent, proxy))[0] == "no-list"


async def test_a_process_that_hangs_is_run_again(aws, proxy, monkeypatch):
    answer = {"Version": 1, "AccessKeyId": "tests", "SecretAccessKey": SECRET}
    (aws / "answer").write_text(json.dumps(answer))
    hang = f"mkdir {aws}/hung && while [ -d {aws}/hung ]; do sleep 0.02; done"
    script = f"timeout 600 sh -c '{hang}; cat {aws}/answer'"
    (aws / "config").write_text(f"[default]\ncredential_process = {script}")
    async with opened(timeout=0.2) as lent:
        await until((aws / "hung").exists)
        monkeypatch.setattr(login, "_LONGEST_READ", 0.1)
        while not proxy.requests:
            with suppress(TimeoutError):
                await lent.has(new_names(1))
    (aws / "hung").rmdir()
    assert proxy.requests[0].signer[0] == "tests"


async def test_a_role_is_assumed_and_its_token_is_never_shown(aws, proxy):
    def answer(request):
        if b"Action=AssumeRole" not in request.body:
            return 400, f"<Error><Message>{request.head.partition('token: ')[2]}</Message></Error>"
        return 200, (
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>assumed</AccessKeyId>"
            "<SecretAccessKey>secret2</SecretAccessKey><SessionToken>hunter2</SessionToken>"
            f"<Expiration>{in_time(hours=1)}</Expiration></Credentials></AssumeRoleResult>"
            "</AssumeRoleResponse>"
        )

    role = "role_arn = arn:aws:iam::123456789012:role/cache\nsource_profile = base\n"
    (aws / "config").write_text(f"[profile role]\n{role}{keys('profile base', 'tests')}")
    proxy.answer = answer
    async with opened(profile="role") as lent:
        with pytest.raises(OSError, match=r"<Message>\*\*\*"):
            await lent.read(new_names(1), 10)
    assert [each.signer[0] for each in proxy.requests] == ["tests", "assumed"]


async def test_without_keys_the_instance_is_asked_unless_that_is_disabled(aws, proxy, monkeypatch):
    def answer(request):
        if request.path.endswith("/role"):
            role = {"AccessKeyId": "instance", "SecretAccessKey": SECRET, "Token": "token"}
            return 200, json.dumps(role | {"Expiration": in_time(hours=1)})
        return (200, "role") if request.path.startswith("/latest/") else (404, "")

    (aws / "config").write_text("[default]\nregion = eu-west-1")
    proxy.answer = answer
    async with opened() as lent:
        with pytest.raises(OSError, match="there are no credentials"):
            await lent.has(new_names(1))
    assert not proxy.requests
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")  # the fixture has pointed it at the proxy
    async with opened(metadata_endpoint=proxy.endpoint) as lent:
        assert await signer(lent, proxy) == ("instance", "eu-west-1")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("[default]", r"\(mine\) could not be found"),
        ("aws_secret_access_key = hunter2", "Unable to parse"),
        ("[profile mine]\naws_access_key_id = a", "missing: aws_secret_access_key"),
        ("[profile mine]\nmfa_serial = a", "mfa_serial"),
    ],
)
async def test_start_names_the_mistake_in_a_profile(aws, config, complaint):
    (aws / "config").write_text(config)
    with pytest.raises(ValueError, match=complaint) as caught:
        async with opened(profile="mine"):
            pass
    assert "hunter2" not in str(caught.value)
