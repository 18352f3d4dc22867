"""The worker side of weight updates: noticing one, and finding out what it has changed."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from vllm.model_executor.parameter import SharedWeightParameter

from akv.integrations.common import digest_of_model, digest_of_parameters
from akv.integrations.vllm.hooks import on_each_call

_LOAD = "load_weights"
_UPDATES = (
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)


class WeightWatcher:
    """Calls `on_update` before anything that it knows to write to this rank's weights.

    A trainer that writes to the parameters by itself is noticed when it resets the connector.
    """

    def __init__(self, worker: Any, on_update: Callable[[], None]) -> None:
        self._worker, self._on_update, self._hooks = worker, on_update, ExitStack()
        config, self._last_update = worker.vllm_config, ""
        self._moves_experts = config.parallel_config.enable_eplb
        spread = config.model_config.is_moe and config.parallel_config.data_parallel_size > 1
        offloaded = config.offload_config.prefetch.offload_group_size > 0
        self._sees_all = not (self._moves_experts or spread or offloaded)
        self._first = self._hash()
        # The worker extensions of training frameworks call the model directly.
        for owner, name in *((worker, name) for name in _UPDATES), (worker.get_model(), _LOAD):
            self._hooks.enter_context(on_each_call(owner, name, self._update))

    def digest(self) -> str:
        """Hash the weights, or return "" if they are those that the engine started with."""
        digest = self._hash()
        return "" if digest == self._first else digest

    def close(self) -> None:
        self._hooks.close()

    def _update(self, *_: Any, **__: Any) -> None:
        self._last_update = secrets.token_hex(16)
        self._on_update()

    def _hash(self) -> str:
        """Hash this rank's weights.

        Prefetched layers cannot be hashed, nor can experts that move or that other engines hold. If
        there are any, each update adds a random value, so that the hash matches no other engine's.
        """
        model = self._worker.get_model()
        digest = digest_of_model(model, without=".experts." if self._moves_experts else None)
        digest += digest_of_parameters(
            (f"{name}.{index}", partition)
            for name, parameter in model.named_parameters()
            if isinstance(parameter, SharedWeightParameter)
            for index, partition in parameter.partitions.items()
        )
        return digest + ("" if self._sees_all else self._last_update)
