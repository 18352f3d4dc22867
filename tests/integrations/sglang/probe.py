"""An SGLang plug-in through which a test looks into each scheduler, and holds it at a step.

It does nothing unless the variable `ADDRESS` is set. Its thread calls whatever function a test
sends, with the process's `Rank`, so it answers even while the scheduler is blocked.
"""

import math
import os
import threading
import time
from multiprocessing.connection import Client, Listener

import torch

ADDRESS, GATED = "SGLANG_TEST_PROBE", "SGLANG_TEST_PROBE_GATED"


class Rank:
    """One scheduler, and akv's runtime in its process."""

    scheduler = runtime = cache = gate = None
    steps = 0  # forward passes that have begun
    steps_left = math.inf
    held = False

    def used_tokens(self):
        """Count the tokens whose pages are neither free nor kept only as a prefix."""
        return self.scheduler.pool_stats_observer.get_pool_stats().get_kv_token_stats()[0]

    def is_empty(self):
        rows = getattr(self.scheduler, "req_to_metadata_buffer_idx_allocator", None)
        return (
            self.scheduler.is_fully_idle()
            and not self.used_tokens()
            and not (rows and rows.available_size() < rows.size)
            and not (self.runtime and (self.leased_pages() or self.statistics().open_transfers))
        )

    def wipe(self):
        """Fill every page with zeros."""
        for tensor in self.tensors():
            tensor.zero_()

    def written_tokens(self):
        """Count the tokens that have had all of their keys and values written since `wipe`."""
        return min(int(tensor.flatten(1).any(1).sum()) for tensor in self.tensors())

    def is_blank(self):
        return not any(tensor.any() for tensor in self.tensors())

    def tensors(self):
        """The keys and values of each layer, for a model with plain attention."""
        pool = self.scheduler.token_to_kv_pool_allocator.get_kvcache()
        return [*pool.k_buffer, *pool.v_buffer]

    def leased_pages(self):
        return self.cache.leased_pages

    def statistics(self):
        return self.runtime.statistics()

    def allow_steps(self, count):
        self.steps_left = count

    def shut_gate(self):
        self.gate.shut()

    def open_gate(self):
        self.gate.open()

    def has_stalled_write(self):
        return self.gate.reached.is_set()

    def freeze_at_next_write(self):
        """Have this process stop between a grant and its write, which it makes when it thaws."""
        from tests.support.remote import Freezer

        self.gate.writes = Freezer()

    def before_step(self, *_arguments, **_options):
        while self.steps_left < 1:
            self.held = True
            time.sleep(0.01)
        self.held = False
        self.steps_left -= 1
        self.steps += 1

    def on_runtime(self, runtime, cache, *_arguments, **_options):
        self.runtime, self.cache = runtime, cache

    def on_scheduler(self, scheduler):
        self.scheduler = scheduler
        listener = Listener(_address(os.environ[ADDRESS], torch.distributed.get_rank()))
        threading.Thread(target=self._answer, args=[listener], daemon=True).start()

    def _answer(self, listener):
        while True:
            with listener.accept() as connection:
                try:
                    function, arguments = connection.recv()
                    connection.send(function(self, *arguments))
                except Exception as error:
                    connection.send(error)


def ask(name, rank, function, *arguments):
    """Return `function(Rank, *arguments)` from a scheduler of the server called `name`."""
    with Client(_address(name, rank)) as connection:
        connection.send((function, arguments))
        if isinstance(answer := connection.recv(), Exception):
            raise answer
        return answer


def register():
    if ADDRESS not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    rank, scheduler = Rank(), "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register(f"{scheduler}.run_event_loop", rank.on_scheduler, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.run_batch", rank.before_step, HookType.BEFORE)
    HookRegistry.register("akv.Runtime.__init__", rank.on_runtime, HookType.BEFORE)
    if GATED in os.environ:
        from tests.support.gate import Gate, install

        rank.gate = Gate()
        install(lambda: rank.gate)


def _address(name, rank):
    """Only processes in the tests' network namespace can reach an abstract socket."""
    return f"\0{name}-{rank}"
