"""obstore, set up to give up in time and to fail only with `OSError`."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from obstore.exceptions import BaseError, UnknownConfigurationKeyError
from obstore.store import MemoryStore, S3Store

from akv_stores.limiter import CallLimiter
from akv_stores.shortages import failure, shortage_as_os_error

T = TypeVar("T")

_HTTP_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "http1_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "root_certificate",
    "user_agent",
)
_SECRET = re.compile(r"secret|token$|key_base64|proxy_url", re.IGNORECASE)
_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?", re.ASCII
)
_ERRNO = re.compile(r"\bOs \{\s*code: ([0-9]+)")  # as Rust prints one
_PAUSE = timedelta(milliseconds=50)


def _endpoint(settings: Mapping[str, str]) -> str | None:
    names = "endpoint_url_s3", "endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url"
    return next(filter(None, map(settings.get, names)), None)


class S3Client:
    """An obstore client for one bucket and prefix."""

    def __init__(self, bucket: str, prefix: str, options: Mapping[str, str], timeout: float):
        self._timeout = timeout
        variables = {name: text for name, text in os.environ.items() if name.startswith("AWS_")}
        given = [*variables.items(), *options.items()]
        self._secrets = [text for name, text in given if text and _SECRET.search(name)]
        config: Any = {name: text for name, text in options.items() if name not in _HTTP_OPTIONS}
        # Given any HTTP option, obstore no longer reads the variables for the others.
        every = {name[4:].lower(): text for name, text in variables.items()} | dict(options)
        http: Any = {name: text for name, text in every.items() if name in _HTTP_OPTIONS}
        if endpoint := _endpoint(options) or _endpoint(every):
            if not _ENDPOINT.fullmatch(endpoint):
                raise ValueError(
                    "endpoint must be a URL with no login, such as https://host:port "
                    "or https://[IPv6 address]:port"
                )
            config["aws_endpoint_url_s3"] = endpoint  # or that variable would outrank an option
            if endpoint.startswith("http:"):
                http.setdefault("allow_http", "true")
        try:
            self.bucket = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                # This is later than our own deadline, so that ours is the one that is reported.
                client_options=http | {"timeout": timedelta(seconds=timeout + 5)},
                # Retry once, for an idle connection that has closed or a brief 503. The default is
                # ten times.
                retry_config={
                    "max_retries": 1,
                    "retry_timeout": timedelta(seconds=timeout),
                    "backoff": {"init_backoff": _PAUSE, "max_backoff": 2 * _PAUSE, "base": 2},
                },
            )
        except UnknownConfigurationKeyError as error:
            raise ValueError(f"the store has no such option: {self._reason(error)}") from None
        except (BaseError, ValueError, TypeError) as error:
            raise ValueError(
                f"the store's URL or options are wrong: {self._reason(error)}"
            ) from None

    async def start(self) -> None:
        """Have obstore start its threads now, with a request that goes nowhere.

        If they cannot start at the first attempt, obstore fails for the life of the process.
        """
        await self.each(self.limiter(1), 1, lambda _: MemoryStore().put_async("start", b""))

    def limiter(self, requests: int) -> CallLimiter:
        return CallLimiter(requests, self._timeout)

    async def each(
        self, limiter: CallLimiter, count: int, request: Callable[[int], Awaitable[T]]
    ) -> list[T]:
        """Make `count` requests under `limiter`. The first failure cancels the others."""
        try:
            with shortage_as_os_error():
                return await limiter.each(count, request)
        except BaseExceptionGroup as failures:
            if isinstance(first := failures.exceptions[0], TimeoutError):
                raise TimeoutError(f"S3 did not answer within {self._timeout:g} s") from None
            found = _ERRNO.search(str(first))
            cause = OSError(int(found[1]), "") if found else first
            raise failure(f"S3 failed: {self._reason(first) or repr(first)}", cause) from None

    def close(self) -> None:
        del self.bucket  # obstore closes its connections when it is freed

    def _reason(self, error: BaseException) -> str:
        reason = str(error).partition("\n\nDebug source")[0]
        for secret in self._secrets:  # a server's complaint may quote one
            reason = reason.replace(secret, "***")
        return " ".join(reason.split())[:500]
