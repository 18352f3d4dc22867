"""Keeping obstore's client supplied with a profile's current credentials, off the loop."""

import asyncio
import math
import threading
from contextlib import suppress

from obstore.store import S3Store

from akv.backends import defer_to_loop
from akv_stores.s3.bucket import BucketSettings
from akv_stores.s3.profiles import AwsProfile, ProfileReader

_MAX_AGE = 60.0  # seconds after which a call has the profile read again, without waiting for that
_REST = 1.0  # seconds after a failure to read it
_LONGEST_READ = 60.0  # seconds after which another read starts beside one that has not ended
_MOST_READS = 8


class BucketLogin:
    """Reads on daemon threads, because a `credential_process` may never end."""

    def __init__(self, settings: BucketSettings) -> None:
        self._settings = settings
        self._reader = ProfileReader(settings.profile, settings.region, settings.timeout)
        self._profile, self._profile_read = AwsProfile(), False
        self._bucket: S3Store | None = settings.build(self._profile)  # this checks the options
        self._reading: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._reads, self._read_at = 0, -math.inf  # those that run, and the last start or end

    async def bucket(self) -> S3Store:
        """Return the client. This waits only while it has no credentials that are still good.

        Raises:
            ValueError: The profile is missing or malformed.
            OSError: There are no credentials at the moment.
        """
        if not self._settings.own_login:
            loop, usable = asyncio.get_running_loop(), self._usable()
            pause = _LONGEST_READ if self._reading else _MAX_AGE if usable else _REST
            if self._reads < _MOST_READS and loop.time() > self._read_at + pause:
                reading = self._reading or loop.create_future()
                threading.Thread(
                    target=self._read, args=(loop,), name="akv-s3-login", daemon=True
                ).start()
                self._reading, self._reads, self._read_at = reading, self._reads + 1, loop.time()
            if not usable:
                if self._reading:
                    await asyncio.shield(self._reading)
                if self._error:
                    raise self._error.with_traceback(None)
        assert self._bucket is not None
        return self._bucket

    def close(self) -> None:
        self._bucket = None  # obstore closes its connections when it is freed

    def _usable(self) -> bool:
        return self._profile_read and not self._reader.expires_soon()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        defer_to_loop()
        outcome: S3Store | Exception | None = None
        try:
            self._settings.require_login(profile := self._reader.read())
            if profile != self._profile:
                outcome, self._profile = self._settings.build(profile), profile
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish, outcome)

    def _finish(self, outcome: S3Store | Exception | None) -> None:
        self._reads -= 1
        if self._reading:
            self._reading.set_result(None)
        self._reading, self._read_at = None, asyncio.get_running_loop().time()
        self._error = outcome if isinstance(outcome, Exception) else None
        self._profile_read |= self._error is None
        if isinstance(outcome, S3Store) and self._bucket is not None:
            self._bucket = outcome
