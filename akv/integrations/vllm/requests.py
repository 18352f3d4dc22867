"""The connector's record of one of vLLM's requests."""

from dataclasses import dataclass
from typing import Any

from akv.integrations.common import Content


@dataclass
class Load:
    """A receive or a fetch into a request's blocks. A request gets at most one.

    Attributes:
        tokens: How many leading tokens the request has if all of the load arrives.
        from_peer: It is a receive, and not a fetch from a store.
        required: If it fails, vLLM follows its `kv_load_failure_policy`. Otherwise it computes.
        inline: The request runs in the step that loads it. See `InlineFetches`.
    """

    tokens: int
    from_peer: bool
    required: bool = False
    inline: bool = False
    over: bool = False


@dataclass
class RequestRecord:
    """What the connector knows of a request, from its arrival to its finish.

    Attributes:
        request: vLLM's own record.
        content: What names the request's pages, or `None` if nothing can. Such pages never move.
        cache_salt: The salt that its client gave, and whatever `isolate` has added.
        epoch: The epoch of the weights in which vLLM last asked to admit it.
        have: The tokens that vLLM's prefix cache had for it then.
        inline: Whether vLLM was told then that a load would be inline.
        uncomputable: How many leading tokens this engine would compute wrongly, because it has
            only the placeholders of their multimodal inputs.
        undrafted_from: From this token on, it was received without this engine's drafter's part.
    """

    request: Any
    content: Content | None
    cache_salt: str | None
    epoch: int | None = None
    have: int = 0
    inline: bool = False
    uncomputable: int = 0
    undrafted_from: int | None = None
    load: Load | None = None

    @property
    def id(self) -> str:
        return str(self.request.request_id)

    @property
    def key(self) -> str:
        """The id, cut short for a log. A client chooses most of an id, and so its length."""
        return self.id[-200:]

    @property
    def loading(self) -> bool:
        """Whether vLLM counts tokens as computed whose load may yet fall short."""
        if self.load is None or self.load.over:
            return False
        return not (self.load.inline and self.request.num_output_tokens)

    @property
    def params(self) -> dict[str, Any]:
        """Its `kv_transfer_params`, which come from a client and may be anything."""
        params = self.request.kv_transfer_params
        return params if isinstance(params, dict) else {}

    def isolate(self, cause: object) -> None:
        """Share the request's KV with no other request or engine, since `cause` affects it."""
        self.content, self.cache_salt = None, repr((self.cache_salt, cause))
        self.salt_with("")

    def salt_with(self, extra: str) -> bool:
        """Salt the request's hashes in vLLM's prefix cache. Return whether they have changed."""
        request, salt = self.request, self.cache_salt
        if (salt := f"{extra} {salt!r}" if extra else salt) == request.cache_salt:
            return False
        request.cache_salt = salt
        request.block_hashes.clear()
        request.update_block_hashes()
        return True
