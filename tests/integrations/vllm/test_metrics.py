"""akv's statistics on their way through vLLM's own classes, and from real servers."""

import pickle  # noqa: TID251 - vLLM's workers send their outputs in this way
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorStats
from vllm.v1.metrics.prometheus import unregister_vllm_metrics
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from akv.integrations.vllm.metrics import StatsRelay
from akv.telemetry.statistics import Counters
from tests.integrations.vllm.servers import BLOCK, connector, route
from tests.support.inference import new_prompt, until

pytestmark = pytest.mark.every_release

MIB = 2**20
LOGS_OFTEN = {"VLLM_LOG_STATS_INTERVAL": "0.5"}


def within_multi_connector(transfer):
    extra = {"connectors": [transfer]}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


class Process:
    """A worker or a scheduler, whose counts a test sets."""

    def __init__(self, role, rank):
        parallel = SimpleNamespace(data_parallel_index=1, world_size=2, rank=rank)
        self.tally = Counters()
        self.relay = StatsRelay(SimpleNamespace(parallel_config=parallel), role, lambda: self)

    def statistics(self):
        return self.tally.statistics({})


class Engine:
    """The second of two engines, with two ranks. Statistics take vLLM's way to its loggers."""

    def __init__(self, multi):
        self.workers = [Process(KVConnectorRole.WORKER, rank) for rank in range(2)]
        self.scheduler, self._multi = Process(KVConnectorRole.SCHEDULER, 0), multi
        config = KVTransferConfig(**within_multi_connector(connector()) if multi else connector())
        self._logger = KVConnectorLogging(config)
        self._prometheus = KVConnectorProm(
            SimpleNamespace(kv_transfer_config=config), ["engine"], {0: ["0"], 1: ["1"]}
        )

    def step(self, finished=(), sent=None):
        self.scheduler.relay.step(SimpleNamespace(finished_req_ids=set(finished)))
        outputs = [
            ModelRunnerOutput([], {}, kv_connector_output=KVConnectorOutput(finished_sending=sent))
            for _ in self.workers
        ]
        for output, worker in zip(outputs, self.workers, strict=True):
            output.kv_connector_output.kv_connector_stats = self._stats_of(worker)
        output = KVOutputAggregator(2).aggregate(pickle.loads(pickle.dumps(outputs)))
        self.scheduler.relay.hear(output.kv_connector_output)
        stats, own = output.kv_connector_output.kv_connector_stats, self._stats_of(self.scheduler)
        if own is not None and not own.is_empty():
            stats = stats.aggregate(own) if stats else own
        if stats:
            sent = MsgpackEncoder().encode(SchedulerStats(kv_connector_stats=stats.to_dict()))
            data = MsgpackDecoder(SchedulerStats).decode(sent).kv_connector_stats
            self._logger.observe(data)
            self._prometheus.observe(data, 1)

    def go_idle(self):
        until(lambda: not self.scheduler.relay.pending or self.step())

    def log(self):
        lines = []
        self._logger.log(lambda text, *values: lines.append(text % values))
        return "".join(lines)

    def metric(self, name, **labels):
        return REGISTRY.get_sample_value(f"vllm:akv_{name}", {"engine": "1"} | labels)

    def _stats_of(self, process):
        stats = process.relay.take()
        return MultiKVConnectorStats({"AkvConnector": stats}) if stats and self._multi else stats


def figures(text):
    """Return the figures of a log line, which MultiConnector writes as a dictionary."""
    return {
        name: float(value)
        for name, value in re.findall(r"([A-Z][\w ()/%-]+)(?:=|': )([\d.]+)", text)
    }


@pytest.fixture(params=[False, True], ids=["alone", "within MultiConnector"])
def engine(request):
    with ExitStack() as stack:
        stack.callback(unregister_vllm_metrics)
        engine = Engine(request.param)
        for process in *engine.workers, engine.scheduler:
            stack.callback(process.relay.close)
        engine.go_idle()
        yield engine


def test_the_gauges_are_there_before_the_first_request_and_nothing_is_logged(engine):
    assert [engine.metric("up", rank=rank) for rank in ("2", "3", "scheduler")] == [1, 1, 1]
    assert figures(engine.log()) == {}


def test_the_ranks_add_up_and_their_last_figures_arrive_before_the_engine_idles(engine):
    for number, worker in enumerate(engine.workers, 1):
        outcomes = {"ok": 1, "TicketExpiredError": number, "PeerLostError": 2, "DeclinedError": 4}
        worker.tally.transfers["send"].update(outcomes)
        worker.tally.bytes["send"] = worker.tally.leased_bytes = 4 * number * MIB
        worker.tally.time("send", "move", 0.02 * number)
    for worker in engine.workers:
        worker.relay.touch()
    engine.step()
    engine.go_idle()
    assert engine.metric("transfers_total", kind="send", outcome="ok") == 2
    engine.scheduler.tally.lookups.update(lookups=1, asked=80, found=20)
    engine.step(finished=["request"])
    engine.go_idle()
    assert figures(engine.log()) == {
        "Num successful transfers": 2,
        "Avg xfer time (ms)": 30,
        "P90 xfer time (ms)": 38,
        "Avg MB per transfer": 6,
        "Throughput (MB/s)": 200,
        "Num failed transfers": 4,
        "Num KV expired reqs": 3,
        "Num declined or cancelled": 8,
        "Store hit rate (%)": 25,
        "Fetched MB": 0,
        "Published MB": 0,
        "Num store errors": 0,
        "Num dropped or cut short": 0,
        "Leased MB": 12,
        "Quarantined MB": 0,
    }
    assert engine.metric("transfers_total", kind="send", outcome="TicketExpiredError") == 3
    assert engine.metric("phase_seconds_bucket", kind="send", phase="move", le="0.03") == 1
    assert engine.metric("phase_seconds_sum", kind="send", phase="move") == pytest.approx(0.06)
    assert engine.metric("leased_bytes", rank="3") == 8 * MIB
    assert engine.metric("lookup_found_tokens_total") == 20


def test_an_order_that_ends_between_two_steps_gets_another_step(engine):
    engine.step(sent={"request"})  # vLLM adds its poll's results to an output that it has made
    for worker in engine.workers:
        worker.tally.transfers["send"]["ok"] += 1
        worker.relay.touch()
    assert engine.scheduler.relay.pending
    engine.go_idle()
    assert engine.metric("transfers_total", kind="send", outcome="ok") == 2


def shows(server, name, label=""):
    """A series appears only with its first value."""
    pattern = rf"^vllm:akv_{name}{{.*{label}.*}} (\S+)$"
    return sum(map(float, re.findall(pattern, server.http.get("/metrics").text, re.MULTILINE)))


def logged(server, name):
    lines = re.findall(r"KV Transfer metrics: .*", server.log.read_text())
    return [found[name] for found in map(figures, lines) if name in found]


def test_idle_servers_show_their_last_transfers_and_what_a_store_did(start, tmp_path):
    store = {"url": str(tmp_path / "store"), "timeout": 100}
    transfer = connector(stores=[store], claim_timeout=1000, load_timeout=1000)
    prefill = start("prefill", transfer, environment=LOGS_OFTEN)
    decode = start("decode", within_multi_connector(connector()), environment=LOGS_OFTEN)
    route(prefill, decode, prompt := new_prompt(3 * BLOCK + 5))

    until(lambda: shows(prefill, "transfers_total", 'kind="send".*outcome="ok"') == 1)
    until(lambda: shows(decode, "transfers_total", 'kind="receive".*outcome="ok"') == 1)
    moved = shows(decode, "moved_bytes_total", 'kind="receive"')
    assert moved == shows(prefill, "moved_bytes_total", 'kind="send"') > 0
    assert shows(decode, "phase_seconds_count", 'kind="receive".*phase="move"') == 1
    assert shows(decode, "sessions", 'path="shared-slots"') == shows(decode, "up") == 1

    # A slow store can outlast the steps that an idle engine takes for its statistics.
    until(lambda: prefill.complete([5, 6]) and shows(prefill, "store_published_bytes_total"))
    until(prefill.is_empty)
    assert prefill.http.post("/reset_prefix_cache").is_success
    prefill.complete(prompt)
    until(lambda: shows(prefill, "lookup_found_tokens_total") == 3 * BLOCK)
    until(lambda: shows(prefill, "store_hits_total") > 0)

    def logs_a_transfer():
        """vLLM hides the line of an interval in which it computed nothing."""
        route(prefill, decode, new_prompt(len(prompt)))
        return logged(decode, "Avg MB per transfer")

    assert until(logs_a_transfer)[0] == pytest.approx(moved / MIB, abs=1e-3)


def test_an_offer_that_expires_is_counted_though_no_request_follows(prefill):
    def expired():
        return shows(prefill, "transfers_total", 'kind="send".*outcome="TicketExpiredError"')

    before = expired()
    prefill.prefill(new_prompt(BLOCK))
    until(lambda: shows(prefill, "leased_bytes") > 0)
    until(lambda: expired() == before + 1)
    assert shows(prefill, "leased_bytes") == 0
