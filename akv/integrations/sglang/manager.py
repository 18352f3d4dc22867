"""What prefill and decode have in common: one rank's runtime, and the record of a transfer."""

import dataclasses
import itertools
import math
import re
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_memory, get_parallel

import akv
from akv.integrations.common import Cancel, Options, Order, Report, Worker
from akv.integrations.sglang import network, replica, serves_hicache
from akv.integrations.sglang.bootstrap import Sources
from akv.integrations.sglang.layout import PoolLayout
from akv.integrations.sglang.metrics import metrics_of
from akv.integrations.sglang.rows import MetadataRows
from akv.integrations.sglang.scope import content_of, with_generation
from akv.integrations.sglang.weights import WeightTracker

_REFRESH_EVERY = 0.0005  # SGLang polls each request in turn, and one look at the worker serves all
_REMEMBERED_ROOMS = 65536
_RETRACTION = re.compile(r"-akv-retraction-([0-9]{1,9})\Z")
_UNNAMED = (
    "this server's weights are being updated, or have no name since they were: "
    "give the update a new weight_version"
)


class Manager(BaseKVManager):
    """SGLang's KV manager, which owns one rank's runtime. Only the scheduler's thread calls it."""

    enable_deferred_decode_kv_release = supports_deferred_decode_kv_release = True
    deferred_bootstrap = None

    def __init__(self, scheduler: Any, kv_args: Any, weights: WeightTracker) -> None:
        self.scheduler, self.kv_args, self.weights = scheduler, kv_args, weights
        options = _options()
        self.settings: akv.Settings = options.runtime["settings"]
        self.layout, self.rows = (
            PoolLayout(scheduler, kv_args),
            MetadataRows(scheduler.disagg_metadata_buffers),
        )
        # A scope lasts as long as its runtime. Weights may change, so the tickets name those.
        scope = dataclasses.replace(weights.scope, model="SGLang", revision="as its tickets say")
        self.dp_rank, self.leads, index = replica.number(), replica.leads(), replica.rank_index()
        self.worker = Worker(
            self.layout.cache, scope, options, index=index, ranks=replica.new_ranks()
        )
        self.threads = ThreadPoolExecutor(thread_name_prefix="akv-http")
        self.sources: Sources = ()
        self._unreleased: dict[str, RoomTransfer] = {}
        self._names = map(str, itertools.count())
        self._attempts: OrderedDict[tuple[Sources, str], int] = OrderedDict()
        self._refreshed_at = -math.inf
        self._metrics = metrics_of(scheduler, self.worker, index)
        self.start()

    def start(self) -> None:
        self.worker.start()
        assert self.worker.runtime is not None
        self.sources = self.worker.runtime.sources

    def stop(self) -> None:
        self.worker.stop()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.worker.stop()

    def deregister_buffer_to_engine(self) -> None:
        """Stop the runtime, since SGLang is about to unmap the cache.

        With pipeline stages the memory saver is refused, so the cache stays mapped.
        """
        if get_parallel().pp_size == 1:
            self.stop()

    def register_buffer_to_engine(self) -> None:
        if self.worker.runtime is None:
            self.start()

    def register_to_bootstrap(self) -> None:
        """Only prefill has something to register."""

    def next_attempt(self, sources: Sources, key: str) -> int:
        """Return a ticket's attempt number. A room may be reused, and a ticket may not.

        Both servers count the uses of each key in the same way.
        """
        self._attempts[sources, key] = attempt = self._attempts.pop((sources, key), -1) + 1
        if len(self._attempts) > _REMEMBERED_ROOMS:
            self._attempts.popitem(last=False)
        return attempt

    def track(self, transfer: "RoomTransfer") -> str:
        """Return a name for a transfer's orders, and pass their reports to it from now on."""
        self._unreleased[name := next(self._names)] = transfer
        return name

    def refresh(self) -> None:
        """Pass on the worker's reports. If the runtime has failed, this raises and SGLang stops."""
        if time.monotonic() < self._refreshed_at + _REFRESH_EVERY:
            return
        reports = self.worker.poll()
        for report in reports:
            self._unreleased[report.name].hear(report)
            if report.released:
                del self._unreleased[report.name]
        if self._metrics is not None:
            self._metrics.record(ended=bool(reports))
        self._refreshed_at = time.monotonic()

    def holds(self, room: int) -> bool:
        """Whether a failed transfer of this room may still touch this rank's pages."""
        self.refresh()
        return any(
            each.bootstrap_room == room and each.failure for each in self._unreleased.values()
        )

    def on_idle(self) -> None:
        if self._unreleased or (self._metrics is not None and self._metrics.meter.pending):
            self.refresh()


def recompute_id(req: Any) -> str:
    """Name the request with which prefill computes a retracted one again.

    Its ticket then has a key of its own, since either server may have forgotten the room by now.
    """
    return f"{req.rid}-akv-retraction-{req.retraction_count}"


class RoomTransfer:
    """One request's transfer on one rank.

    Attributes:
        failure: Why it has failed here, or `None`.
        released: Whether akv has no hold on its pages.
    """

    def __init__(self, manager: Manager, room: int) -> None:
        self.kv_mgr, self.bootstrap_room = manager, room
        self.failure: str | None = None
        self.released = True
        self._name: str | None = None  # the name of its orders, once it has started
        self._tokens, self._prompt = 0, ""
        self._key = f"room {room!s:.40}"
        self._weights: str | None = None

    def describe(self, req: Any, tokens: int, rid: str) -> None:
        """Note the request's length and content. This does not raise, whatever a client has sent.

        `rid` is the request's id on prefill.
        """
        self._tokens = tokens
        try:
            if retraction := _RETRACTION.search(rid):
                self._key += f", retraction {retraction[1]}"
            self._prompt = content_of(self.kv_mgr.scheduler, req, tokens)[:32]
        except Exception as error:  # an exception here would stop the whole server
            self.fail(f"the request is malformed: {error!a:.300}")
        if self.bootstrap_room == 0:  # decode would wait for its metadata for ever
            self.fail("SGLang takes a bootstrap_room of 0 to mean none: use another")
        elif not isinstance(self.bootstrap_room, int) or not 0 < self.bootstrap_room < 2**63:
            self.fail("a bootstrap_room must be from 1 to 2**63 - 1, to fit SGLang's metadata")

    def hear(self, report: Report) -> None:
        self.released = report.released
        if report.error is not None:
            self.failure = self.failure or self._reason(report.error)

    def fail(self, reason: str) -> None:
        """End the transfer. Its pages stay held until it is `released`."""
        if self.failure is None:
            self.failure = reason
            if self._name is not None and not self.released:
                self.kv_mgr.worker.submit([Cancel(self._name)])

    def failure_exception(self) -> NoReturn:
        """SGLang calls this on every rank, once the request has failed on any."""
        elsewhere = self.failure is None
        self.fail("it failed on another rank")
        raise KVTransferError(self.bootstrap_room, self.failure, is_from_another_rank=elsewhere)

    def _ticket(self, sources: Sources) -> akv.Ticket:
        """Make the ticket that the other server makes for the same request. Call it once."""
        self._weights = self.kv_mgr.weights.name
        if self._weights is None:
            self.fail(_UNNAMED)
        return akv.Ticket(
            self._key,
            source=sources,
            tokens=self._tokens,
            content=f"weights of {self._weights}, prompt {self._prompt}",
            attempt=self.kv_mgr.next_attempt(sources, self._key),
        )

    def _start(self) -> str:
        self._name, self.released = self.kv_mgr.track(self), False
        return self._name

    def _submit(self, *orders: Order) -> None:
        self.kv_mgr.worker.submit(orders)

    def _check_weights(self) -> None:
        if self._weights is not None and self._weights != self.kv_mgr.weights.name:
            self.fail("this server's weights changed during the transfer")

    def _check_prefixes(self, cache_key: str | None) -> None:
        """Fail if SGLang's prefix cache could give the request pages of other weights."""
        weights = self.kv_mgr.weights
        if weights.mixed_in_flexkv:
            self.fail(
                "this server's weights have changed, and FlexKV cannot tell their prefixes from "
                "older ones: empty FlexKV and restart the server"
            )
        elif cache_key != with_generation(cache_key, weights.generation):
            self.fail("this server's weights changed while it waited, and its prefix may be older")

    def _reason(self, error: akv.AkvError) -> str:
        return f"{type(error).__name__}: {error}"


def _options() -> Options:
    """Read akv's options without their stores, which are for the storage back end."""
    options = network.load_options({})
    if options.stores and not serves_hicache(get_memory().hicache_storage_backend_extra_config):
        raise akv.ConfigError(
            "akv's transfer back end for SGLang uses no stores: remove them, or make akv "
            "HiCache's storage back end too"
        )
    return msgspec.structs.replace(options, runtime=options.runtime | {"stores": []})
