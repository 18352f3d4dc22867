"""The store contract, one test for each promise."""

import asyncio
import os
import signal
from typing import ClassVar

import pytest

from akv.backends import StoreSpec
from akv.conformance.leaks import held
from akv.conformance.lending import LARGE, StoreDriver, flooding, lend, new_names


@pytest.mark.asyncio
class StoreSuite:
    """Subclass this under a name that starts with `Test`, and give it a fixture called `spec`.

    That returns a `StoreSpec` for a place with room for 64 MiB, which other processes can reach.

    Attributes:
        factory: As "module:name". By default it is the entry point for the URL's scheme.
        patience: Seconds after which a call has hung.
        quiet: Seconds to watch for something that must not happen.
        linger: Seconds for which a closed store's threads and descriptors may remain.
        scanned: How many values a scan is tried on. It should be more than one batch of `scan`.
    """

    factory: ClassVar[str | None] = None
    patience: ClassVar[float] = 60.0
    quiet: ClassVar[float] = 0.1
    linger: ClassVar[float] = 30.0
    scanned: ClassVar[int] = 1100

    async def test_values_of_any_size_come_back_as_written(self, spec: StoreSpec) -> None:
        values = [os.urandom(size) for size in (0, 1, 8192, 300_001, 5 * LARGE + 1)]
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write(names := new_names(len(values)), values)
            assert await lent.has(names) == [True] * len(names), "has() missed a value"
            for name, value in zip(names, values, strict=True):
                for spare in 0, 100:
                    found = await lent.read([name], len(value) + spare)
                    same = found == [(len(value), value)]
                    assert same, f"a value of {len(value)} bytes came back changed"

    async def test_answers_follow_the_order_of_the_names(self, spec: StoreSpec) -> None:
        async with lend(spec, self.factory, self.patience) as lent:
            names = new_names(min(lent.store.batch, 2000) + 3)
            values = {name: os.urandom(100 + i) for i, name in enumerate(names[1::41])}
            await lent.write(list(values), list(values.values()))
            names.append(names[1])
            same = await lent.has(names) == [name in values for name in names]
            assert same, "has() gave a wrong answer"
            same = await lent.holds(names[-100:], [values.get(name) for name in names[-100:]])
            assert same, "read() gave a wrong answer"

    async def test_every_digit_of_a_name_counts(self, spec: StoreSpec) -> None:
        [name] = new_names(1)
        others = [f"{name[:i]}{int(name[i], 16) ^ 1:x}{name[i + 1 :]}" for i in range(len(name))]
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write([name], [b"value"])
            assert not any(await lent.has(others)), "two names share a value"

    async def test_a_value_that_does_not_fit_gives_its_start(self, spec: StoreSpec) -> None:
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write(names := new_names(1), [value := os.urandom(50_000)])
            for room in 1, 1000, len(value) - 1:
                [found] = await lent.read(names, room)
                assert found is not None, "a value that does not fit was called missing"
                assert found[0] > room, "a value that does not fit seemed to fit"
                assert found[1] == value[:room], "the start of a value came back changed"

    async def test_a_write_replaces_the_whole_value(self, spec: StoreSpec) -> None:
        names = new_names(1)
        async with lend(spec, self.factory, self.patience) as lent:
            for size in 5000, 20, 9000:
                await lent.write(names, [value := os.urandom(size)])
                same = await lent.read(names, 10_000) == [(size, value)]
                assert same, "some of an earlier value remains"

    async def test_delete_removes_only_what_it_names(self, spec: StoreSpec) -> None:
        names = gone, kept, missing = new_names(3)
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write([gone, kept], [b"gone", b"kept"])
            await lent.within(lent.store.delete([missing, gone]))
            assert await lent.has(names) == [False, True, False], "delete() went wrong"
            assert await lent.holds(names, [None, b"kept", None]), "delete() went wrong"

    async def test_touch_changes_no_value_and_makes_none(self, spec: StoreSpec) -> None:
        names = new_names(2)
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write(names[1:], [b"value"])
            await lent.within(lent.store.touch(names))
            assert await lent.holds(names, [None, b"value"]), "touch() changed a value"

    async def test_a_scan_lists_every_value_while_others_are_deleted(self, spec: StoreSpec) -> None:
        sizes = {name: index % 50 for index, name in enumerate(new_names(self.scanned))}
        async with lend(spec, self.factory, self.patience) as lent:
            if not hasattr(lent.store, "scan"):
                pytest.skip("the store is not Listable")
            await lent.write(list(sizes), [bytes(size) for size in sizes.values()])
            listed: dict[str, int] = {}
            async for batch in lent.scan():
                ours = {name: size for name, size in batch if name in sizes}
                assert all(await lent.has(list(ours.keys() - listed))), "scan() removed a value"
                await lent.within(lent.store.delete(list(ours)))
                listed |= ours
            assert listed.keys() == sizes.keys(), "scan() missed a value"
            assert listed == sizes, "scan() gave a wrong size"
            left = [name async for batch in lent.scan() for name, _ in batch if name in sizes]
            assert not left, "scan() listed a value that had been deleted"

    async def test_calls_with_no_names_succeed(self, spec: StoreSpec) -> None:
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write([], [])
            await lent.within(lent.store.touch([]))
            await lent.within(lent.store.delete([]))
            assert await lent.within(lent.store.has([])) == []
            assert await lent.read([], 0) == []

    async def test_calls_overlap(self, spec: StoreSpec) -> None:
        async def use(lent: StoreDriver) -> bool:
            names, values = new_names(6), [os.urandom(20_000 + i) for i in range(6)]
            await lent.write(names, values)
            await lent.within(lent.store.touch(names))
            return all(await lent.has(names)) and await lent.holds(names, values)

        async with lend(spec, self.factory, self.patience) as lent:
            right = await asyncio.gather(*(use(lent) for _ in range(12)))
            assert all(right), "calls that overlapped went astray"

    async def test_a_call_that_has_ended_is_done_with_its_buffers(self, spec: StoreSpec) -> None:
        names, values = new_names(3), [os.urandom(LARGE) for _ in range(3)]
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write(names, values)
            await asyncio.sleep(self.quiet)
            same = await lent.holds(names, values)
            await asyncio.sleep(self.quiet)
            assert lent.is_untouched(), "a buffer changed after its call had ended"
            assert same, "a buffer was used after its call had ended"

    async def test_values_outlive_the_store_that_wrote_them(self, spec: StoreSpec) -> None:
        async with lend(spec, self.factory, self.patience) as lent:
            await lent.write(names := new_names(1), [b"value"])
        async with lend(spec, self.factory, self.patience) as lent:
            assert await lent.holds(names, [b"value"]), "another store cannot see the value"

    async def test_no_part_of_a_value_is_ever_seen(self, spec: StoreSpec) -> None:
        """Another process writes without a pause. It is frozen again and again, and then killed."""

        async def check(lent: StoreDriver) -> None:
            for found in await lent.read(names, LARGE):
                whole = found is None or found == (LARGE, (found[1][:1] or b"?") * LARGE)
                assert whole, "a reader saw a part of a value"

        names = new_names(2)
        async with lend(spec, self.factory, self.patience) as lent:
            async with flooding(spec, self.factory, names) as writer:
                for trial in range(12):
                    await check(lent)
                    await asyncio.sleep(trial / 2000)
                    writer.send_signal(signal.SIGSTOP)
                    await check(lent)
                    writer.send_signal(signal.SIGCONT)
                assert writer.poll() is None, "the writer failed: see its standard error"
            await check(lent)
            await lent.write(others := new_names(1), [b"value"])
            assert await lent.holds(others, [b"value"]), "a killed writer spoiled the store"

    async def test_no_thread_descriptor_or_task_is_left(self, spec: StoreSpec) -> None:
        async def use() -> None:
            async with lend(spec, self.factory, self.patience) as lent:
                await lent.write(names := new_names(2), [b"one", b"two"])
                await asyncio.gather(lent.has(names), lent.read(names, 3), lent.store.touch(names))

        await use()  # a client may start threads once for the whole process
        before, loop = held(), asyncio.get_running_loop()
        await use()
        deadline, pause = loop.time() + self.linger, 0.01
        while left := held() - before:
            assert loop.time() < deadline, f"these outlived the store: {sorted(left)}"
            await asyncio.sleep(pause := 2 * pause)
