"""The worker side: one rank's runtime, which carries out the scheduler's orders."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

import akv
from akv.integrations.vllm import layout
from akv.integrations.vllm.messages import (
    Decline,
    Expect,
    Fetch,
    Introduction,
    Order,
    Publish,
    Receive,
    Report,
    Send,
)
from akv.integrations.vllm.options import Options
from akv.integrations.vllm.scope import scope_of

logger = init_logger("vllm.akv")


class Worker:
    """Reports an order only on its release. vLLM acts on it once every rank has done so."""

    def __init__(
        self, config: Any, caches: Any, options: Options, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        parallel, arguments = config.parallel_config, dict(options.runtime)
        cache = layout.cache_of(config, caches, tensors, get_tensor_model_parallel_rank())
        replica, rank = divmod(dist.get_rank(), parallel.world_size)
        if parallel.world_size > 1:
            arguments["ranks"] = akv.Ranks(dist.new_group(backend="gloo"), replica=replica)
        host, _, port = arguments.get("listen", "").rpartition(":")
        offset = parallel.data_parallel_index * parallel.world_size + rank
        if port.isdecimal() and int(port):
            arguments["listen"] = f"{host}:{int(port) + offset}"
        transport = arguments.get("transport_options", {})
        if (port := transport.get("port", "")).isdecimal() and int(port):
            arguments["transport_options"] = {**transport, "port": str(int(port) + offset)}
        self._options, self._stack = options, ExitStack()
        runtime = akv.BlockingRuntime(cache, scope_of(config), **arguments)
        self._runtime = self._stack.enter_context(runtime)
        self._open: list[tuple[Order, akv.BlockingTransfer]] = []
        self._results, self._report = KVConnectorTransferResults(), Report()

    def introduce(self) -> Introduction:
        return self._runtime.call(lambda runtime: Introduction(runtime.sources, runtime.catalog))

    def start(self, order: Order) -> None:
        try:
            if transfer := self._start(order):
                self._open.append((order, transfer))
        except akv.AkvError as error:  # nothing was started, so nothing is leased
            self._conclude(order, error)

    def poll(self, finished: set[str]) -> KVConnectorTransferResults:
        """`finished` names requests that have ended, and so loads that were aborted."""
        polled, self._open = self._open, []
        for order, transfer in polled:
            if isinstance(order, Receive | Fetch) and order.request in finished:
                transfer.cancel()
            if not transfer.is_released():
                self._open.append((order, transfer))
            elif isinstance(order, Publish):  # its outcome comes later, and is of no use here
                self._report.published.append(order.number)
            else:
                try:
                    self._conclude(order, transfer.result())
                except akv.AkvError as error:
                    self._conclude(order, error)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.fetched or report.published else None

    def close(self) -> None:
        with self._stack:
            for _, transfer in self._open:
                transfer.cancel()

    def _start(self, order: Order) -> akv.BlockingTransfer | None:
        runtime, timeout = self._runtime, self._options.load_timeout
        match order:
            case Expect(ticket):
                runtime.expect(ticket, timeout=self._options.queue_timeout)
            case Decline(ticket, patience):
                runtime.decline(ticket, timeout=patience)
            case Send(_, ticket, pages):
                return runtime.send(ticket, pages, claim_timeout=self._options.claim_timeout)
            case Receive(_, ticket, pages, have):
                return runtime.receive(ticket, pages, have=have, timeout=timeout)
            case Fetch(_, prompt, pages, have, tokens):
                return runtime.fetch(prompt, pages, have=have, tokens=tokens, timeout=timeout)
            case Publish(_, prompt, pages, have, tokens, history):
                return runtime.publish(prompt, pages, have=have, tokens=tokens, history=history)
        return None

    def _conclude(self, order: Order, outcome: akv.Result | akv.AkvError) -> None:
        tokens = outcome.tokens if isinstance(outcome, akv.Result) else 0
        if failed := isinstance(outcome, akv.AkvError):
            usual = isinstance(outcome, akv.DeclinedError | akv.TransferCancelledError)
            log = logger.debug if usual else logger.warning
            log("%s failed with %s: %s", type(order).__name__, type(outcome).__name__, outcome)
        match order:
            case Send(request):
                self._results.finished_sending.add(request)
            case Receive(request):
                self._results.finished_recving.add(request)
                if failed:
                    self._results.failed_recving.add(request)
            case Fetch(request):
                self._results.finished_recving.add(request)
                self._report.fetched.append((request, tokens))
            case Publish(number):
                self._report.published.append(number)
