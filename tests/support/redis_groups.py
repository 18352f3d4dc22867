"""Real clusters and sentinels. However slow the machine, only a test makes them fail over."""

import subprocess
import time
from contextlib import ExitStack

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers import HOST, PATIENT, Redis, program

SLOTS = 16384


def certify(folder, names):
    """Make a key and a self-signed certificate for `names`, such as `DNS:localhost`."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=akv"
    files = ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={names}"]
    subprocess.run([program("openssl"), *command.split(), *files], check=True)
    return key, certificate


def tell(server, *command, **login):
    """Send one command on a connection of its own, and return the reply as it came."""
    options = {"retry": Retry(NoBackoff(), 0), "protocol": 2} | login
    with redis.Redis(HOST, server.port, **options) as client:
        client.response_callbacks.clear()
        return client.execute_command(*command)


def wait_for(condition):
    deadline = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < deadline, "the servers did not settle"
        time.sleep(0.02)


class Cluster(ExitStack):
    """`nodes` are the primaries, with even shares of the slots, and then the first's replicas.

    `login` is what redis-py needs to reach them.
    """

    def __init__(self, kind=Redis, *arguments, shards=3, replicas=0, **login):
        super().__init__()
        self._kind, self._arguments, self._login = kind, arguments, login
        self._shards, self._replicas = shards, replicas

    def __enter__(self):
        flags = "--cluster-enabled yes --cluster-port {spare} --repl-diskless-sync-delay 0 --hz 100"
        flags += " --cluster-node-timeout 600000 --cluster-allow-replica-migration no"
        with ExitStack() as stack:
            self.nodes = [
                stack.enter_context(self._kind(*flags.split(), *self._arguments))
                for _ in range(self._shards + self._replicas)
            ]
            self._form()
            self.push(stack.pop_all())
        return self

    def tell(self, node, *command):
        return tell(node, *command, **self._login)

    def id_of(self, node):
        return self.tell(node, "CLUSTER", "MYID")

    def _form(self):
        for number, node in enumerate(self.nodes):
            self.tell(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if number < self._shards:
                first, stop = (SLOTS * each // self._shards for each in (number, number + 1))
                self.tell(node, "CLUSTER", "ADDSLOTSRANGE", first, stop - 1)
        for number, node in enumerate(self.nodes):
            for other in self.nodes[:number]:
                self.tell(node, "CLUSTER", "MEET", HOST, *other.ports)
        wait_for(lambda: all(map(self._is_up, self.nodes)))
        for replica in self.nodes[self._shards :]:
            self.tell(replica, "CLUSTER", "REPLICATE", self.id_of(self.nodes[0]))
        wait_for(lambda: all(map(self._sees_replicas, self.nodes)))

    def _is_up(self, node):
        return b"cluster_state:ok" in self.tell(node, "CLUSTER", "INFO")

    def _sees_replicas(self, node):
        return self.tell(node, "CLUSTER", "NODES").count(b"slave") == self._replicas


class Sentinel(Redis):
    """Watches `masters`, which maps names to servers. `lines` go into its configuration."""

    def __init__(self, masters, *lines, kind=Redis):
        self.name, self._lines = kind.name, list(lines)
        for name, server in masters.items():
            self._lines[:0] = [
                f"sentinel monitor {name} {HOST} {server.port} 1",
                f"sentinel down-after-milliseconds {name} 600000",
            ]

    def _arguments(self):
        (self.folder / "sentinel.conf").write_text("\n".join(self._lines) + "\n")
        return ["sentinel.conf", "--sentinel", "--bind", HOST, "--port", self.port]

    def _is_ready(self):
        try:
            return tell(self, "PING")
        except redis.ConnectionError as error:
            return isinstance(error, redis.AuthenticationError)
