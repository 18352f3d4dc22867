"""The Kubernetes manifest, as far as it can be tested without a cluster.

A `Pod` does the kubelet's part. It expands the variables, and mounts the Secret that is made in
docs/kubernetes.md.
"""

import asyncio
import ipaddress
import json
import os
import re
import shutil
from contextlib import AsyncExitStack, chdir
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml

import akv
from akv.cli.main import main
from akv.integrations.common import Options
from tests.support.caches import SCOPE, Kv
from tests.support.workers import Worker

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/kubernetes.md").read_text()
MANIFEST = list(yaml.safe_load_all((ROOT / "examples/kubernetes/vllm.yaml").read_text()))
ROLES = "prefill", "decode"
SECRET = re.search(r"kubectl -n (\S+) create secret generic (\S+) (.*)", PAGE)


def find(kind, name):
    (found,) = [it for it in MANIFEST if (it["kind"], it["metadata"]["name"]) == (kind, name)]
    return found


def selected(labels):
    """The names of the Deployments whose pods have these labels."""
    deployments = [each for each in MANIFEST if each["kind"] == "Deployment"]
    return {
        each["metadata"]["name"]
        for each in deployments
        if labels.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    }


class Pod:
    def __init__(self, name, address="10.244.0.5"):
        deployment = find("Deployment", name)
        self.address, self.spec = address, deployment["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        fields = {
            "status.podIP": address,
            "metadata.namespace": deployment["metadata"]["namespace"],
        }
        self.variables = {}
        for source in self.container.get("envFrom", []):  # Kubernetes expands nothing in these
            self.variables |= find("ConfigMap", source["configMapRef"]["name"])["data"]
        for each in self.container["env"]:
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            self.variables[each["name"]] = fields[field] if field else self._expanded(each["value"])
        self.arguments = [self._expanded(each) for each in self.container["args"]]
        self.flags = dict(
            each[2:].partition("=")[::2] for each in self.arguments if "--" in each[:2]
        )
        self.ports = {each["name"]: each["containerPort"] for each in self.container["ports"]}

    def _expanded(self, text):
        """A reference to a variable that is not defined yet stays as it is."""
        return re.sub(r"\$\((\w+)\)", lambda name: self.variables.get(name[1], name[0]), text)

    @property
    def ranks(self):
        return range(int(self.flags["tensor-parallel-size"]))

    def mount_of(self, kind):
        """Return the volume of this kind, and where the container has it."""
        (volume,) = [each for each in self.spec["volumes"] if kind in each]
        (mount,) = [it for it in self.container["volumeMounts"] if it["name"] == volume["name"]]
        return volume[kind], mount

    def options(self, secret, **replaced):
        """What the connector would load, with the folder `secret` in place of the mount."""
        path = self.mount_of("secret")[1]["mountPath"]
        variables = {name: it.replace(path, str(secret)) for name, it in self.variables.items()}
        given = json.loads(self.flags["kv-transfer-config"])["kv_connector_extra_config"]
        with mock.patch.dict(os.environ, variables | replaced, clear=True):
            return Options.load(given)


@pytest.fixture
def secret(tmp_path, capsys):
    """Run the page's `akv keygen` commands in `tmp_path`, and return the Secret's folder."""
    with chdir(tmp_path):
        for key, public in re.findall(r"akv keygen (\S+) > (\S+)", PAGE):
            assert main(["keygen", key]) == 0
            Path(public).write_text(capsys.readouterr().out)
    (folder := tmp_path / "secret").mkdir()
    for name in re.findall(r"--from-file=(\S+)", SECRET[3]):
        shutil.copy(tmp_path / name, folder)
    return folder


@pytest.fixture(params=ROLES)
def pod(request):
    return Pod(request.param)


@pytest.mark.parametrize("name", [*ROLES, "router"])
def test_every_variable_is_defined_before_it_is_used(name):
    pod = Pod(name)
    assert [each for each in [*pod.variables.values(), *pod.arguments] if "$(" in each] == []


def test_the_connector_is_set_up_as_the_page_on_vllm_says(pod):
    documented = re.search(r"AKV='(.*?)'", (ROOT / "docs/vllm.md").read_text(), re.DOTALL)[1]
    assert json.loads(documented).items() <= json.loads(pod.flags["kv-transfer-config"]).items()
    assert pod.container["resources"]["limits"]["nvidia.com/gpu"] == len(pod.ranks)


@pytest.mark.parametrize("address", ["10.244.0.5", "fd00::5"])
@pytest.mark.parametrize("role", ROLES)
def test_each_rank_gets_valid_options_and_the_ports_that_are_declared(role, address, secret):
    pod = Pod(role, address)
    ports = {"http": int(pod.flags["port"])}
    for rank in pod.ranks:
        options = pod.options(secret).for_rank(rank)
        akv.Runtime(Kv().cache, SCOPE, **options)  # this checks them, and binds nothing
        assert options["advertise"] == pod.flags["host"] == address
        ports[f"akv-control-{rank}"] = int(options["listen"].rpartition(":")[2])
        ports[f"akv-data-{rank}"] = int(options["transport_options"]["port"])
    assert ports == pod.ports
    assert len(set(ports.values())) == len(ports)


def test_the_mounts_are_those_that_the_key_and_vllm_need(pod, secret):
    volume, mount = pod.mount_of("secret")
    assert (volume["secretName"], "subPath" in mount) == (SECRET[2], False)
    options = pod.options(secret).runtime
    assert {options["key"], *map(Path, options["operators"])} == set(secret.iterdir())
    volume, mount = pod.mount_of("emptyDir")
    assert (volume["medium"], mount["mountPath"]) == ("Memory", "/dev/shm")
    assert "IPC_LOCK" in pod.container["securityContext"]["capabilities"]["add"]


def test_the_grace_period_outlasts_the_drain(pod, secret):
    options, shutdown = pod.options(secret), int(pod.flags["shutdown-timeout"])
    sleep, seconds = pod.container["lifecycle"]["preStop"]["exec"]["command"]
    assert sleep == "sleep"
    assert shutdown > options.claim_timeout + options.runtime["settings"].drain_timeout + 5
    assert pod.spec["terminationGracePeriodSeconds"] > int(seconds) + shutdown


@pytest.mark.parametrize("name", [*ROLES, "router"])
def test_a_deployment_selects_its_own_pods_and_probes_their_http_port(name):
    pod = Pod(name)
    assert selected(find("Deployment", name)["spec"]["selector"]["matchLabels"]) == {name}
    probes = [probe for kind, probe in pod.container.items() if kind.endswith("Probe")]
    assert {pod.ports[probe["httpGet"]["port"]] for probe in probes} == {int(pod.flags["port"])}


def test_clients_reach_the_router_and_it_may_find_both_pools():
    router, service = Pod("router"), find("Service", "router")["spec"]
    assert selected(service["selector"]) == {"router"}
    assert [router.ports[it["targetPort"]] for it in service["ports"]] == [
        int(router.flags["port"])
    ]
    for role in ROLES:
        assert selected(dict([router.flags[f"{role}-selector"].split("=")])) == {role}
        assert router.flags["service-discovery-port"] == Pod(role).flags["port"]

    namespaces = {each["metadata"]["namespace"] for each in MANIFEST}
    assert namespaces == {router.flags["service-discovery-namespace"]} == {SECRET[1]}
    account = find("ServiceAccount", router.spec["serviceAccountName"])
    binding = find("RoleBinding", "router")
    assert binding["subjects"] == [{"kind": "ServiceAccount", **account["metadata"]}]
    (rule,) = find("Role", binding["roleRef"]["name"])["rules"]
    assert rule["resources"] == ["pods"]
    assert {"list", "watch"} <= set(rule["verbs"])


def test_the_policy_opens_every_port_to_workers_and_only_http_to_the_router():
    policy = find("NetworkPolicy", "workers")["spec"]
    assert selected(policy["podSelector"]["matchLabels"]) == set(ROLES)
    allowed = {
        name: [each["port"] for each in rule.get("ports", [])] or "all"
        for rule in policy["ingress"]
        for source in rule["from"]
        for name in selected(source["podSelector"]["matchLabels"])
    }
    assert allowed == {"prefill": "all", "decode": "all", "router": [Pod("decode").ports["http"]]}


async def test_every_rank_of_a_prefill_pod_reaches_every_rank_of_a_decode_pod(secret, capsys):
    """The pod network is moved to loopback, where each pod has an address and so its own ports."""
    network = ipaddress.ip_network(re.sub(r"^\d+", "127", Pod("decode").variables["AKV_PEERS"]))
    first = 2 + 2 * (os.getpid() % (network.num_addresses // 2 - 2))  # other runs take others
    pods = [Pod(role, str(network[first + index])) for index, role in enumerate(ROLES)]

    async def start(pod, rank):
        listen = pod.variables["AKV_LISTEN"].replace("0.0.0.0", pod.address)
        # Pods share no network namespace, and so no slots. This setting has the same effect.
        transport = json.loads(pod.variables["AKV_TRANSPORT_OPTIONS"]) | {
            "engine_config": "TLS=tcp"
        }
        options = pod.options(
            secret,
            AKV_LISTEN=listen,
            AKV_PEERS=str(network),
            AKV_TRANSPORT_OPTIONS=json.dumps(transport),
        )
        runtime = akv.Runtime((kv := Kv()).cache, SCOPE, **options.for_rank(rank))
        return Worker(kv, await stack.enter_async_context(runtime))

    async with AsyncExitStack() as stack:
        prefills, decodes = [[await start(pod, rank) for rank in pod.ranks] for pod in pods]
        for salt, (prefill, decode) in enumerate((p, d) for p in prefills for d in decodes):
            ticket = prefill.ticket(f"request {salt}", tokens=100)
            send = prefill.send(ticket, salt=salt)
            await asyncio.gather(send, decode.receive(ticket), send.released())
            assert decode.holds(ticket, salt=salt)
            decode.assert_uses("tcp")

        listening = {tuple(each.laddr) for each in psutil.Process().net_connections("tcp")}
        for pod in pods:
            ports = [port for name, port in pod.ports.items() if name.startswith("akv-")]
            assert {(pod.address, port) for port in ports} <= listening

        keys = re.search(r"akv status \S+ --key (\S+) --runtime-key (\S+)", PAGE).groups()
        key, public = (str(secret.parent / name) for name in keys)
        command = ["status", decodes[0].runtime.address, "--key", key, "--runtime-key", public]
        assert await asyncio.to_thread(main, command) == 0
        assert prefills[0].runtime.endpoint in capsys.readouterr().out
    assert all(each.runtime.closed_clean for each in prefills + decodes)
