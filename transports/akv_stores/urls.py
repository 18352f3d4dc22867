"""Reading a store's URL and options. Messages quote no part of a URL that could be a password."""

from collections.abc import Collection, Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from akv.backends import StoreSpec


def parse(spec: StoreSpec, *schemes: str) -> tuple[SplitResult, dict[str, str]]:
    """Return the URL and the options. Those of `spec` override those in the URL's query."""
    try:
        url = urlsplit(spec.url)
    except ValueError:
        raise ValueError("the store's URL has a malformed host or password") from None
    if url.scheme not in schemes:
        raise ValueError(f"the store's URL must start with {' or '.join(schemes)}, and then ://")
    if "#" in spec.url or any(character in spec.url for character in "\t\r\n"):
        raise ValueError("the store's URL has a '#', a tab or a line break: percent-encode it")
    # Not `parse_qsl`, which would turn the '+' in a key or a path into a space.
    pairs = [pair.partition("=") for pair in url.query.split("&") if pair]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("the store's URL has an option with no '=': percent-encode any '&'")
    options = {unquote(name): unquote(value) for name, _, value in pairs}
    return url, options | {name: str(value) for name, value in spec.options.items()}


def refuse_unknown(options: Mapping[str, str], known: Collection[str]) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(
            f"the store has no option {unknown[0]!r}: it takes {', '.join(sorted(known))}"
        )
