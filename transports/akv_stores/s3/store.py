"""The S3 store's calls. obstore gets only copies of buffers, as its threads may outlast a call."""

import re
from collections.abc import Sequence
from contextlib import suppress

from obstore.exceptions import GenericError, NotFoundError

from akv.backends import Region
from akv_stores.s3.client import S3Client

_MISSING = FileNotFoundError, NotFoundError
_TRANSFERS = 32  # at once, in each direction
_LISTED = 1000  # in one answer, which is S3's limit
_NAME = re.compile(r"[0-9a-f]{66}")
_DELETES = 1000  # in one request, which is S3's limit


class S3Store:
    memory = ("cpu",)
    batch = 128

    def __init__(self, client: S3Client) -> None:
        self._client = client
        self._lookups = client.limiter(self.batch)
        self._reads, self._writes = client.limiter(_TRANSFERS), client.limiter(_TRANSFERS)

    async def start(self, regions: list[Region]) -> None:
        with suppress(TimeoutError):
            await self._client.start()

    async def has(self, names: Sequence[str]) -> list[bool]:
        sizes = await self._client.each(self._lookups, len(names), lambda i: self._size(names[i]))
        return [size is not None for size in sizes]

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        return await self._client.each(
            self._reads, len(names), lambda i: self._read(names[i], buffers[i])
        )

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        # A multipart upload is never used: a killed writer's parts would stay, unseen and paid for.
        await self._client.each(
            self._writes,
            len(names),
            lambda i: self._client.bucket.put_async(
                names[i], bytes(buffers[i]), use_multipart=False
            ),
        )

    async def touch(self, names: Sequence[str]) -> None:
        pass

    async def delete(self, names: Sequence[str]) -> None:
        parts = [list(names[start : start + _DELETES]) for start in range(0, len(names), _DELETES)]
        await self._client.each(
            self._writes, len(parts), lambda i: self._client.bucket.delete_async(parts[i])
        )

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        """The cursor is the last key that was listed, since S3 lists keys in order."""
        after = cursor.decode() if cursor else None
        try:
            [objects] = await self._client.each(
                self._lookups,
                1,
                lambda _: anext(self._client.bucket.list(offset=after, chunk_size=_LISTED), []),
            )
        except OSError as error:
            if "403 Forbidden" not in str(error):
                raise
            raise PermissionError(f"listing needs the permission s3:ListBucket. {error}") from None
        batch = [(each["path"], each["size"]) for each in objects if _NAME.fullmatch(each["path"])]
        return batch, objects[-1]["path"].encode() if len(objects) >= _LISTED else None

    async def close(self) -> None:
        self._client.close()

    async def _size(self, name: str) -> int | None:
        try:
            return (await self._client.bucket.head_async(name))["size"]
        except _MISSING:
            return None

    async def _read(self, name: str, buffer: memoryview) -> int | None:
        if not buffer:
            return await self._size(name)
        try:
            result = await self._client.bucket.get_async(name, options={"range": (0, len(buffer))})
        except _MISSING:
            return None
        except GenericError as error:
            # No range lies within an empty value.
            if "range" in str(error).lower() and not (size := await self._size(name)):
                return size
            raise
        size, value = result.meta["size"], memoryview(await result.bytes_async())
        if len(value) != min(size, len(buffer)):
            raise OSError(f"the server sent {len(value)} bytes of a value of {size}")
        buffer[: len(value)] = value
        return size
