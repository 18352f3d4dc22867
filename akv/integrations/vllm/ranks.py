"""What the scheduler knows of its ranks: where they listen, and which weights they hold."""

from collections.abc import Sequence

from akv.integrations.common import Weights, digest_of_data
from akv.integrations.vllm.messages import Introduction, Status, Step


class RankTracker:
    """After anything that may have changed either, no request is admitted until all have answered.

    The ranks are asked only when a request wants in. vLLM resets its caches before it updates its
    weights, and may take a step while it sleeps, so an earlier answer would be of no use.

    Attributes:
        epoch: Counts the possible changes of weights. KV may leave this engine only for a request
            that was admitted in the current one.
    """

    def __init__(self, ranks: int, introduction: Introduction) -> None:
        self.introduction, self.weights, self.epoch = introduction, Weights(), 0
        self._ranks = ranks
        self._doubt = False  # an inquiry is needed
        self._wanted = False  # and a request is waiting for it
        self._answers: dict[int, str] | None = None  # while one is under way
        self._stopped = False  # some rank has no runtime
        self._named = Weights()  # the last weights that had a version
        self._cache_is_empty = True
        self._cache_is_mixed = False

    @property
    def salt(self) -> str:
        """What keeps new requests from the blocks that earlier weights left in vLLM's own cache."""
        return f"akv weights {self.epoch}" if self._cache_is_mixed else ""

    def admits(self) -> bool:
        """Whether a request may be admitted now. If not, the ranks are asked in this step."""
        if self._doubt or self._answers is not None:
            self._wanted = True
            return False
        self._cache_is_empty = False
        return True

    def reset(self, *, cache_is_empty: bool) -> None:
        """The weights may have changed, or may be about to."""
        self._doubt, self.epoch = True, self.epoch + 1
        if cache_is_empty:
            self._cache_is_empty, self._cache_is_mixed = True, False

    def woken(self, introduction: Introduction) -> None:
        """Only a sleep that has stopped the runtimes has also discarded the cache."""
        self._stopped = not introduction.sources
        self.reset(cache_is_empty=self._stopped)
        if not self._stopped:
            self.introduction = introduction

    def set_version(self, version: str, digests: Sequence[str]) -> None:
        """A version names one set of weights. Others that are given the same go without."""
        if version != self._named.version:
            self._named = Weights(_combined(digests), version)
            self.weights = self._with_version(self.weights.digest)

    def ask(self, step: Step, *, idle: bool) -> None:
        """A restart waits for an `idle` step, in which pipeline stages cannot block each other."""
        wanted, self._wanted = self._wanted, False
        if wanted and self._answers is None and self._doubt and (idle or not self._stopped):
            step.inquire, step.restart = True, self._stopped
            self._answers, self._doubt, self._stopped = {}, False, False

    def hear(self, status: Status) -> None:
        if status.introduction is None:
            self._doubt = self._stopped = True
        else:
            self.introduction = status.introduction
        if status.updated or status.introduction is None:
            self._changed()
        if status.digest is None:
            self._doubt = True
        elif self._answers is not None:
            self._answers[status.rank] = status.digest
            if len(self._answers) == self._ranks:
                self._learn(_combined([self._answers[rank] for rank in range(self._ranks)]))
                self._answers = None

    def _learn(self, digest: str) -> None:
        if digest != self.weights.digest:
            self._changed()
        self.weights = self._with_version(digest)

    def _with_version(self, digest: str) -> Weights:
        return self._named if digest == self._named.digest else Weights(digest)

    def _changed(self) -> None:
        self.epoch += 1
        self._cache_is_mixed = not self._cache_is_empty


def _combined(digests: Sequence[str]) -> str:
    return digest_of_data(digests) if any(digests) else ""
