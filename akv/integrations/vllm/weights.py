"""The worker side of weight updates: noticing one, and finding out what it has changed."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from akv.integrations.common import digest_of_parameters
from akv.integrations.vllm.hooks import before_each_call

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

    def __init__(self, config: Any, on_update: Callable[[], None]) -> None:
        self._on_update, self._hooks = on_update, ExitStack()
        self._moves_experts = config.parallel_config.enable_eplb
        self._worker: Any = None
        self._first = self._last_update = ""
        kind = resolve_obj_by_qualname(config.parallel_config.worker_cls)
        for name in _UPDATES:
            self._hook(kind, name, self._update)
        # vLLM makes this call once the model is ready, and it is the only way to the worker.
        self._hook(kind, "get_kv_connector_handshake_metadata", self._attach)

    def digest(self) -> str:
        """Hash the weights, or return "" if they are those that the engine started with."""
        digest = self._hash()
        return "" if digest == self._first else digest

    def close(self) -> None:
        self._hooks.close()

    def _attach(self, worker: Any) -> None:
        if self._worker is None:
            self._worker = worker
            self._first = self._hash()
            # The worker extensions of training frameworks call this directly.
            self._hook(worker.get_model(), "load_weights", self._update)

    def _update(self, *_: Any, **__: Any) -> None:
        self._last_update = secrets.token_hex(16)
        self._on_update()

    def _hash(self) -> str:
        parameters = self._worker.get_model().named_parameters()
        if not self._moves_experts:
            return digest_of_parameters(parameters)
        # Load balancing moves experts between ranks, so their bytes say nothing of an update. Any
        # update may have changed them, in a way that no other engine can be shown to share.
        fixed = digest_of_parameters(each for each in parameters if ".experts." not in each[0])
        return fixed + self._last_update

    def _hook(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        self._hooks.enter_context(before_each_call(owner, name, listener))
