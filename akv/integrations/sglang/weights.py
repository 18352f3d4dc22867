"""Naming a server's weights, so that no cache passes between servers whose weights differ."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_serving

import akv
from akv.integrations.common import digest_of_data, digest_of_model
from akv.integrations.sglang.scope import scope_of


class Update(Enum):
    """What an update has done to the weights of the target model."""

    NOTHING = auto()
    LOADED = auto()  # the checkpoint that SGLang's config now names
    ROLLED_BACK = auto()  # it failed, and SGLang loaded the earlier checkpoint again
    FAILED = auto()  # part of the way through, so that the weights may be anything
    IN_MEMORY = auto()


class WeightTracker:
    """Follows a scheduler's weight updates. All ranks must `begin` and `end` each one together.

    Attributes:
        scope: That of the weights that the server started with.
        stored_as: What names the weights in akv's stores beside the scope, or `None` while nothing
            can. Any thread may read it. Unlike `name`, it never rests on a version, which the next
            training run may reuse. It changes together with `generation`, so the pages of a request
            that has outlived an update are stored where no later request looks.
    """

    def __init__(self, scheduler: Any, scope: akv.Scope, drafters: Sequence[Any] = ()) -> None:
        """`drafters` are the models whose updates `stored_as` follows, beside the target's."""
        self._scheduler, self.scope, self._drafters = scheduler, scope, drafters
        self._digest = self._hash_parameters()
        self._drafter_digest = self._hash(drafters) if drafters else ""
        self._new_drafter: str | None = ""  # its digest once it has changed, or `None` if unknown
        self._unloaded = False
        self.stored_as: str | None = ""
        # While the weights equal a checkpoint's.
        self._checkpoint: str | None = _checkpoint_name(scope)
        self._last_checkpoint = self._digest, self._checkpoint
        self._in_memory = False  # whether an update in memory has followed the last load
        self._old_version = get_serving().weight_version  # the version of the previous weights
        self._versions_at_begin: list[str] = []  # one for each update that is under way
        self._history = ""  # a hash of every name that the weights have changed to
        self._flushed = True  # since the last update began
        self._stale = False  # whether SGLang's prefix cache may have pages of other weights

    @property
    def updating(self) -> bool:
        return bool(self._versions_at_begin)

    @property
    def name(self) -> str | None:
        """The weights' name, on which servers with equal weights agree, or `None` if unknown.

        The name is the version, or else the checkpoint, or else a hash of the parameters. The hash
        comes last because it depends on how a server splits the model. The version comes first
        because a server that takes no hash cannot tell that an update has left it with the
        checkpoint's weights.
        """
        if self.updating:
            return None
        if self._in_memory and (version := get_serving().weight_version) != self._old_version:
            return f"version {version!a:.40} {digest_of_data(version)[:32]}"
        return self._checkpoint or (self._digest and f"parameters {self._digest[:32]}")

    @property
    def generation(self) -> str | None:
        """A cache key that makes new requests miss other weights' prefixes, if there may be any."""
        if self.updating:
            return digest_of_data([self._history, "updating"])
        if self._history and _may_have_storage():
            # Other servers share the storage, and the history lacks any version that was set after
            # its update.
            return digest_of_data([self._history, self.name])
        return self._history if self._stale else None

    @property
    def mixed_in_flexkv(self) -> bool:
        """Whether FlexKV may have pages of other weights. It ignores a generation."""
        memory = get_memory()
        flexkv = memory.enable_flexkv or memory.radix_cache_backend == "flexkv"
        return bool(flexkv and self._history)

    def on_flush(self) -> None:
        self._flushed, self._stale = True, False

    def on_unload(self) -> None:
        """Note that the weights' memory has been given up, so it holds anything until an update."""
        self._unloaded, self.stored_as = True, None

    def begin(self) -> None:
        self._versions_at_begin.append(get_serving().weight_version)
        self._flushed, self.stored_as = False, None

    def end(self, update: Update) -> None:
        version, before = self._versions_at_begin.pop(), self._digest
        self._digest = self._hash_parameters()
        same = self._digest == before if self._digest else update is Update.NOTHING
        digest, checkpoint = self._last_checkpoint
        from_disk = update is Update.LOADED or (update is Update.ROLLED_BACK and not same)
        loaded = self._configured_checkpoint() if from_disk else None
        # If the parameters have changed and the checkpoint's name has not, that name is of no use.
        if loaded is not None and (loaded != checkpoint or digest == self._digest):
            same = same or loaded == self._checkpoint
            self._checkpoint, self._last_checkpoint = loaded, (self._digest, loaded)
            self._in_memory = False
        elif not same:
            self._checkpoint = checkpoint if digest and digest == self._digest else None
            self._in_memory, self._old_version = True, version
        elif update is Update.IN_MEMORY and (
            not self._in_memory or version != get_serving().weight_version
        ):
            self._in_memory, self._old_version = True, version
        self._unloaded &= update in (Update.NOTHING, Update.FAILED)
        if self._drafter_has_changed() or not same:
            self._history = digest_of_data([self._history, self.name])
            self._stale = not self._flushed
            clear_mm_embedding_cache()  # it has the old encoder's output, and takes no key
        self.stored_as = self._name_for_stores()

    def _name_for_stores(self) -> str | None:
        exact = self._checkpoint or self._digest
        if self.updating or self._unloaded or not exact or self._new_drafter is None:
            return None
        return self._history and digest_of_data([self._history, exact, self._new_drafter])

    def _drafter_has_changed(self) -> bool:
        if not self._drafters:
            return False
        before, self._drafter_digest = self._drafter_digest, self._hash(self._drafters)
        if self._drafter_digest is not None and self._drafter_digest == before:
            return False
        self._new_drafter = self._drafter_digest
        return True

    def _configured_checkpoint(self) -> str | None:
        try:
            return _checkpoint_name(scope_of(self._scheduler))
        except akv.ConfigError:  # a URL with no revision names nothing for certain
            return None

    def _hash_parameters(self) -> str | None:
        return self._hash([self._scheduler.tp_worker.model_runner.model])

    def _hash(self, models: Sequence[Any]) -> str | None:
        parallel = get_parallel()
        if parallel.pp_size > 1 or parallel.enable_dp_attention_local_control_broadcast:
            return None  # the ranks take an update in turn, and so cannot wait for each other
        if get_exec().moe.enable_eplb:
            return None  # experts move between ranks, so the same weights would hash differently
        own = " ".join(map(digest_of_model, models))
        return digest_of_data(parallel.tp_group.all_gather_object(own))


def _may_have_storage() -> bool:
    """Whether prefixes may outlast a flush. HiCache can be given its storage at any time."""
    memory = get_memory()
    return bool(
        memory.enable_hierarchical_cache
        or memory.hicache_storage_backend
        or memory.enable_lmcache
        or memory.enable_unified_cache_external_linker
        or memory.radix_cache_backend
    )


def _checkpoint_name(scope: akv.Scope) -> str:
    return f"checkpoint {digest_of_data([scope.model, scope.revision])[:32]}"
