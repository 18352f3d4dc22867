"""The S3 store's calls. obstore gets only copies of buffers, as its threads may outlast a call."""

import re
from collections.abc import Sequence
from functools import partial

from obstore.store import S3Store as Bucket

from akv.backends import Region
from akv_stores.s3.client import S3Client, S3Error, S3Requests
from akv_stores.s3.denials import DenialJudge

_TRANSFERS = 32  # at once, in each direction
_KEYS = 1000  # in one deletion or one listing, which is S3's limit
_NAME = re.compile(r"[0-9a-f]{66}")


class S3Store:
    memory = ("cpu",)
    batch = 128

    def __init__(self, client: S3Client) -> None:
        self._client, self._denials = client, DenialJudge()
        self._lookups = client.limiter(self.batch)
        self._reads, self._writes = client.limiter(_TRANSFERS), client.limiter(_TRANSFERS)

    async def start(self, regions: list[Region]) -> None:
        await self._client.start()

    async def has(self, names: Sequence[str]) -> list[bool]:
        sizes = await self._client.each(
            self._lookups, len(names), lambda via, i: self._size(via, names[i]), or_none=True
        )
        return [size is not None for size in sizes]

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        async def get(requests: S3Requests, index: int) -> int | None:
            return await self._read(requests, names[index], buffers[index])

        return await self._client.each(self._reads, len(names), get, or_none=True)

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        async def put(requests: S3Requests, index: int) -> None:
            name, value = names[index], bytes(buffers[index])
            # The parts of a killed writer's multipart upload would stay, unseen and paid for.
            await requests.send(lambda bucket: bucket.put_async(name, value, use_multipart=False))
            if not index:
                await self._denials.require_readable(requests, name)

        await self._client.each(self._writes, len(names), put)

    async def touch(self, names: Sequence[str]) -> None:
        pass

    async def delete(self, names: Sequence[str]) -> None:
        parts = [list(names[start : start + _KEYS]) for start in range(0, len(names), _KEYS)]
        await self._client.each(
            self._writes,
            len(parts),
            lambda via, i: via.send(lambda bucket: bucket.delete_async(parts[i])),
        )

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        """The cursor is the last key that was listed, since S3 lists keys in order."""

        async def listed(bucket: Bucket) -> list[tuple[str, int]]:
            stream = bucket.list(offset=cursor.decode() if cursor else None, chunk_size=_KEYS)
            return [(each["path"], each["size"]) for each in await anext(stream, [])]

        try:
            [keys] = await self._client.each(self._lookups, 1, lambda via, _: via.send(listed))
        except S3Error as error:
            if error.code != "AccessDenied":
                raise
            raise PermissionError(f"listing needs the permission s3:ListBucket. {error}") from None
        assert keys is not None
        batch = [(name, size) for name, size in keys if _NAME.fullmatch(name)]
        return batch, keys[-1][0].encode() if len(keys) >= _KEYS else None

    async def close(self) -> None:
        self._client.close()

    async def _size(self, requests: S3Requests, name: str) -> int | None:
        try:
            size = (await requests.send(lambda bucket: bucket.head_async(name)))["size"]
        except S3Error as error:
            await self._denials.require_miss(requests, error)
            return None
        self._denials.note_read()
        return size

    async def _read(self, requests: S3Requests, name: str, buffer: memoryview) -> int | None:
        if not buffer:
            return await self._size(requests, name)
        get = partial(_get, name, len(buffer))
        try:
            size, value = await requests.send(get)
        except S3Error as error:
            if error.status == 404:
                return None
            # No range lies within an empty value. And a key whose size can be read is not missing
            # when it is denied, as it is without the right to decrypt it.
            no_range = error.status in (416, None) and "range" in str(error).lower()
            if not no_range and error.code != "AccessDenied":
                raise
            if not (found := await self._size(requests, name)):
                return found
            size, value = await requests.send(get)  # it may have been written only just now
        if len(value) != min(size, len(buffer)):
            raise OSError(f"the server sent {len(value)} bytes of a value of {size}")
        buffer[: len(value)] = value
        self._denials.note_read()
        return size


async def _get(name: str, room: int, bucket: Bucket) -> tuple[int, memoryview]:
    result = await bucket.get_async(name, options={"range": (0, room)})
    return result.meta["size"], memoryview(await result.bytes_async())
