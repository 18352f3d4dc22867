"""Telling a store's URL from a directory, and both from a mistake.

Almost any text is a valid path, so a mistake would otherwise become a directory that no other
worker sees. Messages quote nothing that could be a password.
"""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")

_LONGEST = 8192

# What shells, Kubernetes, Helm, Jinja and Windows leave when they have expanded nothing.
_BRACKETED = r"\$\([^)]*\)|\$\{[^}]*\}|\{\{.*\}\}|<no value>"
_VARIABLE = re.compile(
    rf"{_BRACKETED}|\$[A-Z_]\w*|(?<!\w)\$[a-z]\w*|%[A-Za-z_]\w{{2,}}%(?![0-9A-Fa-f]{{2}})"
)
_PLAIN_VARIABLE = re.compile(r"[$%{( ]+[\w.]+[%}) ]*")
_SECRET = re.compile(r"password|secret|token|key|proxy_url", re.IGNORECASE)

_ADDRESS = (
    "looks like a server's address with no scheme: "
    "write redis://host:port, redis://[IPv6 address]:port or s3://bucket"
)
_SEVERAL = "looks like several stores in one string: give a list, with one store in each item"
_NEARLY_URL = "looks like a URL, and does not start as one does: scheme://"

# Each pattern is tried at the start of the text, and the first that matches names the mistake.
_IN_ANY = {
    r"\s|.*\s\Z": "is blank, or starts or ends with a space or a line break: remove that",
    r"""["'`\u2018\u201c]""": "starts with a quotation mark: remove the quotes",
    r"[^?]*[,;\s]\s*[A-Za-z][\w+.-]*://|.*[,;\s]\s*(rediss?|valkeys?|s3|file)://": _SEVERAL,
}
_IN_URL = {r"[^?@]*[,;]\s*[~.]*/[^@]*\Z|[^?]*@[^?@]*[,;]\s*[~.]*/[^@]*\Z": _SEVERAL}
_IN_PATH = {
    r".*://|\w\w+:[/\\]": _NEARLY_URL,
    r"//[^/]*[:@]": _ADDRESS,
    r".*[,;]\s*([~.]*/|[\w.-]+:[0-9]+(/|\Z))|.*[\s:][~.]*/": _SEVERAL,
    r"[^:]*\?\w+=": "is a path with options: write file:///path?option=value",
}
_IN_BARE_PATH = {
    r"(?i:rediss?|valkeys?|s3|file|https?)(:|;?//)": _NEARLY_URL,
    r"[^/]*:[^/]*@|[^/]*:[0-9]*([/?,]|\Z)|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:": _ADDRESS,
    r"([^/]*@)?([0-9]+(\.[0-9]+){3}|localhost)([/:]|\Z)": _ADDRESS,
    r"[^/]+\.(svc|cluster\.local|internal|com|net|org|io)\.?([/:]|\Z)": _ADDRESS,
    r"\[|[^/]*[,;]": _SEVERAL,
    r"(?i:none|null|nil|undefined|true|false)\Z|<.*>|\{\w*\}|[A-Z][A-Z0-9_]*=": (
        "looks like a placeholder: give a path or a URL, or leave the store out"
    ),
    r"~": "starts with the home of a user who does not exist: give the whole path",
}


def is_directory(store: str, options: Mapping[str, str] | None = None) -> bool:
    """Say whether `store` is a path, as opposed to a URL.

    Raises:
        ValueError: It, or one of its options, looks like a mistake.
    """
    if len(store) > _LONGEST:
        raise ValueError(f"a store's path or URL is longer than {_LONGEST} characters")
    start = _SCHEME.match(store)
    _refuse(store, _IN_ANY)
    if start:
        _refuse(store, _IN_URL)
        _check_url(store)
    else:
        _check_path(store)
    for name, value in (options or {}).items():
        _check_option(name, value)
    return not start


def without_secrets(text: str, url: str, options: Mapping[str, str]) -> str:
    """Hide the passwords and keys of a store in `text`."""
    for name, value in *_options_in(url), *options.items():
        if value and _SECRET.search(name):
            text = text.replace(value, "***").replace(unquote(value), "***")
    return text


def _check_path(path: str) -> None:
    try:
        _refuse_variable(path, "path or URL", quote=not re.search("[@=]", path))
        _refuse(path, _IN_PATH)
        if not (expanded := os.path.expanduser(path)).startswith(("/", "./", "../")):
            _refuse(expanded, _IN_BARE_PATH)
    except ValueError as error:
        raise ValueError(
            f"{error} (a directory that really has such a name is file:///path, percent-encoded)"
        ) from None


def _check_url(url: str) -> None:
    place, _, query = url.partition("?")
    # An "@" in the query may end a password that has a "?" in it.
    _refuse_variable(place.rpartition("@")[2], "URL", quote="@" not in query)
    for name, value in _options_in(url):
        _check_option(name, value)


def _options_in(url: str) -> list[tuple[str, str]]:
    """Return the URL's login and query as names and values, which are still percent-encoded."""
    place, _, query = url.partition("://")[2].partition("?")
    login = zip(("username", "password"), place.rpartition("@")[0].split(":", 1), strict=False)
    return [*login, *re.findall(r"(?:^|&)(\w+)=([^&]*)", query)]


def _check_option(name: str, value: str) -> None:
    if not _SECRET.search(name):
        _refuse_variable(value, f"option {name!r}", quote="@" not in value)
    elif re.fullmatch(rf"{_BRACKETED}|\$[A-Z]+(_[A-Z0-9]+)+", value):  # a secret may hold a "$"
        _refuse_variable(value, f"option {name!r}", quote=False)


def _refuse_variable(text: str, where: str, *, quote: bool) -> None:
    if found := _VARIABLE.search(text):
        shown = f", {found[0]!r}" if quote and _PLAIN_VARIABLE.fullmatch(found[0]) else ""
        raise ValueError(
            f"a store's {where} has a variable that was never expanded{shown}: akv expands none, "
            "so define it where the manifest or the shell can see it, or write its value"
        )


def _refuse(store: str, mistakes: Mapping[str, str]) -> None:
    for pattern, complaint in mistakes.items():
        if re.match(pattern, store, re.DOTALL):
            raise ValueError(f"a store {complaint}")
