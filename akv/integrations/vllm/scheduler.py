"""The scheduler side: it decides everything, so that all ranks make the same calls."""

from contextlib import ExitStack
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta
from vllm.logger import init_logger

import akv
from akv.integrations.common import Aggregator, Cancel, Fetch, Report
from akv.integrations.vllm import layout
from akv.integrations.vllm.claims import Claims
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.controls import Controls
from akv.integrations.vllm.drafts import UndraftedBlocks
from akv.integrations.vllm.events import Events, events_are_on
from akv.integrations.vllm.hooks import on_each_call
from akv.integrations.vllm.inline import InlineFetches
from akv.integrations.vllm.messages import Feedback, Handshake, Step
from akv.integrations.vllm.offers import Offers
from akv.integrations.vllm.options import ConnectorOptions
from akv.integrations.vllm.pins import Pins
from akv.integrations.vllm.prefixes import Prefixes
from akv.integrations.vllm.publishes import Publishes
from akv.integrations.vllm.ranks import RankTracker
from akv.integrations.vllm.requests import Load, RequestRecord
from akv.integrations.vllm.scope import content_of

logger = init_logger("vllm.akv")


class SchedulerSide:
    """Follows each request from its arrival, through one load, to its finish."""

    def __init__(
        self, config: Any, manager: Any, options: ConnectorOptions, ranks: Handshake
    ) -> None:
        size = config.parallel_config.world_size
        self._ranks, self._reports = RankTracker(size, ranks), Aggregator(size)
        self._events = Events(config, manager) if options.stores and events_are_on(config) else None
        self._context = SchedulerContext(
            config, manager, options, self._ranks, Pins(manager.block_pool), self._events
        )
        self._offers, self._claims = Offers(self._context), Claims(self._context)
        self._prefixes, self._publishes = Prefixes(self._context), Publishes(self._context)
        self._inline = InlineFetches(self._context)
        self._fetch_inline: Fetch | None = None  # in the step that is being scheduled
        self._undrafted = UndraftedBlocks(self._context)
        self._records: dict[str, RequestRecord] = {}
        self._refused: set[str] = set()  # requests that vLLM is to fail
        self._short_of_blocks = False  # a request that could have started in this step did not
        self._stack = ExitStack()
        self._prefixes.open()
        self._stack.callback(self._prefixes.close)
        controls = Controls(self._context, self._offers, self._publishes, self._released)
        self._stack.callback(controls.close)
        kind = config.scheduler_config.get_scheduler_cls()
        self._stack.enter_context(on_each_call(kind, "update_from_output", self._fail_refused))

    @property
    def source_of_statistics(self) -> akv.PrefixLookup | None:
        return self._prefixes.lookup

    @property
    def busy(self) -> bool:
        """Whether vLLM must keep stepping, even with no request."""
        return bool(self._context.before or self._context.pins) or self._claims.busy

    def arrive(self, request: Any) -> None:
        content = content_of(self._context.config, request, self._context.options.adapters)
        self._records[request.request_id] = record = RequestRecord(
            request, content, request.cache_salt
        )
        self._offers.arrive(record)  # first, because it may shorten the prompt
        self._claims.arrive(record)
        # For a request with no multimodal inputs, vLLM lets the client shift the positions.
        shift = get_transferred_mrope_position_delta(self._context.config, request.sampling_params)
        if shift and not request.mm_features:
            record.isolate(shift)

    def lacking(self, request_id: str, have: int) -> int | None:
        """How many tokens after `have` can be loaded, or `None` to be asked again."""
        record = self._records[request_id]
        if self._inline.in_doubt or not self._ranks.admits() or record.salt_with(self._ranks.salt):
            return None
        record.epoch, record.have = self._ranks.epoch, have
        self._undrafted.forget_evicted(record)  # before vLLM caches this request's own blocks
        if prompt := self._prefixes.name(record):
            self._publishes.begin(record, prompt)
        if (tokens := self._loadable(record)) is None or self._refuses(record, tokens):
            return None
        from_peer = self._claims.has_ticket(request_id) or self._prefixes.may_use_peers(record)
        record.inline = not from_peer and self._inline.suits(record.request, len(self._records))
        self._short_of_blocks = True
        return max(0, tokens - have)

    def loads_inline(self, request_id: str) -> bool:
        """Whether the tokens that `lacking` has just offered would be loaded within this step."""
        return self._records[request_id].inline

    def admit(self, request_id: str, blocks: Any, lacking: int) -> None:
        record, self._short_of_blocks = self._records[request_id], False
        if self._undrafted.are_hit(record):
            self._publishes.forget(record)
        if record.load is not None:  # vLLM calls again after the load
            self._undrafted.note(record)  # its blocks are cached only now
            return
        if self._claims.admit(record, blocks, lacking):
            required = not self._claims.is_optional(request_id)
            record.load = Load(record.have + lacking, from_peer=True, required=required)
            if not self._claims.brings_drafts(record):
                record.undrafted_from = record.have
                self._undrafted.note(record)
                self._publishes.forget(record)
        elif lacking:
            fetch, inline = self._prefixes.fetch(record, blocks, lacking), record.inline
            record.load = Load(fetch.tokens, from_peer=False, inline=inline)
            if inline:
                self._inline.begin(record)
                self._fetch_inline = fetch
            else:
                self._context.before.append(fetch)

    def loads_from_peer(self, request_id: str) -> bool:
        load = self._records[request_id].load
        return load is not None and load.from_peer

    def make_room(self) -> bool:
        """A running request needs blocks. Return whether some will soon be free anyway."""
        return self._offers.make_room() or self._publishes.make_room()

    def step(self, output: Any) -> Step:
        context = self._context
        for request_id, count in output.num_scheduled_tokens.items():
            record = self._records[request_id]
            self._offers.scheduled(record, count)
            self._publishes.scheduled(record, count)
        self._claims.step()
        self._prefixes.step()
        self._offers.step()
        if self._short_of_blocks:
            self._short_of_blocks = False
            self._offers.make_room()
        step = Step(before=context.before, after=context.after, inline=self._fetch_inline)
        context.before, context.after, self._fetch_inline = [], [], None
        self._ranks.ask(step, idle=not output.total_num_scheduled_tokens)
        return step

    def hear(self, feedback: Feedback) -> None:
        weights = self._ranks.weights.digest
        for status in feedback.statuses:
            self._ranks.hear(status)
        if self._events:
            if self._ranks.weights.digest != weights:
                self._events.weights_changed()
            for message in feedback.events:
                self._events.hear(message)
        for report in self._reports.add(feedback.reports):
            if (record := self._records.get(report.name)) is not None:
                self._loaded(record, report)
            else:
                self._released(report.name)

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Return the reply's `kv_transfer_params`. vLLM keeps an aborted load's blocks itself."""
        record = self._records.pop(request.request_id)
        self._refused.discard(record.id)
        self._undrafted.note(record)  # the reply may have completed the first of them
        if record.load is not None and not record.load.over:
            self._context.before.append(Cancel(record.id))
        self._inline.finish(record)
        self._claims.finish(record.id)
        self._prefixes.finish(record.id)
        self._publishes.finish(record)
        return (self._offers.finish(record) or {}) | self._prefixes.reply() or None

    def reset(self) -> None:
        """Withdraw every send, since the weights may change. Open loads will be thrown away."""
        self._offers.withdraw()
        self._ranks.reset(cache_is_empty=not self._context.manager.usage)

    def woken(self, handshake: Handshake) -> None:
        self._ranks.woken(handshake)

    def close(self) -> None:
        self._stack.close()

    def _loadable(self, record: RequestRecord) -> int | None:
        """How many leading tokens can be loaded, or `None` if that is not known yet.

        A request gets only one load. vLLM would count its whole prompt against a second, for ever.
        """
        if record.load is not None or record.request.skip_reading_external_kv:
            return 0
        tokens = self._claims.offer(record)
        return self._prefixes.offer(record) if tokens == 0 else tokens

    def _refuses(self, record: RequestRecord, loadable: int) -> bool:
        """Fail a request that would compute a wrong answer, whatever vLLM's policy."""
        if loadable >= record.uncomputable:
            return False
        # With windows or state, a local hit may count on a load for some of its groups.
        if record.have >= record.uncomputable and layout.keeps_every_token(self._context.caches):
            return False
        if record.id not in self._refused:
            logger.error(
                "Failing %r: it has neither its multimodal inputs nor their KV", record.key
            )
            self._refused.add(record.id)
        return True

    def _loaded(self, record: RequestRecord, report: Report) -> None:
        load, context = record.load, self._context
        assert load is not None
        load.over = True
        self._claims.finish(record.id, received=report.error is None)
        arrived = report.tokens if context.is_current(record) else 0
        if load.inline:  # if it fell short, vLLM has been told by the ranks
            arrived = arrived if arrived == load.tokens else 0
        elif arrived < load.tokens and not (load.required and report.error):
            arrived = self._compute_after(record.request, arrived)
        if not (load.from_peer or self._prefixes.may_use_peers(record)):
            self._publishes.skip(record, arrived)

    def _compute_after(self, request: Any, arrived: int) -> int:
        """Have vLLM compute what did not arrive, and return how many tokens the request keeps.

        This is what vLLM's recompute policy does. Under its other policy, reporting the load as
        failed would fail the request.
        """
        manager, caches = self._context.manager, self._context.caches
        if not arrived or not layout.keeps_every_token(caches):  # a window has no earlier blocks
            manager.free(request)
            arrived = 0
        elif caches.needs_kv_cache_zeroing:
            manager.record_blocks_for_zeroing(request.request_id, arrived)
        request.num_computed_tokens = arrived
        return arrived

    def _released(self, name: str) -> None:
        self._context.pins.release(name)
        self._offers.released(name)
        self._publishes.released(name)

    def _fail_refused(self, scheduler: Any, *_: Any, **__: Any) -> None:
        """Fail the refused requests, as vLLM fails one whose encoder inputs it cannot use."""
        scheduler.encoder_cache_mismatch_reqs |= self._refused
