"""Making S3's requests so that they are retried, end in time, and fail only with `OSError`."""

import asyncio
import itertools
import logging
import math
import random
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from obstore.exceptions import NotFoundError
from obstore.store import MemoryStore, S3Store

from akv.backends.shortages import shortage_of
from akv_stores.limiter import CallLimiter
from akv_stores.s3.bucket import BucketSettings
from akv_stores.s3.login import BucketLogin
from akv_stores.shortages import failure, shortage_as_os_error

T = TypeVar("T")

_ERRNO = re.compile(r"\bOs \{\s*code: ([0-9]+)")  # as Rust prints one
_STATUS = re.compile(r"status code: ([0-9]{3})")
_CODE = re.compile(r"(?:<Code>|\(code: )(\w+)")  # of a request, or of one key in a deletion
_BUSY = 429, 500, 502, 503, 504, "SlowDown", "InternalError", "RequestTimeout"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_RETRYING = 0.6  # the part of the timeout in which to retry; the rest is for the last attempt
_WARN_EVERY = 10.0

_log = logging.getLogger("akv")


class S3Error(OSError):
    """A request failed. `status` is HTTP's and `code` is S3's, where the answer had them."""

    status: int | None = None
    code: str | None = None


class S3Requests:
    """The requests of one call, which share its time for retries."""

    def __init__(self, bucket: S3Store, settings: BucketSettings) -> None:
        self._bucket, self._settings = bucket, settings
        self._retry_until = asyncio.get_running_loop().time() + _RETRYING * settings.timeout

    async def send(self, request: Callable[[S3Store], Awaitable[T]]) -> T:
        """Make a request, and retry it with back-off while the server is busy.

        Any other failure with no answer is retried once, as an idle connection may have closed.
        A call that has been queued beyond its time still gets two retries for each request.
        """
        loop, pause = asyncio.get_running_loop(), min(_FIRST_PAUSE, self._settings.timeout / 20)
        for retries in itertools.count():
            try:
                return await request(self._bucket)
            except Exception as raw:
                error = self._translate(raw)
            wait = pause * random.uniform(0.5, 1)
            if error.status in _BUSY or error.code in _BUSY:
                again = retries < 2 or loop.time() + wait < self._retry_until
            else:
                again = not retries and not error.status and not error.errno
            if not again:
                break
            await asyncio.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise error

    def _translate(self, raw: Exception) -> S3Error:
        text, message = str(raw), f"S3 failed: {self._settings.reason(raw) or repr(raw)}"
        cause = OSError(int(found[1]), "") if (found := _ERRNO.search(text)) else raw
        error = S3Error(number, message) if (number := shortage_of(cause)) else S3Error(message)
        if isinstance(raw, FileNotFoundError | NotFoundError):
            error.status = 404
        elif status := _STATUS.search(text):
            error.status = int(status[1])
        error.code = code[1] if (code := _CODE.search(text)) else None
        return error


class S3Client:
    def __init__(self, settings: BucketSettings) -> None:
        self._settings, self._login = settings, BucketLogin(settings)
        self._warned = -math.inf

    async def start(self) -> None:
        """Start obstore's threads with a request that goes nowhere, and get the credentials.

        If its threads cannot start at the first attempt, obstore fails for the life of the process.

        Raises:
            ValueError: The profile is missing or malformed.
        """
        try:
            with shortage_as_os_error():
                await self.limiter(1).each(1, lambda _: MemoryStore().put_async("start", b""))
        except BaseExceptionGroup as failures:
            if not isinstance(first := failures.exceptions[0], TimeoutError):
                raise self._failure(first) from None
        with suppress(OSError), shortage_as_os_error():
            async with asyncio.timeout(self._settings.timeout / 2):
                await self._login.bucket()

    def limiter(self, requests: int) -> CallLimiter:
        return CallLimiter(requests, self._settings.timeout)

    async def each(
        self,
        limiter: CallLimiter,
        count: int,
        work: Callable[[S3Requests, int], Awaitable[T]],
        *,
        or_none: bool = False,
    ) -> list[T | None]:
        """Run `work` for `count` keys under `limiter`. One that fails does not stop the others.

        Its error is raised when they have ended. With `or_none` it is logged instead, and the key's
        result is `None`, unless every key has failed.
        """
        if not count:
            return []
        try:
            with shortage_as_os_error():
                requests = S3Requests(await self._bucket(), self._settings)
                results = await limiter.each(count, lambda index: work(requests, index))
        except BaseExceptionGroup as failures:
            raise self._failure(failures.exceptions[0]) from None
        if errors := [each for each in results if isinstance(each, OSError)]:
            if not or_none or len(errors) == count:
                raise errors[0]
            if (now := asyncio.get_running_loop().time()) > self._warned + _WARN_EVERY:
                self._warned = now
                _log.warning("%d of %d keys count as misses. %s", len(errors), count, errors[0])
        return [None if isinstance(each, OSError) else each for each in results]

    def close(self) -> None:
        self._login.close()

    async def _bucket(self) -> S3Store:
        timeout = self._settings.timeout / 2  # so that the runtime's log has our reason
        try:
            async with asyncio.timeout(timeout):
                return await self._login.bucket()
        except TimeoutError:
            raise TimeoutError(
                f"the profile in ~/.aws gave no credentials within {timeout:g} s"
            ) from None
        except (OSError, ValueError) as error:
            raise failure(self._settings.reason(error), error) from None

    def _failure(self, error: BaseException) -> OSError:
        if isinstance(error, TimeoutError):
            return TimeoutError(f"S3 did not answer within {self._settings.timeout:g} s")
        if isinstance(error, S3Error):
            return error
        return failure(f"S3 failed: {self._settings.reason(error) or repr(error)}", error)
