"""The recipes for vLLM in docs/migrating.md."""

import json
import re
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import pytest

import akv
from akv.integrations.vllm.options import ConnectorOptions
from tests.integrations.recipes import Recipe, check_metrics, source_of
from tests.integrations.vllm.servers import Endpoint, Server, running
from tests.support.inference import execute, free_port, new_prompt, same

VLLM = Path(distribution("vllm").locate_file("vllm"))
CONNECTORS = VLLM / "distributed/kv_transfer/kv_connector"
ROUTER = Path(sys.executable).with_name("vllm-router")
FOLDERS = {"From NixlConnector": "nixl", "From MooncakeConnector": "mooncake"}
EXTRA_KEY = re.compile(r'extra_config(?:\.get)?\((?:\s*#.*)?\s*"(\w+)"')

each_recipe = pytest.mark.parametrize("title", FOLDERS, ids=FOLDERS.values())
on_the_pages_release = pytest.mark.skipif(
    not version("vllm").startswith("0.36."), reason="the page lists the options of vLLM 0.36"
)


def server_for(command, log):
    """`Server` gives the model, the port and what a CPU needs. All else is the page's."""
    program, subcommand, _model, *flags = command.without("--port")
    assert (program, subcommand) == ("vllm", "serve")
    return Server(log, None, *flags, environment=command.environment | {"CUDA_VISIBLE_DEVICES": ""})


def router_for(command, log, ports):
    port = free_port()
    program, *flags = command.with_ports(ports | {command.value_of("--port"): port})
    assert program == ROUTER.name
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(port + 1)]
    environment = command.environment | {"no_proxy": "127.0.0.1"}
    return Endpoint(log, port, execute, [str(ROUTER), *flags], environment=environment)


@each_recipe
def test_the_commands_after_the_move_answer_as_one_server_does(tmp_path, single, title):
    *commands, routing = (recipe := Recipe(title)).commands("After")
    servers = {
        command.value_of("--port"): server_for(command, tmp_path / role)
        for role, command in zip(("prefill", "decode"), commands, strict=True)
    }
    ports = {port: server.port for port, server in servers.items()}
    with (
        running(*servers.values()) as (_, decode),
        running(router_for(routing, tmp_path / "router", ports)) as (router,),
    ):
        prompt = new_prompt(300)
        with decode.loading(len(prompt) - 1):
            assert router.complete(prompt) == same(single.complete(prompt))
        check_metrics(recipe, decode, "vllm:")


@each_recipe
@on_the_pages_release
def test_vllm_has_every_name_from_before_the_move(title):
    *commands, routing = (recipe := Recipe(title)).commands("Before")
    names = recipe.names("Options") | recipe.names("Metrics")
    for command in commands:
        transfer = json.loads(command.value_of("--kv-transfer-config"))
        names |= {*transfer, *transfer.values(), *command.environment} - {"CUDA_VISIBLE_DEVICES"}
    own = CONNECTORS / "v1" / FOLDERS[title]
    source = source_of(own, CONNECTORS / "factory.py", VLLM / "config/kv_transfer.py")
    assert {name for name in names if not re.search(rf"\b{name}\b", source)} == set()

    usage = subprocess.check_output([ROUTER, "--help"], text=True).split()
    assert {word for word in routing.words if word.startswith("--")} <= set(usage)


@each_recipe
@on_the_pages_release
def test_the_page_lists_every_option_and_metric_of_the_old_connector(title):
    recipe, source = Recipe(title), source_of(CONNECTORS / "v1" / FOLDERS[title])
    keys, variables = set(EXTRA_KEY.findall(source)), set(re.findall(r"envs\.(\w+)", source))
    assert "kv_lease_duration" in keys
    assert keys | variables <= recipe.names("Options")
    assert set(re.findall(r'name="(vllm:\w+)"', source)) == recipe.names("Metrics")
    for key in keys - {"mamba_checkpoint_backoff"}:  # the page says that these must be removed
        with pytest.raises(akv.ConfigError, match=key):
            ConnectorOptions.load({key: 1})
