"""A runtime's options, from a TOML file, `AKV_*` variables and arguments."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from akv.backends.locations import is_directory
from akv.errors import ConfigError
from akv.settings import Settings, StoreSettings, converted, problems_with, problems_with_store

_LONGEST_FILE = 1 << 20
_SETTINGS = {each.name: each.type for each in fields(Settings)}
_STORE = {each.name: each.type for each in fields(StoreSettings)}
_OPTIONS: dict[str, Any] = _SETTINGS | {
    **dict.fromkeys(["listen", "advertise", "transport", "key"], str),
    "insecure": bool,
    "peers": list[str] | dict[str, str | list[str]],
    "operators": list[str],
    "transport_options": dict[str, str],
    "stores": list,
}
_COLLECTIONS = "peers", "operators", "stores", "transport_options"
_MEANT = {"host": "listen", "port": "listen", "engine_config": "transport_options"}

# What Kubernetes, and Docker's links, set for a service whose name starts with "akv".
_INJECTED = re.compile(
    r"[^=]*_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?="
    r"|PORT=(tcp|udp|sctp)://|NAME=/[^/]+/)"
)
# A name in lower case is not shown, since it may rather be part of a password.
_UNEXPANDED = re.compile(r"\$[({](?:([A-Z][A-Z0-9_]*)|[A-Za-z_][\w.]*)(:?[-?+=][^}]{0,99})?[)}]")
_JSON = re.compile(r"\{|\[(?![0-9A-Fa-f]*:)")  # and not an IPv6 address


class _Given(NamedTuple):
    """One option as the user gave it, before it is checked."""

    name: str
    value: Any
    origin: str  # how an error refers to it
    known: Mapping[str, Any]  # the names that may be given there, and their types
    folder: Path | None = None  # the folder that relative paths start from


def load_options(
    path: str | os.PathLike[str] | None = None,
    own: Mapping[str, Any] | None = None,
    /,
    **arguments: Any,
) -> dict[str, Any]:
    """Return keyword arguments for `Runtime`. Arguments override variables, and those the file.

    The names are those of `Runtime`'s options and of the fields of `Settings`, side by side.
    `staging_bytes` is also the variable `AKV_STAGING_BYTES`. Sizes and durations may be text, such
    as `"128Mi"` and `"500ms"`.

    Args:
        path: A TOML file. The default is the one that `AKV_CONFIG` names, if any.
        own: The names and types of an engine's own options, which `arguments` may then include.
            They are checked with the others and returned beside them. One whose name ends in
            `_bytes` is a size, and in `timeout` a duration.

    Raises:
        ConfigError: With every problem, and where each comes from.
    """
    known = _OPTIONS | {"config": str}
    given = [_Given(name, text, where, known) for name, text, where in _variables()]
    given += [
        _Given(name, value, f"the argument {name}", {**known, **(own or {})})
        for name, value in [*arguments.items(), ("config", path)]
        if value is not None
    ]
    values, problems = _read(given)
    if "config" in values:
        try:
            from_file, more_problems = _read(_from_file(values.pop("config")))
        except ValueError as error:
            from_file, more_problems = {}, [str(error)]
        values, problems = from_file | values, more_problems + problems
    settings = Settings(**{name: values.pop(name) for name in _SETTINGS if name in values})
    if problems := problems + problems_with(settings):
        raise ConfigError("; ".join(problems))
    return values | {"settings": settings}


def _from_file(path: Path) -> list[_Given]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_LONGEST_FILE + 1)) > _LONGEST_FILE:
                raise ValueError(f"it is longer than {_LONGEST_FILE} characters")
        table = tomllib.loads(text)
    except UnicodeError:
        raise ValueError(f"{str(path)!r} is not UTF-8 text: save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"cannot read {str(path)!r} as TOML: {error}{_at(error, text)}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {str(path)!r} as TOML: {error}") from None
    return [
        _Given(name, value, f"{name!r} in {str(path)!r}", _OPTIONS, path.absolute().parent)
        for name, value in table.items()
    ]


def _at(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Name the character at fault, which may be invisible. Its whole line may hold a password."""
    if not (at := re.search(r"^(Invalid|Expected).* line (\d+), column (\d+)", str(error))):
        return ""
    character = text.split("\n")[int(at[2]) - 1][int(at[3]) - 1 :][:1]
    if character.isalnum():
        return ': text needs quotes, as in "128Mi" or "30s"'
    return character and f": found {unicodedata.name(character, repr(character))}"


def _variables() -> Iterator[tuple[str, str, str]]:
    """Yield the option's name, the text and the origin of each `AKV_*` variable that is for akv."""
    for variable, text in os.environ.items():
        # A link also brings each variable of the other container, as ALIAS_ENV_VARIABLE.
        linked = "_ENV_" in variable and f"{variable.partition('_ENV_')[0]}_NAME" in os.environ
        foreign = linked or _INJECTED.match(f"{variable}={text}")
        if variable.startswith("AKV_") and not foreign and (text := _unquoted(text)):
            yield variable.removeprefix("AKV_").lower(), text, f"the variable {variable}"


def _unquoted(text: str) -> str:
    """Strip quotes, which Docker and kubectl keep from an env file, and a secret's last newline."""
    quoted = re.fullmatch(r"""'([^']*)'|"([^"]*)"|"([\[{].*[]}])\"""", text.strip(), re.DOTALL)
    return (quoted[quoted.lastindex or 0] if quoted else text).strip()


def _read(given: list[_Given]) -> tuple[dict[str, Any], list[str]]:
    """Return the last good value of each name, and what is wrong with the others."""
    values, problems = {}, []
    for each in given:
        try:
            values[each.name] = _value_of(each)
        except (ValueError, RecursionError) as error:
            problems.append(f"{each.origin} {error}")
    return values, problems


def _value_of(given: _Given) -> Any:
    name, value, _, known, folder = given
    if name not in known:
        raise ValueError(f"is not an option{_hint(name, known)}")
    if isinstance(value, str) and name in _COLLECTIONS:
        value = _collection(value)
    if name == "stores":
        return _stores(value if isinstance(value, list | tuple) else [value], folder)
    if isinstance(value, os.PathLike) and name in ("config", "key", "url"):
        return _path(os.fspath(value), folder)
    if found := _UNEXPANDED.search(repr(value)):
        shown = found[0][:2] + found[1] + found[0][-1] if found[1] else "a variable"
        raise ValueError(f"has {shown}, which was not expanded: define it before it is used")
    value = converted(name, known[name], value)
    if name == "operators" or (name == "peers" and isinstance(value, dict)):
        return _public_keys(value, folder)
    try:  # once it has been joined to a folder, a mistyped URL would be a good path
        is_path = name in ("config", "key") or (name == "url" and is_directory(value))
    except ValueError as error:
        raise ValueError(f"is wrong: {error}") from None
    return _path(value, folder) if is_path else value


def _public_keys(keys: Any, folder: Path | None) -> Any:
    """Resolve the paths in `keys`, each of which is a public key or the path of a file of keys."""
    if isinstance(keys, dict):
        return {peer: _public_keys(each, folder) for peer, each in keys.items()}
    if isinstance(keys, list):
        return [_public_keys(each, folder) for each in keys]
    return keys if keys.lstrip().startswith("akv-public-") else str(_path(keys, folder))


def _path(path: str, folder: Path | None) -> Path:
    if not path or "akv-secret-" in path:
        raise ValueError("has a secret key in place of a path" if path else "has an empty path")
    return (folder or Path()) / os.path.expanduser(path)


def _collection(text: str) -> Any:
    """Parse a list or a mapping that was given as text: either JSON, or a list with commas."""
    if _JSON.match(text := text.strip()):
        try:
            return msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"must be JSON, or a list with commas: {error}") from None
    parts = [_unquoted(part) for part in re.split("[,\n]", text)]
    if len(parts) > 1 and ("?" in text or "@" in text):
        raise ValueError("has a comma or a newline that may be part of a URL: write it as JSON")
    if any(re.search(r"""^["'#]|["']$|\s#""", part) for part in parts):
        raise ValueError("has a stray quote or a comment: remove it, or write the list as JSON")
    return list(filter(None, parts))


def _stores(given: Collection[object], folder: Path | None) -> list[StoreSettings]:
    stores, problems = [], list[str]()
    for store in given:
        if not isinstance(store, StoreSettings):
            table = {"url": ""} | dict(store) if isinstance(store, Mapping) else {"url": store}
            values, wrong = _read(
                [_Given(n, v, f"has a store whose {n!r}", _STORE, folder) for n, v in table.items()]
            )
            if wrong:
                problems += wrong
                continue
            store = StoreSettings(**values)
        problems += [f"is wrong: {problem}" for problem in problems_with_store(store)]
        stores.append(store)
    if problems:
        raise ValueError(", and ".join(problems))
    return stores


def _hint(name: object, known: Collection[str]) -> str:
    typed = str(name).lower().replace("-", "_")
    guesses = [
        *difflib.get_close_matches(typed, known, 1, 0.8),
        _MEANT.get(typed),
        *typed.split("_"),
        *difflib.get_close_matches(typed, known, 1),
    ]
    meant = next((each for each in guesses if each in known), None)
    return f": did you mean {meant!r}?" if meant else f": those are {', '.join(sorted(known))}"
