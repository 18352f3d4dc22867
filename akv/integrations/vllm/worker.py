"""The worker side: one rank's runtime, which carries out the scheduler's steps."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, cast

import torch
import torch.distributed as dist
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname

import akv
from akv.integrations import common
from akv.integrations.vllm import layout
from akv.integrations.vllm.events import events_are_on
from akv.integrations.vllm.hooks import on_each_call
from akv.integrations.vllm.messages import Feedback, Handshake, RankEvents, RankStatus, Step
from akv.integrations.vllm.options import ConnectorOptions
from akv.integrations.vllm.scope import scope_of
from akv.integrations.vllm.weights import WeightWatcher

logger = init_logger("vllm.akv")

_HANDSHAKE = "get_kv_connector_handshake_metadata"
_WITHDRAW_WITHIN = 10.0
_LOADS = common.Receive, common.Fetch
_SAVES = common.Send, common.Publish


class WorkerSide:
    """One rank's side of the connector.

    It reports an order only on its release, and the scheduler acts once every rank has done so.
    """

    def __init__(
        self,
        config: Any,
        caches: Any,
        options: ConnectorOptions,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        # A process in which UCX has started cannot be restored from a checkpoint.
        self.awaits_checkpoint = config.model_config.checkpoint_prepare_on_startup
        parallel = config.parallel_config
        first, self._rank = _place(parallel.world_size)
        cache = layout.cache_of(config, caches, tensors)
        self._groups, self._watches = tuple(cache.groups), events_are_on(config) and options.stores
        self._events: deque[akv.StoreEvent] = deque()  # the runtime's thread adds to it
        self._engine = common.Worker(
            cache,
            scope_of(config),
            options,
            index=parallel.data_parallel_index * parallel.world_size + self._rank,
            ranks=_ranks(first, parallel.world_size),
        )
        self._zeroer = layout.BlockZeroer(config, caches, tensors)
        self._weights: WeightWatcher | None = None
        # vLLM calls this method once the model is ready. Wrapping it is the only way to get hold of
        # vLLM's worker.
        kind, self._hooks = resolve_obj_by_qualname(parallel.worker_cls), ExitStack()
        self._hooks.enter_context(on_each_call(kind, _HANDSHAKE, self._attach))
        self._has_started = False
        self._updated = False  # the weights have changed, and the scheduler has not learnt them
        self._notified = False  # the scheduler has been told that an inquiry is needed
        self._orders: dict[str, common.Order] = {}  # those that have not been released
        self._after: list[common.Order] = []
        self._inline: common.Fetch | None = None  # until it has been reported
        self._unfilled: set[int] = set()
        self._load_timeout = options.load_timeout
        self._block_tokens = layout.page_tokens(config, caches)[0]
        self._feedback = Feedback()

    @property
    def source_of_statistics(self) -> akv.BlockingRuntime | None:
        return self._engine.runtime

    def shake_hands(self) -> Handshake:
        """Start the first runtime. Only the scheduler's step starts a later one.

        vLLM also calls this after a wake that has mapped nothing, or when just some ranks have
        stopped. Starting then would register an unmapped cache, or wait for the other ranks for
        ever.
        """
        if not (self._has_started or self.awaits_checkpoint):
            self._start()
            self._has_started = True
        return self._handshake() or Handshake((), b"")

    def stop(self) -> None:
        """End every registration. It raises, and so keeps the cache mapped, if any is in doubt."""
        self._engine.stop()

    def close(self) -> None:
        self._hooks.close()
        self._engine.stop()

    def prepare(self, step: Step) -> None:
        if step.inline is not None and step.inline is not self._inline:
            self._inline = step.inline
            self._submit([step.inline])

    def begin(self, step: Step) -> None:
        if step.restart:
            self._engine.stop()
            self._start()
        if step.inquire:
            self._feedback.statuses.append(self._status(self._hash_weights()[1]))
            self._updated = self._notified = False
        elif (notice := self._notice()) is not None:
            self._feedback.statuses.append(notice)
        self._submit(step.before, restarted=step.restart)
        self._after = step.after
        if step.inline is not None:
            self.prepare(step)
            if not self._engine.wait(step.inline.name, self._load_timeout + _WITHDRAW_WITHIN):
                raise akv.MemoryHeldError("a copy from the memory tier has not ended")

    def end(self) -> None:
        after, self._after = self._after, []
        self._submit(after)

    def poll(self) -> KVConnectorTransferResults:
        """Tell vLLM of the loads that are over. Everything else waits in `feedback`."""
        results = KVConnectorTransferResults()
        for report in self._engine.poll():
            if not report.released:
                continue
            order = self._orders.pop(report.name)
            _log(order, report.error)
            self._feedback.reports.append(report)
            if isinstance(order, common.Fetch) and order is self._inline:
                self._inline = None
                if report.tokens < order.tokens:
                    [table] = cast(layout.Tables, order.pages).values()
                    self._unfilled.update(table[order.have // self._block_tokens :])
            elif isinstance(order, _LOADS):
                results.finished_recving.add(report.name)
            if report.error is not None and type(order) is common.Receive:
                results.failed_recving.add(report.name)
        return results

    def take_unfilled(self) -> set[int]:
        """Return the blocks that this step has read, although its fetch fell short."""
        unfilled, self._unfilled = self._unfilled, set()
        return unfilled

    def feedback(self) -> Feedback | None:
        feedback, self._feedback = self._feedback, Feedback()
        if self._events:
            events = [self._events.popleft() for _ in range(len(self._events))]
            feedback.events.append(RankEvents(self._rank, None, events))
        return feedback if feedback.reports or feedback.statuses or feedback.events else None

    def _start(self) -> None:
        self._engine.start()
        if self._watches and (runtime := self._engine.runtime) is not None:
            self._events.clear()
            self._feedback.events.append(RankEvents(self._rank, self._groups, []))
            runtime.call(lambda runtime: runtime.watch(self._events.append))

    def _attach(self, worker: Any) -> None:
        """Watch the weights, and add the methods that the scheduler calls between steps."""
        if self._weights is None:
            self._weights = WeightWatcher(worker, self._before_update)
            self._hooks.callback(self._weights.close)
            worker.akv_hash_weights, worker.akv_withdraw = self._hash_weights, self._withdraw
            worker.akv_notice = self._notice

    def _notice(self) -> RankStatus | None:
        """Say once that an inquiry is needed."""
        if self._notified or not (self._updated or self._engine.runtime is None):
            return None
        self._notified = True
        return self._status(None)

    def _hash_weights(self) -> tuple[int, str]:
        assert self._weights is not None
        return self._rank, self._weights.digest()

    def _withdraw(self, unsent: list[common.Order], sends: bool) -> list[str]:
        """Wait for the publishes, and cancel the sends if asked. Return those not yet released."""
        self._submit(unsent)
        saves = [order for order in self._orders.values() if isinstance(order, _SAVES)]
        offers = [order for order in saves if isinstance(order, common.Send)]
        self._engine.submit(_withdrawals(offers if sends else ()))
        deadline = time.monotonic() + _WITHDRAW_WITHIN
        held = [
            order
            for order in saves
            if (isinstance(order, common.Send) and not sends)
            or not self._engine.wait(order.name, deadline - time.monotonic())
        ]
        return [order.name for order in [*held, *self._after] if isinstance(order, _SAVES)]

    def _submit(self, orders: list[common.Order], *, restarted: bool = False) -> None:
        for order in orders:
            if isinstance(order, _LOADS) and order.pages:
                self._zero_unwritten(order.pages, order.have, order.tokens)
            if isinstance(order, _LOADS + _SAVES):
                self._orders[order.name] = order
        # Until the scheduler hears of an update, it names new KV for the old weights. And blocks
        # that were pinned before a restart may have been unmapped since.
        stale = self._updated or restarted
        self._engine.submit(orders + _withdrawals(orders) if stale else orders)

    def _zero_unwritten(self, pages: Any, have: int | Mapping[str, int], tokens: Any) -> None:
        by_group = dict.fromkeys(pages, have) if isinstance(have, int) else have
        self._zeroer.zero(pages, by_group, tokens)

    def _before_update(self) -> None:
        self._updated, self._notified = True, False
        self._engine.submit(_withdrawals(self._orders.values()))

    def _status(self, digest: str | None) -> RankStatus:
        return RankStatus(self._rank, self._updated, digest, self._handshake())

    def _handshake(self) -> Handshake | None:
        if self._engine.runtime is None:
            return None
        return self._engine.runtime.call(
            lambda runtime: Handshake(runtime.sources, runtime.catalog)
        )


def _withdrawals(orders: Iterable[common.Order]) -> list[common.Order]:
    """Cancel the sends and publishes. Loads go on, and the scheduler discards what they bring."""
    return [common.Cancel(order.name) for order in orders if isinstance(order, _SAVES)]


def _place(size: int) -> tuple[int, int]:
    """Return this engine's first rank in torch's world, and this rank's number in the engine."""
    rank = dist.get_rank() % size
    return dist.get_rank() - rank, rank


def _ranks(first: int, size: int) -> akv.Ranks | None:
    """Group this engine's ranks. Other data-parallel engines sleep and wake at their own times."""
    if size == 1:
        return None
    members = list(range(first, first + size))
    return akv.Ranks(dist.new_group(members, backend="gloo", use_local_synchronization=True))


def _log(order: common.Order, error: akv.AkvError | None) -> None:
    if error is not None:
        usual = isinstance(error, akv.DeclinedError | akv.TransferCancelledError)
        log = logger.debug if usual else logger.warning
        log("%s failed with %s: %s", type(order).__name__, type(error).__name__, error)
