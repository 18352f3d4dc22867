"""Working out how many later tokens the cache of a position depends on.

An EAGLE or MTP drafter computes position `i` from token `i + 1`. The last position of a page then
depends on a token that is outside the page, so the page's name must cover that token too.
"""

import re
from collections.abc import Mapping

import msgspec

from akv.cache.internals import CacheInternals
from akv.cache.scope import Scope

_METHOD_KEYS = "method", "mode", "algorithm"
_LOOKS_AHEAD = re.compile(r"eagle|mtp|next_?n|multi.?token", re.IGNORECASE)
# These keep no cache of their own, or keep that of an ordinary model.
_HARMLESS = re.compile(
    r"(n.?gram|suffix|prompt.?lookup|medusa|mlp.?speculator|draft.?model|standalone).*|none|off",
    re.IGNORECASE,
)


def lookahead_of(cache: CacheInternals, scope: Scope) -> int:
    """Return what the engine has stated. Otherwise assume 1 for any drafter that may need it."""
    if cache.lookahead is not None:
        return cache.lookahead
    if any(buffer.optional for buffer in cache.layout.buffers):
        return 1
    given = msgspec.to_builtins(scope.speculation)
    if not given:
        return 0
    if _LOOKS_AHEAD.search(str(given)):
        return 1
    # A mapping with no method names only its drafter, which is then a model of its own.
    methods = map(given.get, _METHOD_KEYS) if isinstance(given, Mapping) else [given]
    return int(any(not _HARMLESS.fullmatch(str(method)) for method in methods))
