"""Wrapping vLLM's methods, for the events of which it tells a connector nothing."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import akv


@contextmanager
def on_each_call(
    owner: Any, name: str, listener: Callable[..., object], *, after: bool = False
) -> Iterator[None]:
    """Call `listener` with the arguments of each call to a method of a class or of an object.

    It runs before the method, or `after` the method has returned.

    Raises:
        ConfigError: There is no such method, so akv would miss what it does.
    """
    if (method := getattr(owner, name, None)) is None:
        raise akv.ConfigError(f"akv cannot follow this vLLM: {owner!r} has no {name}")
    listening = True

    @functools.wraps(method)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if listening and not after:
            listener(*arguments, **options)
        result = method(*arguments, **options)
        if listening and after:
            listener(*arguments, **options)
        return result

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        listening = False
        if getattr(owner, name) is wrapper:  # or else another wrapper calls this one
            setattr(owner, name, method)
