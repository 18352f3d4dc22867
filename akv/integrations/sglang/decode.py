"""Decode's side: a receive for each request, made once SGLang has allocated its pages."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST, pre_alloc_fill_len
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg
from sglang.srt.utils.network import NetworkAddress

import akv
from akv.integrations.common import Decline, Receive, Report, on_loopback
from akv.integrations.sglang import bootstrap, network
from akv.integrations.sglang.bootstrap import Answer, PrefillDirectory, PrefillInfo, Sources
from akv.integrations.sglang.manager import Manager, RoomTransfer, recompute_id
from akv.integrations.sglang.scope import adapter_name, with_generation
from akv.integrations.sglang.weights import WeightTracker


class DecodeManager(Manager):
    def __init__(self, scheduler: Any, kv_args: Any, weights: WeightTracker) -> None:
        self.waiting_timeout: float = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self.caches_prefixes: bool = (
            get_disagg().disaggregation_decode_enable_radix_cache
            or get_disagg().disaggregation_decode_enable_offload_kvcache
        )
        self.prefill_info_table = PrefillDirectory()
        # The scheduler waits for these queries, so they must not queue behind any other call.
        self._rank_queries = ThreadPoolExecutor(thread_name_prefix="akv-ranks")
        super().__init__(scheduler, kv_args, weights)

    def close(self) -> None:
        self.prefill_info_table.close()
        self._rank_queries.shutdown(wait=False, cancel_futures=True)
        super().close()

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefill_info_table.watch(bootstrap_addr).prefill is not None

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefill_info_table.get(bootstrap_addr) is not None

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        """SGLang keeps a failed request's pages until this is true on every rank."""
        return not self.holds(bootstrap_room)

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """Do nothing, since a transfer is forgotten when it is released."""

    def submit_prefill_recompute(self, receiver: "AkvKVReceiver", payload: dict[str, Any]) -> None:
        """Have prefill compute a retracted request again. No router is there to ask it."""
        prefill = self.prefill_info_table.get(receiver.bootstrap_addr)
        if self.leads and prefill is not None and receiver.failure is None:
            server = NetworkAddress(payload["bootstrap_host"], prefill.http_port)
            key = with_generation(payload["extra_key"], None) or ""
            if lora_id := receiver.req.lora_id:  # prefill adds its own id for the adapter
                key = key.removesuffix(lora_id)
                payload = payload | {"lora_path": adapter_name(self.scheduler, lora_id)}
            payload = payload | {"rid": receiver.prefill_rid, "extra_key": key or None}
            url = f"{server.to_url()}/generate"
            receiver.recompute = self.threads.submit(
                bootstrap.call, "POST", url, payload, self.waiting_timeout
            )

    def _ensure_prefill_recompute_executor(self) -> ThreadPoolExecutor:
        """Return the threads on which SGLang asks which data-parallel rank has a room.

        The name is private, but SGLang calls it on every manager, and has no public equivalent.
        """
        return self._rank_queries


class AkvKVReceiver(RoomTransfer, BaseKVReceiver):
    kv_mgr: DecodeManager

    # SGLang keeps a failed request's pages only if prefill has been told of the failure. akv always
    # tells it.
    abort_notified = True
    bootstrap_infos = ()

    def __init__(self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self.bootstrap_addr = bootstrap_addr
        self.recompute: Future[bytes] | None = None
        self.req: Any = None
        self.prefill_rid = ""
        self._arrived_at = time.monotonic()
        self._replica: tuple[int, int] | None = None  # prefill's data-parallel rank and size
        self._sources: Sources = ()
        self._made: akv.Ticket | None = None  # the ticket, once it has been made
        self._row = 0
        self._received = self._closed = False

    def bind(self, req: Any, *, recomputed: bool) -> None:
        self.req, self.prefill_rid = req, recompute_id(req) if recomputed else req.rid
        # The request has no pages now, and the weights may have changed since it got its key.
        req.extra_key = with_generation(req.extra_key, self.kv_mgr.weights.generation)
        self.describe(req, pre_alloc_fill_len(req), self.prefill_rid)
        if self.bootstrap_room is None:  # this fails, but SGLang would first derive a rank from it
            req.disagg_prefill_dp_rank = 0

    def init(self, prefill_dp_rank: int) -> None:
        prefill = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
        self._replica = prefill_dp_rank, prefill.dp_size if prefill else 0
        # That rank recomputes it after a retraction.
        self.req.disagg_prefill_dp_rank = prefill_dp_rank

    def send_metadata(
        self,
        kv_indices: NDArray[np.int32],
        aux_index: int = 0,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        layout, self._row = self.kv_mgr.layout, aux_index
        counts = {"tokens": self._tokens, "have": decode_prefix_len or 0}
        if self.kv_mgr.caches_prefixes:  # even after a miss, the cache may swap in pages later
            self._check_prefixes(self.req.extra_key)
        try:
            self._made = ticket = self._ticket(self._sources)
            tables = layout.tables(kv_indices, state_indices, **counts)
            have = layout.have(state_indices, **counts)
        except akv.AkvError as error:
            self.fail(self._reason(error))
            return
        if self.failure is None:
            timeout = self.kv_mgr.waiting_timeout
            self._submit(Receive(self._start(), ticket, tables, have, timeout=timeout))

    def poll(self) -> KVPoll:
        self.kv_mgr.refresh()
        self._check_weights()
        if self.failure is None and not self._received:
            self._watch_prefill()
        if self.failure is not None:
            return KVPoll.Failed
        if self._name is not None:
            return KVPoll.Success if self._received else KVPoll.Transferring
        return KVPoll.WaitingForInput if self._sources else KVPoll.Bootstrapping

    def hear(self, report: Report) -> None:
        super().hear(report)
        if self.failure is None:  # so the row is still this request's
            try:
                self.kv_mgr.rows.write(self._row, report.aux or {})
                self._received = True
            except akv.AkvError as error:
                self.fail(self._reason(error))

    def abort(self) -> None:
        """Fail the request. SGLang also calls this when it gives up on a silent prefill server."""
        answer = self.kv_mgr.prefill_info_table.watch(self.bootstrap_addr)
        silent = answer.prefill is None and answer.error is not None
        self.fail(self._silence(answer) if silent else ABORT_REASON_REQUEST)

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """Do nothing, since a failure has told prefill already."""

    def failure_exception(self) -> NoReturn:
        try:
            super().failure_exception()
        finally:
            self.clear()

    def clear(self) -> None:
        """Decline a failed request, or prefill would wait for a claim that it has not seen."""
        if self._closed or (self._received and self.failure is None):
            return
        self._closed = True
        self.fail(ABORT_REASON_REQUEST)
        if sources := self._sources or self._last_known_sources():
            with suppress(akv.AkvError):  # the request may have failed for malformed sources
                self._submit(Decline(self._made or self._ticket(sources)))

    def _watch_prefill(self) -> None:
        manager, now = self.kv_mgr, time.monotonic()
        answer = manager.prefill_info_table.watch(self.bootstrap_addr)
        silence = now - max(answer.asked_at, self._arrived_at)
        trusted = answer.asked_at > self._arrived_at - bootstrap.TRUSTED_SECONDS
        if answer.error is not None and silence > manager.settings.peer_timeout:
            self.fail(self._silence(answer))
        elif self.recompute and self.recompute.done() and (error := self.recompute.exception()):
            self.fail(f"prefill did not compute the retracted request again: {error}")
        elif not self._sources and now > self._arrived_at + manager.waiting_timeout:
            self.fail(f"no data-parallel rank of {self.bootstrap_addr} has this room")
        elif trusted and answer.prefill and self._replica:
            self._take_sources(answer.prefill, *self._replica)

    def _take_sources(self, prefill: PrefillInfo, rank: int, size: int) -> None:
        server = f"the prefill server at {self.bootstrap_addr}"
        if not 0 <= rank < size:
            self.fail(f"{server} has no data-parallel rank {rank}")
        elif size != prefill.dp_size or self._sources not in ((), prefill.replicas[rank]):
            self.fail(f"{server} has restarted")
        elif self._sources:
            return
        elif prefill.namespace != network.namespace() and (
            prefill.on_loopback or on_loopback(self.kv_mgr.sources[0])
        ):
            self.fail(
                f"{server} is on another host or in another container, and akv is on loopback: "
                f"on both servers, {network.BETWEEN_HOSTS}"
            )
        else:
            self._sources = prefill.replicas[rank]

    def _last_known_sources(self) -> Sources:
        prefill = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
        if prefill is None or self._replica is None or not 0 <= self._replica[0] < prefill.dp_size:
            return ()
        # From another host, a source on loopback would mean some other process on this one.
        reachable = not prefill.on_loopback or prefill.namespace == network.namespace()
        return prefill.replicas[self._replica[0]] if reachable else ()

    def _silence(self, answer: Answer) -> str:
        return f"no prefill server with akv answers at {self.bootstrap_addr}: {answer.error}"
