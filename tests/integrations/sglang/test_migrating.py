"""The recipe for SGLang in docs/migrating.md."""

import argparse
import re
import sys
from pathlib import Path

import sglang
from sglang.srt.server_args import ServerArgs

from tests.integrations.recipes import Recipe, check_metrics, source_of, total
from tests.integrations.sglang.servers import HOST, ROLES, Endpoint, Server, running
from tests.support.inference import execute, free_port, new_prompt, same

SGLANG = Path(sglang.__file__).parent / "srt"
RECIPE = Recipe("From SGLang's back ends")
BOOTSTRAP = "--disaggregation-bootstrap-port"


class PagesRouter(Endpoint):
    def __init__(self, command, log, ports):
        port = free_port()
        program, *flags = command.with_ports(ports | {command.value_of("--port"): port})
        assert program == "python"
        flags += ["--prometheus-host", HOST, "--prometheus-port", str(port + 1)]
        argv = [sys.executable, *flags]
        super().__init__(log, port, execute, argv, environment=command.environment)

    def wait(self):
        self.wait_for("/readiness")


def server_for(command, log, model, bootstrap_port):
    """`Server` gives the model, the port and what a CPU needs. All else is the page's."""
    program, subcommand, *flags = command.without(
        "--model-path", "--port", "--base-gpu-id", BOOTSTRAP
    )
    assert (program, subcommand) == ("sglang", "serve")
    if BOOTSTRAP in command.words:
        flags += [BOOTSTRAP, str(bootstrap_port)]
    else:  # decode's default is a pool of memory that CUDA has pinned
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    return Server(log, model, None, *flags, environment=command.environment)


def test_the_commands_after_the_move_answer_as_one_server_does(tmp_path, model, single):
    *commands, routing = RECIPE.commands("After")
    bootstrap_port = free_port()
    servers = {
        command.value_of("--port"): server_for(command, tmp_path / role, model, bootstrap_port)
        for role, command in zip(ROLES, commands, strict=True)
    }
    ports = {port: server.port for port, server in servers.items()}
    ports[commands[0].value_of(BOOTSTRAP)] = bootstrap_port
    with (
        running(*servers.values()) as (prefill, decode),
        running(PagesRouter(routing, tmp_path / "router", ports)) as [router],
    ):
        prompt = new_prompt(300)
        assert router.complete(prompt) == same(single.complete(prompt))
        check_metrics(RECIPE, decode, "sglang:")
        assert total(prefill.http.get("/metrics").text, "sglang:kv_transfer_total_mb_sum") > 0


def test_sglang_has_every_name_from_before_the_move():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    *commands, routing = RECIPE.commands("Before")
    for command in commands:
        assert parser.parse_args(command.words[2:]).disaggregation_transfer_backend == "mooncake"
    assert routing == RECIPE.commands("After")[-1]

    names = RECIPE.names("Options") | RECIPE.names("Metrics")
    files = "environ.py", "utils/network.py", "observability/metrics_collector.py"
    known = source_of(*(SGLANG / file for file in files)) + " ".join(parser._option_string_actions)
    assert names - set(re.findall(r"sglang:\w+|[\w-]+", known)) == set()


def test_the_page_lists_every_variable_of_the_old_back_ends():
    source = source_of(SGLANG / "disaggregation/mooncake", SGLANG / "disaggregation/nixl")
    unlisted = set(re.findall(r"envs\.(\w+)", source)) - RECIPE.names("Options")
    assert unlisted == {"SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION"}  # a switch for all of SGLang
