"""What the scheduler knows of its ranks: where they listen, and which weights they hold."""

from collections.abc import Sequence

from akv.integrations.common import Weights, digest_of_data
from akv.integrations.vllm.messages import Handshake, RankStatus, Step


class RankTracker:
    """Follows the ranks' addresses and weights.

    After anything that may have changed either, the scheduler makes an *inquiry*: each rank hashes
    its weights and answers. No request is admitted until all have answered.

    The ranks are asked only when a request is waiting to be admitted. vLLM resets its caches before
    it updates its weights, and may take a step while it sleeps, so an earlier answer could be
    stale.

    Attributes:
        epoch: Counts the possible changes of weights. KV may leave this engine only for a request
            that was admitted in the current one.
    """

    def __init__(self, ranks: int, handshake: Handshake) -> None:
        self.handshake, self.weights, self.epoch = handshake, Weights(), 0
        self._ranks = ranks
        self._doubt = False  # an inquiry is needed
        self._wanted = False  # a request is waiting for the inquiry
        self._answers: dict[int, str] | None = None  # by rank, while an inquiry is under way
        self._stopped = False  # some rank has no runtime
        self._named = Weights()  # the last weights that had a version
        self._cache_is_empty = True
        self._cache_is_mixed = False

    @property
    def salt(self) -> str:
        """A salt that makes new requests miss the blocks that earlier weights left in vLLM."""
        return f"akv weights {self.epoch}" if self._cache_is_mixed else ""

    def admits(self) -> bool:
        """Whether a request may be admitted now. If not, the ranks are asked in this step."""
        if self._doubt or self._answers is not None:
            self._wanted = True
            return False
        self._cache_is_empty = False
        return True

    def reset(self, *, cache_is_empty: bool) -> None:
        """Note that the weights may have changed, or may be about to."""
        self._doubt, self.epoch = True, self.epoch + 1
        if cache_is_empty:
            self._cache_is_empty, self._cache_is_mixed = True, False

    def woken(self, handshake: Handshake) -> None:
        """Note a wake. vLLM has discarded its cache only if the sleep stopped the runtimes."""
        self._stopped = not handshake.sources
        self.reset(cache_is_empty=self._stopped)
        if not self._stopped:
            self.handshake = handshake

    def set_version(self, version: str, digests: Sequence[str]) -> None:
        """Give the current weights a version, unless that is the last version given."""
        if version != self._named.version:
            self._named = Weights(_combined(digests), version)
            self.weights = self._with_version(self.weights.digest)

    def ask(self, step: Step, *, idle: bool) -> None:
        """Add an inquiry to `step` if a request waits for one, with a restart if that is needed.

        A restart waits for an `idle` step, in which pipeline stages cannot block each other.
        """
        wanted, self._wanted = self._wanted, False
        if wanted and self._answers is None and self._doubt and (idle or not self._stopped):
            step.inquire, step.restart = True, self._stopped
            self._answers, self._doubt, self._stopped = {}, False, False

    def hear(self, status: RankStatus) -> None:
        if status.handshake is None:
            self._doubt = self._stopped = True
        else:
            self.handshake = status.handshake
        if status.updated or status.handshake is None:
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
