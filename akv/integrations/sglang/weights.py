"""Naming a server's weights, so that no cache passes between servers whose weights differ."""

from typing import Any

from sglang.srt.runtime_context import get_parallel, get_serving

import akv
from akv.integrations.common import digest_of_data, digest_of_parameters
from akv.integrations.sglang.scope import scope_of


class Weights:
    """Follows a scheduler's updates. All of its ranks must `begin` and `end` each one together."""

    def __init__(self, scheduler: Any, scope: akv.Scope) -> None:
        self._scheduler = scheduler
        self._digest = self._hash_parameters()
        self._checkpoint: str | None = _checkpoint_name(scope)  # while the weights are one's
        self._last_checkpoint = self._digest, self._checkpoint
        self._old_version = get_serving().weight_version  # that of the weights before these
        self._versions_at_begin: list[str] = []  # one for each update that is under way

    @property
    def updating(self) -> bool:
        return bool(self._versions_at_begin)

    @property
    def name(self) -> str | None:
        """What another server with the same weights calls them, or `None` if that is not known.

        A checkpoint and a version are the same however a server splits the model. A hash of the
        parameters is not, so it comes last.
        """
        if self.updating:
            return None
        if self._checkpoint is not None:
            return self._checkpoint
        if (version := get_serving().weight_version) != self._old_version:
            return f"weight_version {version!a:.40} {digest_of_data(version)[:32]}"
        return self._digest and f"parameters {self._digest[:32]}"

    def begin(self) -> None:
        self._versions_at_begin.append(get_serving().weight_version)

    def end(self, *, from_disk: bool = False) -> None:
        """`from_disk` says that the weights are now those of the checkpoint in SGLang's config.

        An update that SGLang reports as failed may have changed the weights all the same.
        """
        version, before = self._versions_at_begin.pop(), self._digest
        self._digest = self._hash_parameters()
        digest, checkpoint = self._last_checkpoint
        loaded = self._configured_checkpoint() if from_disk else None
        # A name that has stayed the same while the parameters have not is no name for them.
        if loaded is not None and (loaded != checkpoint or digest == self._digest):
            self._checkpoint, self._last_checkpoint = loaded, (self._digest, loaded)
        elif self._digest is None or self._digest != before:
            self._checkpoint = checkpoint if digest and digest == self._digest else None
            self._old_version = version

    def _configured_checkpoint(self) -> str | None:
        try:
            return _checkpoint_name(scope_of(self._scheduler))
        except akv.ConfigError:  # a URL with no revision names nothing for certain
            return None

    def _hash_parameters(self) -> str | None:
        """Return `None` where ranks take an update in turn, and so cannot wait for each other."""
        parallel = get_parallel()
        if parallel.pp_size > 1 or parallel.enable_dp_attention_local_control_broadcast:
            return None
        model = self._scheduler.tp_worker.model_runner.model
        own = digest_of_parameters(model.named_parameters())
        return digest_of_data(parallel.tp_group.all_gather_object(own))


def _checkpoint_name(scope: akv.Scope) -> str:
    return f"checkpoint {digest_of_data([scope.model, scope.revision])[:32]}"
