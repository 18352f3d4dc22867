"""Prefill and decode divide the model among their ranks in different ways."""

import itertools
import operator
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.integrations.vllm.servers import FOR_PREFILL, Server, answer_of, body, connector, running
from tests.support.inference import free_port, new_prompt, same


def check(single, router, lengths=(2, 65, 250, 450)):
    prompts = list(map(new_prompt, lengths))
    with router.decode.loading(sum(lengths) - len(lengths)), ThreadPoolExecutor(4) as pool:
        answers = [answer for (answer,) in pool.map(router.complete, prompts)]
    assert answers == same(single.complete(prompts))


@pytest.mark.every_release
def test_two_ranks_prefill_for_one(single, tp2, decode, router_for):
    check(single, router_for(tp2, decode))


def test_four_ranks_that_replicate_two_heads(single, tp2, prefill, start, router_for):
    tp4 = start("tp4", connector(), "-tp", 4)
    for pair in (prefill, tp4), (tp4, tp2):
        check(single, router_for(*pair))


def test_pipeline_stages(single, prefill, tp2, start, router_for):
    stages = start("stages", connector(), "-pp", 2)
    for pair in (prefill, stages), (stages, tp2):
        check(single, router_for(*pair))


class TestDataParallelism:
    """Prefill and decode each have two engines, whose control and data ports are fixed."""

    @pytest.fixture(scope="class")
    @classmethod
    def ports(cls):
        return {role: (free_port(), free_port()) for role in ("prefill", "decode")}

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory, ports):
        def server(role):
            control, data = ports[role]
            transfer = connector(
                listen=f"tcp://127.0.0.1:{control}",
                transport_options={"port": str(data), "engine_config": "TLS=tcp"},
            )
            return Server(logs / role, transfer, "-dp", 2, "--api-server-count", 1)

        logs = tmp_path_factory.mktemp("replicas")
        with running(*map(server, ports)) as servers:
            yield servers

    def test_each_engine_reaches_each_other_one(self, single, servers, ports):
        def on_engine(server, engine, request):
            headers = {"X-data-parallel-rank": str(engine)}
            return server.http.post("/v1/completions", json=request, headers=headers)

        prefill, decode = servers
        for source, destination in itertools.product(range(2), repeat=2):
            prompt = new_prompt(150)
            prefilled = on_engine(prefill, source, body(prompt, FOR_PREFILL, max_tokens=1))
            params = prefilled.json()["kv_transfer_params"]
            assert f":{ports['prefill'][0] + source}" in str(params["akv_ticket"]["source"])
            with decode.loading(149):
                answer = answer_of(on_engine(decode, destination, body(prompt, params)))
            assert answer == same(single.complete(prompt))
        listening = {each.laddr.port for each in psutil.net_connections() if not each.raddr}
        assert listening >= {first + engine for first in ports["decode"] for engine in range(2)}

    def test_the_router_spreads_requests_over_the_engines(self, single, servers, router_for):
        def loaded():
            name = "external_prefix_cache_hits_total"
            return [servers[1].metric(name, f'engine="{engine}"') for engine in range(2)]

        flags = "--intra-node-data-parallel-size", 2, "--policy", "round_robin"
        before = loaded()
        check(single, router_for(*servers, *flags))
        assert all(map(operator.gt, loaded(), before))
