"""Following a scheduler's weights, and keying its requests by the weights that will run them."""

from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

from akv.integrations.sglang import hooks
from akv.integrations.sglang.scope import scope_of, with_adapter, with_generation
from akv.integrations.sglang.weights import Update, WeightTracker

_Original = Callable[..., Any]

_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_RUNNER = "model_executor.model_runner_components.weight_updater.WeightUpdater"


class WeightHooks:
    """The hooks that both back ends need. Making this applies them.

    It must be made before the scheduler is.

    Attributes:
        for_stores: Whether pages may go to akv's stores. Their names must then cover the weights of
            adapters and drafters too. Set it before the scheduler is made.
    """

    _weights: WeightTracker

    def __init__(self) -> None:
        self.for_stores = False
        self._scheduler: Any = None
        self._update = Update.NOTHING  # what the current update from disk or by IPC has done so far
        hooks.apply(
            {
                "managers.scheduler.Scheduler.flush_cache": self._flush_cache,
                "managers.req.Req.__init__": self._set_cache_key,
                f"{_UPDATER}.update_weights_from_disk": self._update_weights,
                f"{_UPDATER}.update_weights_from_ipc": self._update_weights,
                # The two hooks above also see a failure if only a drafter or the flush has failed.
                # These two show what happened to the target model itself.
                f"{_RUNNER}.update_weights_from_disk": self._load_from_disk,
                f"{_RUNNER}.update_weights_from_ipc": self._load_from_ipc,
                # Every other kind of update must come between these two.
                f"{_UPDATER}.begin_weight_update": self._begin_update,
                f"{_UPDATER}.end_weight_update": self._end_update,
                f"{_UPDATER}.release_memory_occupation": self._release_memory,
            }
        )

    def follow(self, scheduler: Any) -> WeightTracker:
        """Return the scheduler's tracker. All ranks must make the first call together."""
        if self._scheduler is None:
            worker = scheduler.draft_worker if self.for_stores else None
            runners = worker.weight_update_runners() if worker is not None else []
            drafters = [runner.model for _, runner in runners]
            self._weights = WeightTracker(scheduler, scope_of(scheduler), drafters)
            self._scheduler = scheduler
        return self._weights

    def _flush_cache(self, original: _Original, *arguments: Any, **options: Any) -> Any:
        if flushed := original(*arguments, **options):
            self._weights.on_flush()
        return flushed

    def _set_cache_key(
        self, original: _Original, req: Any, *arguments: Any, **options: Any
    ) -> None:
        """Keep a new request from the cached prefixes that other weights have computed."""
        if self._scheduler is None:  # SGLang may profile with dummy requests as it starts
            original(req, *arguments, **options)
            return
        if self.for_stores:
            key, lora_id = options.get("extra_key"), options.get("lora_id")
            options["extra_key"] = with_adapter(self._scheduler, key, lora_id)
        original(req, *arguments, **options)
        req.extra_key = with_generation(req.extra_key, self._weights.generation)

    def _update_weights(self, original: _Original, *arguments: Any) -> Any:
        self._update = Update.NOTHING
        self._weights.begin()
        result = original(*arguments)
        self._weights.end(self._update)
        return result

    def _load_from_disk(
        self, original: _Original, updater: Any, *arguments: Any, **options: Any
    ) -> Any:
        result = original(updater, *arguments, **options)
        if updater is self._scheduler.tp_worker.model_runner.weight_updater:
            self._update = _outcome_of_load(*result)
        return result

    def _load_from_ipc(self, original: _Original, *arguments: Any) -> Any:
        self._update = Update.IN_MEMORY
        return original(*arguments)

    def _begin_update(self, original: _Original, *arguments: Any) -> Any:
        if (result := original(*arguments)).success:
            self._weights.begin()
        return result

    def _end_update(self, original: _Original, *arguments: Any) -> Any:
        result = original(*arguments)
        if self._weights.updating:
            self._weights.end(Update.IN_MEMORY)
        return result

    def _release_memory(self, original: _Original, updater: Any, *arguments: Any) -> Any:
        result, settings = original(updater, *arguments), self._scheduler.server_args
        kept = settings.enable_weights_cpu_backup or not settings.enable_memory_saver
        if GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags and not kept:
            self._weights.on_unload()
        return result


def _outcome_of_load(success: bool, message: str) -> Update:
    """Tell from SGLang's message how far a load got. An unknown message means the worst."""
    if success:
        return Update.LOADED
    if message.startswith(("Failed to get model loader", "Failed to get weights iterator")):
        return Update.NOTHING
    rolled_back = message.endswith("Rolled back to original weights.")
    return Update.ROLLED_BACK if rolled_back else Update.FAILED
