"""What akv needs of a scheduler beyond the interface of a transfer back end."""

import math
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.utils import is_aborted
from sglang.srt.environ import envs

import akv
from akv.integrations.sglang import decode, hooks, prefill
from akv.integrations.sglang.manager import Manager
from akv.integrations.sglang.updates import WeightHooks

_Original = Callable[..., Any]

_SCHEDULER = "managers.scheduler.Scheduler"
# After these, SGLang would free the pages of a failed transfer with no proof that it has stopped.
_DEADLINES = (
    envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT,
    envs.SGLANG_DISAGGREGATION_PREFILL_RELEASE_DRAIN_TIMEOUT,
)


class SchedulerHooks:
    """akv's hooks in a scheduler. Making this lifts SGLang's deadlines and applies the hooks.

    It must be made before the scheduler is.
    """

    _manager: Manager

    def __init__(self, weights: WeightHooks) -> None:
        self._weights = weights
        self._scheduler: Any = None
        for deadline in _DEADLINES:
            deadline.set(math.inf)
        hooks.apply(
            {
                f"{_SCHEDULER}.init_disaggregation": self._init_disaggregation,
                f"{_SCHEDULER}.on_idle": self._on_idle,
                f"{_SCHEDULER}.release_host_resources": self._shut_down,
                "disaggregation.prefill.PrefillBootstrapQueue.create_sender": _create_sender,
                # This record is the first thing that has both a request and its receiver.
                "disaggregation.decode.DecodeRequest.__init__": _bind_receiver,
                "managers.scheduler_components.request_retirer.RequestRetirer.release": (
                    self._release_request
                ),
            }
        )

    def make_manager(self, kv_args: Any, mode: Any, *_: Any) -> Manager:
        """Make the manager. SGLang calls this in place of the manager's class.

        SGLang passes only addresses, so this adds the scheduler, which has the tensors.
        """
        if self._scheduler is None:
            raise akv.ConfigError(f"akv's hook on {_SCHEDULER}.init_disaggregation did not run")
        _check_deadlines(self._scheduler)
        side = (
            prefill.PrefillManager if mode is DisaggregationMode.PREFILL else decode.DecodeManager
        )
        self._manager = side(self._scheduler, kv_args, self._weights.follow(self._scheduler))
        return self._manager

    def _init_disaggregation(self, original: _Original, scheduler: Any) -> None:
        self._scheduler = scheduler
        original(scheduler)

    def _on_idle(self, original: _Original, scheduler: Any) -> None:
        self._manager.on_idle()
        original(scheduler)

    def _shut_down(self, original: _Original, scheduler: Any) -> None:
        self._manager.close()
        original(scheduler)

    def _release_request(self, original: _Original, retirer: Any, req: Any, **options: Any) -> None:
        """Make a request wait for its sender's release. Every request gives up its pages here.

        A later pipeline stage gets here as soon as the first stage's send has succeeded.
        """
        sender = req.disagg_kv_sender
        if isinstance(sender, prefill.AkvKVSender) and not sender.released:
            if not is_aborted(req):
                sender.wait_for_success()
            self._scheduler.release_prefill_sender(req, abort_sender=True)
        original(retirer, req, **options)


def _create_sender(original: _Original, queue: Any, req: Any, *arguments: Any) -> None:
    original(queue, req, *arguments)
    if isinstance(req.disagg_kv_sender, prefill.AkvKVSender):  # a warm-up has a fake one
        req.disagg_kv_sender.open(req)


def _bind_receiver(original: _Original, queued: Any, *arguments: Any, **options: Any) -> None:
    original(queued, *arguments, **options)
    if isinstance(queued.kv_receiver, decode.AkvKVReceiver):
        queued.kv_receiver.bind(queued.req, recomputed=queued.is_rebootstrap)


def _check_deadlines(scheduler: Any) -> None:
    seconds = {deadline.name: deadline.get() for deadline in _DEADLINES}
    if (queue := scheduler.disagg_decode_transfer_queue) is not None:  # it has read its own
        waits = queue.enable_deferred_kv_release
        seconds[_DEADLINES[0].name] = queue.deferred_kv_release_timeout if waits else 0
    for name, value in seconds.items():
        if value != math.inf:
            raise akv.ConfigError(
                f"akv could not lift {name}, so SGLang would reuse pages after {value:g} s "
                "while a transfer may still touch them"
            )
