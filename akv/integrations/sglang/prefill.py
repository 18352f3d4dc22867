"""Prefill's side: a stream for each request, fed chunk by chunk."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.common.conn import CommonKVSender
from sglang.srt.disaggregation.utils import (
    ABORT_REASON_DECODE,
    ABORT_REASON_REQUEST,
    is_abort_failure_reason,
)
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress

import akv
from akv.integrations.common import Cancel, Feed, Finish, Open, Report, on_loopback
from akv.integrations.sglang import bootstrap, network
from akv.integrations.sglang.manager import Manager, RoomTransfer
from akv.integrations.sglang.weights import WeightTracker

_REGISTER_WITHIN = 120.0  # another process starts the bootstrap server, at about the same time
_LAST_MESSAGE_WITHIN = 1.0


class PrefillManager(Manager):
    def __init__(self, scheduler: Any, kv_args: Any, weights: WeightTracker) -> None:
        parallel = get_parallel()
        self.bootstrap_timeout: float = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.stream = scheduler.device_module.Stream()
        # Only the last stage has a drafter, and only its first rank sees all that the model gave.
        first = parallel.attn_tp_rank == parallel.attn_cp_rank == 0
        self.sends_row = first and parallel.pp_rank == parallel.pp_size - 1
        self._follows_room = (
            parallel.load_balance_method == "follow_bootstrap_room"
            and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        )
        # The bootstrap server is on the first node, whose ports may differ from this one's.
        ports = get_disagg().disaggregation_bootstrap_port, get_serving().port
        port, self._http_port = parallel.world_group.broadcast_object(ports, src=0)
        self._url: str = NetworkAddress(_bootstrap_host(), port).to_url()
        self._trusted_until = 0.0  # until then, decode may trust the last runtime's sources
        super().__init__(scheduler, kv_args, weights)

    def start(self) -> None:
        super().start()
        time.sleep(max(0, self._trusted_until - time.monotonic()))
        self.register_to_bootstrap()

    def stop(self) -> None:
        self._register(())
        self._trusted_until = time.monotonic() + bootstrap.TRUSTED_SECONDS
        super().stop()

    def register_to_bootstrap(self) -> None:
        self._register(self.sources)

    def awaits_dequeued_chunk(self, room: int) -> bool:
        """SGLang blocks on this before it frees a failed request's pages."""
        return self.holds(room)

    def announce(self, room: int) -> str | None:
        """Let decode find the data-parallel rank that has a room, or say why it cannot."""
        if (size := get_parallel().num_dp_ranks) == 1:
            return None
        if self._follows_room and room % size != self.dp_rank:
            return (
                f"it is on data-parallel rank {self.dp_rank}, and its room implies {room % size}: "
                "set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1"
            )
        if self.leads and not self._follows_room:
            body = {"bootstrap_room": room, "dp_rank": self.dp_rank}
            self.threads.submit(bootstrap.call, "POST", f"{self._url}/register_dp_rank", body)
        return None

    def _register(self, sources: bootstrap.Sources) -> None:
        if not self.leads:
            return
        ranks = range(get_parallel().num_dp_ranks)
        replicas = [sources if rank == self.dp_rank else () for rank in ranks]
        place = network.namespace(), on_loopback(self.sources[0])
        prefill = bootstrap.PrefillInfo(replicas, self._follows_room, self._http_port, *place)
        deadline = time.monotonic() + _REGISTER_WITHIN
        while True:
            try:
                bootstrap.register(self._url, self.dp_rank, prefill)
                return
            except OSError as error:
                if isinstance(error, bootstrap.RefusedError) or time.monotonic() > deadline:
                    raise akv.ConfigError(
                        f"akv could not register with SGLang's bootstrap server ({error}): "
                        "give each prefill server a --disaggregation-bootstrap-port that is free"
                    ) from None
            time.sleep(0.2)


@CommonKVSender.register  # SGLang waits for no other kind of sender before it frees pages
class AkvKVSender(RoomTransfer, BaseKVSender):
    kv_mgr: PrefillManager

    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._rank_is_known = req_has_disagg_prefill_dp_rank
        self._deadline = time.monotonic() + mgr.bootstrap_timeout
        self._claimed = self._finished = False
        self._pages: NDArray[np.int64] = np.empty(0, np.int64)
        self._page_count = self._row = self._bytes = 0
        # SGLang sets this if a forward pass may still be writing the pages of the next `send`. The
        # name is private, but SGLang passes the event in no other way.
        self._next_send_wait_event: Any = None

    def open(self, req: Any) -> None:
        self.describe(req, len(req.origin_input_ids), req.rid)
        ticket = self._ticket(self.kv_mgr.sources)
        self._check_prefixes(req.extra_key)  # it may have waited for its grammar to compile
        # A request that has failed is announced too, so that decode finds it and hears of that.
        announce = self.bootstrap_room is not None and not self._rank_is_known
        if announce and (reason := self.kv_mgr.announce(self.bootstrap_room)):
            self.fail(reason)
        name = self._start()
        self._submit(Open(name, ticket))
        # The stream was opened only so that decode hears of the failure.
        if self.failure is not None:
            self._submit(Cancel(name))

    def init(self, num_kv_indices: int, aux_index: int = 0) -> None:
        self._page_count, self._row = num_kv_indices, aux_index
        if len(self._pages):
            self.fail("SGLang began its prefill again, after some of it had been sent")

    def pop_decode_prefix_len(self) -> int:
        """Every page is offered, and decode asks for those that its own cache lacks."""
        return 0

    def send(self, kv_indices: NDArray[np.int32], state_indices: Any = None, **_: Any) -> None:
        self._check_weights()
        self._pages = np.concatenate([self._pages, kv_indices])
        self._finished = len(self._pages) >= self._page_count  # even if it has failed: see `poll`
        if self.failure is not None or self._name is None:
            return
        try:
            order = self._next_order(self._name, state_indices)
        except akv.AkvError as error:
            self.fail(self._reason(error))
            return
        # akv waits for the work on the current stream. Using a separate stream here keeps that wait
        # from holding up the scheduler's work.
        device, stream = self.kv_mgr.scheduler.device_module, self.kv_mgr.stream
        stream.wait_stream(device.current_stream())
        if (written := self._next_send_wait_event) is not None:
            stream.wait_event(written)
            self._next_send_wait_event = None
        with device.stream(stream):
            self._submit(order)

    def poll(self) -> KVPoll:
        """Prefill starts once decode has claimed the stream, and so has pages for the request.

        Otherwise full servers could wait for each other, each holding what the other cannot take.
        """
        self.kv_mgr.refresh()
        self._check_weights()
        if self._name is not None and (refusal := self.kv_mgr.worker.refusal(self._name)):
            self.fail(self._reason(refusal))  # a room has only one decode, so no other will come
        if self.failure is None and not self._claimed:
            self._await_claim()
        if self.failure is not None:
            # To report a failure before the release would make the scheduler block for it.
            return KVPoll.Transferring if self._finished and not self.released else KVPoll.Failed
        if self._finished:
            return KVPoll.Success if self.released else KVPoll.Transferring
        return KVPoll.WaitingForInput if self._claimed else KVPoll.Bootstrapping

    # The first pipeline stage polls for all stages. Its send succeeds only when decode has every
    # stage's pages, and decode passes any stage's failure on to the others.
    poll_pp_consensus = poll_pp_release = poll

    def wait_for_success(self) -> None:
        """Wait briefly for decode's last message, which has reached the first stage already."""
        if self._name is not None and self._finished:
            self.kv_mgr.worker.wait(self._name, _LAST_MESSAGE_WITHIN)

    def abort(self) -> None:
        if not self.released:
            self.fail(ABORT_REASON_REQUEST)

    def clear(self) -> None:
        self.abort()

    def failed_by_requested_abort(self) -> bool:
        return bool(is_abort_failure_reason(self.failure))

    def get_transfer_metric(self) -> KVTransferMetric:
        return KVTransferMetric(transfer_total_bytes=self._bytes)

    def hear(self, report: Report) -> None:
        super().hear(report)
        self._bytes = report.bytes

    def _next_order(self, name: str, states: Any) -> Feed | Finish:
        manager = self.kv_mgr
        if not self._finished:
            return Feed(name, *manager.layout.ready(self._pages, tokens=self._tokens))
        tables = manager.layout.tables(self._pages, states, tokens=self._tokens)
        return Finish(name, tables, manager.rows.read(self._row) if manager.sends_row else None)

    def _await_claim(self) -> None:
        self._claimed = self._name is not None and self.kv_mgr.worker.is_claimed(self._name)
        if not self._claimed and time.monotonic() > self._deadline:
            self.fail(
                f"no decode server asked for it within {self.kv_mgr.bootstrap_timeout:g} s "
                "(SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT)"
            )

    def _reason(self, error: akv.AkvError) -> str:
        if isinstance(error, akv.DeclinedError | akv.TransferCancelledError):
            return str(ABORT_REASON_DECODE)
        return super()._reason(error)


def _bootstrap_host() -> str:
    if first_node := get_parallel().dist_init_addr:
        return str(NetworkAddress.parse(first_node).resolved().host)
    host: str = get_serving().host
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
