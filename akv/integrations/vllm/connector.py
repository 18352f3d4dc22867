"""vLLM's connector interface. vLLM makes one instance in its scheduler, and one in each worker."""

from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

import akv
from akv.integrations.vllm import layout, metrics
from akv.integrations.vllm.messages import Feedback, Handshake, Step
from akv.integrations.vllm.options import options_of
from akv.integrations.vllm.scheduler import SchedulerSide
from akv.integrations.vllm.worker import WorkerSide

_Finished = tuple[bool, dict[str, Any] | None]


class AkvConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Moves blocks between prefill and decode, and to and from prefix stores."""

    _scheduler: SchedulerSide
    _worker: WorkerSide

    supports_transfer_polling = True
    supports_divergent_local_hybrid_hits = True
    has_unordered_loads = True  # in any role, since any engine may load from a store or a reply

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, self._caches = vllm_config, kv_cache_config
        self._options = options_of(vllm_config)
        self._side: SchedulerSide | WorkerSide | None = None
        parallel = vllm_config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
            raise akv.ConfigError("akv needs one scheduler for all ranks, not external_launcher")
        layout.check(vllm_config, kv_cache_config, stores=bool(self._options.stores))
        self._stats = metrics.StatsRelay(vllm_config, role, self._source_of_statistics)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return layout.required_layout(vllm_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """akv registers the cache with NIXL. No other process ever maps it."""
        return KVCacheAccess.REGISTERS

    def shutdown(self) -> None:
        side, self._side = self._side, None
        self._stats.close()
        if side is not None:
            side.close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        """vLLM calls this at start-up, and after each sleep."""
        if self._side is None:
            self._scheduler = SchedulerSide(
                self._config, self._manager, self._options, metadata[0, 0]
            )
            self._side = self._scheduler
        else:
            self._scheduler.woken(metadata[0, 0])

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.lacking(request.request_id, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.loads_inline(request.request_id)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        """vLLM must not zero these groups' new blocks, because that could follow the load."""
        return self._caches.transfer_group_ids

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        from_peer = self._scheduler.loads_from_peer(request.request_id)
        source = CacheHitSource.P2P if from_peer else CacheHitSource.EXTERNAL_UNSPECIFIED
        return {source: num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request.request_id, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._stats.step(scheduler_output)
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._stats.hear(connector_output)
        if connector_output.kv_connector_worker_meta is not None:
            self._scheduler.hear(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> _Finished:
        """Let vLLM free the request at once. Any block that a send or a publish reads is pinned."""
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> _Finished:
        return False, self._scheduler.finish(request)

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.make_room()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy or self._stats.pending

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._side = self._worker = WorkerSide(self._config, self._caches, self._options, kv_caches)

    def get_handshake_metadata(self) -> Handshake:
        """The runtimes first start here, since vLLM calls all ranks with the cache mapped."""
        return self._worker.shake_hands()

    def unregister_kv_caches(self) -> None:
        self._worker.stop()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        """This is a step's first call, so a fetch that starts here runs while vLLM prepares."""
        self._worker.prepare(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Loads start here. `start_load_kv` would make them wait for this step's forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin(connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_unfilled()

    def build_connector_worker_meta(self) -> Feedback | None:
        if (feedback := self._worker.feedback()) is not None:
            self._stats.touch()
        return feedback

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """This step's loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No forward pass starts until all that it reads has arrived."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Blocks leave at the end of the step that completes them."""

    # Process checkpoints

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return bool(vllm_config.model_config.checkpoint_prepare_on_startup)

    def checkpoint_prepare(self) -> None:
        if isinstance(self._side, WorkerSide) and not self._side.awaits_checkpoint:
            raise akv.ConfigError("akv has started in this process, so it cannot be checkpointed")

    def checkpoint_restore(self) -> None:
        if isinstance(self._side, WorkerSide):
            self._side.awaits_checkpoint = False

    # Statistics

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats.from_dict(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> metrics.PromMetrics:
        return metrics.PromMetrics(*arguments, **options)

    def _source_of_statistics(self) -> akv.BlockingRuntime | akv.PrefixLookup | None:
        return None if self._side is None else self._side.source_of_statistics
