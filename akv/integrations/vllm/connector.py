"""vLLM's connector interface. It makes one instance in its scheduler, and one in each worker."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from akv.integrations.vllm import layout
from akv.integrations.vllm.messages import Introduction, Orders, Report
from akv.integrations.vllm.options import options_of
from akv.integrations.vllm.scheduler import Scheduler
from akv.integrations.vllm.worker import Worker

_Finished = tuple[bool, dict[str, Any] | None]


class AkvConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Moves blocks from prefill to decode, and to and from prefix stores."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = options_of(vllm_config)
        self._side: Scheduler | Worker | None = None
        layout.check(vllm_config, kv_cache_config, stores=bool(self._options.stores))

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """A head's block in one piece, so that ranges stay large between unequal sizes."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    def shutdown(self) -> None:
        side, self._side = self._side, None
        if side is not None:
            side.close()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Introduction]) -> None:
        config, manager, workers = self._vllm_config, self._kv_cache_manager, metadata[0, 0]
        self._side = self._scheduler = Scheduler(config, manager, self._options, workers)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.lacking(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request.request_id, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> _Finished:
        return self._scheduler.finish(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> _Finished:
        return self._scheduler.finish(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        """Preempting a request whose blocks are being published would free little."""
        return self._scheduler.publishing

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, caches = self._vllm_config, self._kv_cache_config
        self._side = self._worker = Worker(config, caches, self._options, kv_caches)

    def get_handshake_metadata(self) -> Introduction:
        return self._worker.introduce()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for order in self._get_connector_metadata().orders:
            self._worker.start(order)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll(finished_req_ids)

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until all of its load has arrived."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Blocks leave only after the step that completes them."""

    def wait_for_save(self) -> None:
        """Blocks that are leaving are held until their release."""
