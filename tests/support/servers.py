"""Real Redis, Valkey and S3 servers on free loopback ports.

Import the fixture `redis_server` or `s3_server` to share a server, or enter `Redis()` or `S3()` for
one to kill. A missing program skips the test, or fails it if PYTEST_AKV_REQUIRE_SERVERS is set.
"""

import http.client
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from akv.backends import StoreSpec
from tests.support.ports import free_ports

HOST = "127.0.0.1"
PATIENT = 60.0

_INSTALLED = Path(__file__).parents[2] / ".servers"
_ATTEMPTS = 3  # another process may take a port between our finding it and the server's binding it


def program(name):
    ours = _INSTALLED / ("valkey/bin" if name.startswith("valkey") else "bin")
    if found := shutil.which(name, path=os.pathsep.join([str(ours), *os.get_exec_path()])):
        return found
    reason = f"{name} is not installed (`make servers` installs the servers)"
    if os.environ.get("PYTEST_AKV_REQUIRE_SERVERS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


class Server:
    """A context manager. `restart` keeps the ports."""

    process = None
    variables = ()

    def __enter__(self):
        self._program = program(self.name)
        self.ports = []
        self.folder = Path(tempfile.mkdtemp(prefix="akv-"))
        try:
            for _ in range(_ATTEMPTS):
                self.ports = free_ports(self.port_count)
                self.port = self.ports[0]
                if self._start():
                    return self
            raise RuntimeError(self._complaint())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        if not self._start():
            raise RuntimeError(self._complaint())

    def _start(self):
        # The server must not outlive a test run that is killed.
        guard = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*guard, self._program, *map(str, self._arguments())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder)} | dict(self.variables),
            )
        deadline = time.monotonic() + PATIENT
        while self.process.poll() is None:
            with suppress(OSError, http.client.HTTPException):
                if self._is_ready():
                    return True
            if time.monotonic() > deadline:
                raise RuntimeError(self._complaint())
            time.sleep(0.02)
        return False

    def _complaint(self):
        return f"{self.name} did not start:\n{(self.folder / 'log').read_text()[-3000:]}"


class Redis(Server):
    """Keeps nothing on disk, so a restart empties it. Arguments may have `{port}` and `{spare}`."""

    name, port_count = "redis-server", 2

    def __init__(self, *arguments):
        self._extra = arguments

    def spec(self, timeout=PATIENT, **options):
        """For a fresh namespace. The URL alone names it."""
        url = f"redis://{HOST}:{self.port}?namespace={secrets.token_hex(8)}"
        return StoreSpec(url, timeout, options)

    def _arguments(self):
        extra = [str(each).format(port=self.port, spare=self.ports[1]) for each in self._extra]
        return ["--bind", HOST, "--port", self.port, "--save", "", *extra]

    def _is_ready(self):
        return "Ready to accept connections" in (self.folder / "log").read_text()


class Valkey(Redis):
    name = "valkey-server"


class S3(Server):
    """SeaweedFS, with one bucket. Each of `users` is also an access key, with the same secret."""

    name, port_count = "weed", 8
    bucket, key, secret = "akv", "tests", "not+a/secret"
    users = (
        ("tests", "Admin Read Write"),
        ("no-list", "Read Write"),
        ("no-read", "List Write"),
        ("write-only", "Write"),
    )
    # Asked for more than one volume, a new master waits 15 seconds before it makes the rest.
    variables = (("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1"),)

    def spec(self, timeout=PATIENT, **options):
        """For a fresh prefix. With credentials given, obstore asks no metadata service for any."""
        login = {"access_key_id": self.key, "secret_access_key": self.secret}
        place = {"endpoint": f"http://{HOST}:{self.port}", "region": "us-east-1"}
        url = f"s3://{self.bucket}/{secrets.token_hex(8)}"
        return StoreSpec(url, timeout, login | place | options)

    def kill(self):
        super().kill()
        for port in self.ports:  # no flag moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def _arguments(self):
        users = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": self.secret}],
                "actions": actions.split(),
            }
            for name, actions in self.users
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": users}))
        parts = "s3", "filer", "master", "volume"
        flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        return [
            *("-logtostderr", "server", "-s3", "-dir=.", "-s3.config=s3.json"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-master.peers=none"),
            *(f"-{flag}={port}" for flag, port in zip(flags, self.ports, strict=True)),
            *("-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *("-volume.max=32", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"),
        ]

    def _is_ready(self):
        self.ask(self.port, "GET", "/status")
        # The first write makes the bucket and a volume. Some versions then refuse more for a while.
        write = "PUT", f"/buckets/{self.bucket}/ready", bytes(4096)
        return all(self.ask(self.ports[2], *write) < 300 for _ in range(2))

    def ask(self, port, *request):
        connection = http.client.HTTPConnection(HOST, port, timeout=10)
        try:
            connection.request(*request)
            return connection.getresponse().status
        finally:
            connection.close()


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    """No test sees the user's own credentials, and none can reach a real metadata service."""
    with pytest.MonkeyPatch.context() as patch, S3() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
            patch.setenv(name, str(server.folder / "absent"))
        for name in "AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT":
            patch.setenv(name, f"http://{HOST}:{server.port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield server
