"""Working out how many later tokens the cache of a position depends on.

An EAGLE or MTP drafter computes position `i` from token `i + 1`. The last position of a page then
depends on a token that is outside the page, so the page's name must cover that token too.
"""

import re
from collections.abc import Mapping

import msgspec

from akv.cache.internals import CacheInternals
from akv.cache.scope import Scope

_METHOD_KEY = re.compile(r"method|mode$|algorithm|type$", re.IGNORECASE)
_LOOKS_AHEAD = re.compile(r"eagle|mtp|next_?n|multi.?token|hydra|dflash", re.IGNORECASE)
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
    named = given if isinstance(given, Mapping) else {"method": given}
    if methods := [value for key, value in named.items() if _METHOD_KEY.search(str(key))]:
        return int(not all(_HARMLESS.fullmatch(str(method)) for method in methods))
    # A drafter with no method is a model of its own, unless it is called a head of the target.
    return int("drafter" not in named or "head" in str(named["drafter"]).lower())
