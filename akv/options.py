"""A runtime's options, from a TOML file, `AKV_*` variables and arguments."""

import difflib
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from akv.backends.quantities import parse_size
from akv.errors import ConfigError
from akv.settings import Settings, StoreSettings, misfit_of, problems_with, problems_with_store

_LONGEST_FILE = 1 << 20
_PREFIX = "AKV_"
_LISTS = "peers", "operators", "stores"
_SETTINGS = {each.name: each.type for each in fields(Settings)}
_STORE = {each.name: each.type for each in fields(StoreSettings)}
_OPTIONS: dict[str, Any] = _SETTINGS | {
    **dict.fromkeys(["listen", "advertise", "transport"], str),
    "key": os.PathLike,
    "insecure": bool,
    "peers": list[str] | dict[str, str],
    "operators": list[str],
    "transport_options": dict[str, str],
    "stores": list,
}
_IN_BYTES = {"stage_below"} | {name for name in _SETTINGS | _STORE if name.endswith("_bytes")}


class _Given(NamedTuple):
    name: str
    value: Any
    origin: str  # how a message calls it
    folder: Path | None = None  # that its paths are relative to


def load_options(path: str | os.PathLike[str] | None = None, /, **arguments: Any) -> dict[str, Any]:
    """Return keyword arguments for `Runtime`. Arguments override variables, and those the file.

    The names are those of `Runtime`'s options and of the fields of `Settings`, side by side.
    `staging_bytes` is also the variable `AKV_STAGING_BYTES`, and sizes may be such as `"64MiB"`.

    Args:
        path: A TOML file. The default is the one that `AKV_CONFIG` names, if any.

    Raises:
        ConfigError: With every problem, and where each comes from.
    """
    problems, values = list[str](), dict[str, Any]()
    path = os.environ.get(f"{_PREFIX}CONFIG") or None if path is None else path
    given = [
        *(() if path is None else _from_file(Path(os.path.expanduser(path)))),
        *_from_variables(),
        *(
            _Given(name, v, f"the argument {name}")
            for name, v in arguments.items()
            if v is not None
        ),
    ]
    for each in given:
        try:
            value = _converted(each, _OPTIONS)
            if each.name in _SETTINGS and (
                misfit := misfit_of(each.name, _SETTINGS[each.name], value)
            ):
                raise ValueError(misfit)
            values[each.name] = value
        except ValueError as error:
            problems.append(f"{each.origin} {error}")
    settings = Settings(**{name: values.pop(name) for name in _SETTINGS if name in values})
    if problems := problems + problems_with(settings):
        raise ConfigError("; ".join(problems))
    return values | {"settings": settings}


def _from_file(path: Path) -> Iterator[_Given]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_LONGEST_FILE + 1)) > _LONGEST_FILE:
                raise ValueError(f"it is longer than {_LONGEST_FILE} characters")
        table = tomllib.loads(text)
    except UnicodeError:
        raise ConfigError(f"{str(path)!r} is not UTF-8 text: save it as that") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {str(path)!r} as TOML: {error}") from None
    for name, value in table.items():
        yield _Given(name, value, f"{name!r} in {str(path)!r}", path.absolute().parent)


def _from_variables() -> Iterator[_Given]:
    """Others use the prefix too, as Kubernetes does for a service named akv. Near misses count."""
    for variable, text in os.environ.items():
        if not variable.startswith(_PREFIX):
            continue
        name = variable.removeprefix(_PREFIX).lower()
        near = (
            difflib.get_close_matches(name, [*_OPTIONS, "config"], 1, 0.8)
            if name != "config"
            else []
        )
        if near and text.strip():
            yield _Given(name, text.strip(), f"the variable {variable}")


def _converted(given: _Given, known: Mapping[str, Any]) -> Any:
    name, value, _, folder = given
    if name not in known:
        raise ValueError(f"is not an option{_hint(name, known)}")
    if isinstance(value, str) and name in (*_LISTS, "transport_options"):
        value = _collection(value)
    if isinstance(value, str) and name in _IN_BYTES:
        return parse_size(value)
    if name == "stores":
        return [
            _store(each, folder) for each in (value if isinstance(value, list | tuple) else [value])
        ]
    if name in ("key", "url"):
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"must be a string, not a {type(value).__name__}")
        is_path = value and ":" not in str(value) and not str(value).startswith("akv-secret-")
        return (folder or Path()) / os.path.expanduser(value) if is_path else value
    if name in ("options", "transport_options") and isinstance(value, Mapping):
        value = {key: str(v) if type(v) in (int, float) else v for key, v in value.items()}
    try:
        return msgspec.convert(value, known[name], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"is wrong: {error}") from None


def _collection(text: str) -> Any:
    if not text.startswith(("[", "{")):
        if "," in text and ("?" in text or "@" in text):
            raise ValueError("has a comma that may be part of a URL: write the list as JSON")
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"must be JSON, or a list with commas: {error}") from None


def _store(given: object, folder: Path | None) -> StoreSettings:
    if isinstance(given, StoreSettings):
        return given
    table = given if isinstance(given, Mapping) else {"url": given}
    problems, values = [] if "url" in table else ["has a store with no url"], {}
    for name, value in table.items():
        try:
            values[name] = _converted(_Given(name, value, "", folder), _STORE)
        except ValueError as error:
            problems.append(f"has a store whose {name!r} {error}")
    if not problems:
        found = problems_with_store(store := StoreSettings(**values))
        problems = [f"has a store where {problem}" for problem in found]
    if problems:
        raise ValueError(", and ".join(problems))
    return store


def _hint(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, 1)
    return f": did you mean {close[0]!r}?" if close else f": those are {', '.join(sorted(known))}"
