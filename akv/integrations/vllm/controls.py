"""The scheduler side of an operator's calls to the engine: weight updates, resets and pauses."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore

from akv.integrations.common import Publish, Send
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.hooks import on_each_call
from akv.integrations.vllm.offers import Offers
from akv.integrations.vllm.publishes import Publishes

logger = init_logger("vllm.akv")


class Controls:
    """Hooks an operator's calls, and talks to the ranks directly when one is made.

    Orders cannot wait for a step here, because vLLM may take none before the next request.

    Args:
        released: Called with the name of each order that all ranks have released.
    """

    def __init__(
        self,
        context: SchedulerContext,
        offers: Offers,
        publishes: Publishes,
        released: Callable[[str], None],
    ) -> None:
        self._context, self._released = context, released
        self._offers, self._publishes = offers, publishes
        scheduler, self._hooks = context.config.scheduler_config.get_scheduler_cls(), ExitStack()
        for hook in (
            on_each_call(EngineCore, "collective_rpc", self._after_call_to_workers, after=True),
            on_each_call(EngineCore, "set_weight_version", self._before_version),
            on_each_call(EngineCore, "reset_prefix_cache", self._before_reset),
            on_each_call(scheduler, "update_from_output", self._before_output),
        ):
            self._hooks.enter_context(hook)

    def close(self) -> None:
        self._hooks.close()

    def _after_call_to_workers(self, engine: Any, *_: Any, **__: Any) -> None:
        """Ask the ranks whether that call has updated their weights, as any extension's may."""
        for notice in filter(None, engine.model_executor.collective_rpc("akv_notice")):
            self._context.ranks.hear(notice)

    def _before_version(self, engine: Any, weight_version: str) -> None:
        if "weights" in engine.model_executor.sleeping_tags:
            logger.warning("Ignoring a weight_version for weights that are asleep: set it again")
        else:
            answers = sorted(engine.model_executor.collective_rpc("akv_hash_weights"))
            self._context.ranks.set_version(weight_version, [digest for _, digest in answers])

    def _before_reset(
        self, engine: Any, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> None:
        """Wait for the publishes now and, unless the reset is a gentle one, withdraw the sends.

        vLLM cannot clear its cache while a block is pinned, and may take no step until it has.
        """
        context, sends = self._context, reset_running_requests or reset_connector
        self._publishes.make_room()
        if context.events:
            context.events.cache_cleared()
        if not context.pins:
            return
        unsent = [order for order in context.before if isinstance(order, Send | Publish)]
        context.before = [each for each in context.before if not isinstance(each, Send | Publish)]
        answers = engine.model_executor.collective_rpc("akv_withdraw", args=(unsent, sends))
        for name in set(context.pins).difference(*answers):  # every rank has released these
            self._released(name)

    def _before_output(self, scheduler: Any, *_: Any, **__: Any) -> None:
        """Wind the offers down in every step of a pause, since requests go on finishing in it."""
        if scheduler.pause_state != PauseState.UNPAUSED:
            self._offers.wind_down()
            self._publishes.make_room()
