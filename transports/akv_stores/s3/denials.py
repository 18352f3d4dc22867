"""Telling a missing key from a refusal, where S3 answers 403 for both.

Without the permission `s3:ListBucket`, S3 does not say that a key is missing, and denies access to
it. An answer to `HEAD` has no body, so it looks the same for wrong credentials too.
"""

import asyncio
import logging
import math
import secrets

from akv_stores.s3.client import S3Error, S3Requests

_TRUSTED = 60.0  # seconds for which an answer about the permissions is believed
_WARN_EVERY = 600.0

_log = logging.getLogger("akv")


class DenialJudge:
    def __init__(self) -> None:
        self._asking = asyncio.Lock()
        self._asked = self._read = -math.inf  # when the bucket was last asked, and a key last read
        self._verdict: S3Error | None = None  # the answer for a key that does not exist
        self._warn_at: float | None = None

    def note_read(self) -> None:
        self._read = _now()
        self._warn_at = self._read + _WARN_EVERY

    async def require_miss(self, requests: S3Requests, error: S3Error) -> None:
        """Return if `error` is how the bucket answers for a missing key, and otherwise raise."""
        if error.status == 404:
            return
        if error.status != 403 or error.code not in (None, "AccessDenied"):
            raise error
        began = _now()
        async with self._asking:
            if self._asked < began - (_TRUSTED if self._denies_missing() else 0):
                self._verdict = await _answer_for_missing(requests)
                self._asked = _now()
        if self._verdict is None or self._verdict.status == 404:
            raise error
        if not self._denies_missing():
            raise self._verdict.with_traceback(None)  # its body names the cause
        self._warn_if_nothing_is_read()

    async def require_readable(self, requests: S3Requests, name: str) -> None:
        """Check a key that has just been written, unless some key has been read of late."""
        if _now() > self._read + _TRUSTED:
            try:
                await requests.send(lambda bucket: bucket.head_async(name))
            except S3Error as error:
                if error.status == 403:
                    raise PermissionError(
                        f"a value was written, and reading it needs s3:GetObject. {error}"
                    ) from None
            else:
                self.note_read()

    def _denies_missing(self) -> bool:
        return self._verdict is not None and self._verdict.code == "AccessDenied"

    def _warn_if_nothing_is_read(self) -> None:
        """A worker that only fetches knows no key that exists, so it cannot be sure."""
        if self._warn_at is None:
            self._warn_at = _now() + _TRUSTED
        if _now() >= self._warn_at:
            self._warn_at = _now() + _WARN_EVERY
            _log.warning(
                "S3 has denied every read for some time. Either it has none of those entries, or "
                "the login lacks s3:GetObject. With s3:ListBucket, akv can tell which."
            )


async def _answer_for_missing(requests: S3Requests) -> S3Error | None:
    try:
        await requests.send(lambda bucket: bucket.get_async(secrets.token_hex(33)))
    except S3Error as error:
        return error
    return None


def _now() -> float:
    return asyncio.get_running_loop().time()
