"""The transport contract, one test for each promise."""

import asyncio
import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import anyio
import pytest

from akv.backends import Revokes
from akv.conformance.arena import CHANGED, LARGE, POISON, SMALL, Arena
from akv.conformance.child import GRANTS, Child
from akv.conformance.leaks import held
from akv.conformance.rig import Rig, Subject, succeeded


@pytest.mark.asyncio
class TransportSuite:
    """Subclass this under a name that starts with `Test`.

    Attributes:
        transport: The name of its entry point, or its factory as "module:name".
        options: Its options.
        host: The address of this machine on which both ends listen.
        patience: Seconds after which a call that must return has hung.
        quiet: Seconds to watch for something that must not happen.
    """

    transport: ClassVar[str]
    options: ClassVar[Mapping[str, str]] = {}
    host: ClassVar[str] = "127.0.0.1"
    patience: ClassVar[float] = 30.0
    quiet: ClassVar[float] = 0.2

    @pytest.fixture(scope="class")
    @classmethod
    def child(cls) -> Iterator[Child]:
        child = Child()
        yield child
        child.end()

    @property
    def _subject(self) -> Subject:
        return Subject(self.transport, dict(self.options), self.host, self.patience, self.quiet)

    async def test_scattered_ranges_land_and_nothing_else_changes(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            write = sender.arena.scattered(5000)  # several times IOV_MAX
            original, expected = sender.arena.bytes.copy(), sender.arena.after(write)
            await rig.write(await rig.link(sender, receiver), write)
            receiver.arena.check(expected, "the write did not land as it was asked to")
            sender.arena.check(original, "the write changed its source")

    async def test_what_opens_after_a_remap_serves_the_new_regions(self) -> None:
        async with Rig(self._subject) as rig:
            sides = sender, receiver = await rig.pair()
            earlier, write = await rig.link(sender, receiver), sender.arena.scattered(50)
            for side in sides:
                side.transport.remap([])
            await rig.link(sender, receiver)  # a probe needs no region
            for side in sides:
                side.replace(Arena(SMALL, source=side is sender))
            await rig.write(await rig.link(sender, receiver), write)
            receiver.arena.check(sender.arena.after(write), "a write missed the new regions")
            await rig.write(earlier, write)
            earlier.door.arena.check(earlier.source.after(write), "an open inlet lost its regions")

    async def test_done_means_visible(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair(LARGE)
            link, write = await rig.link(sender, receiver), sender.arena.whole()
            expected, last = sender.arena.after(write), write.destinations + write.lengths - 1
            for _ in range(4):
                receiver.arena.bytes.fill(POISON)
                await rig.write(link, write)
                # These come first, because a full comparison gives late bytes time to land.
                landed = POISON not in receiver.arena.bytes[last]
                assert landed, "done() returned before the last bytes were visible"
                receiver.arena.check(expected, "done() returned before every byte was visible")

    async def test_concurrent_writes_all_land(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            link, write = await rig.link(sender, receiver), sender.arena.scattered(600)
            await asyncio.gather(*(rig.spawn(rig.write(link, part)) for part in write.split(24)))
            receiver.arena.check(sender.arena.after(write), "concurrent writes went astray")

    async def test_the_probe_touches_no_region(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            original = sender.arena.bytes.copy()
            await rig.link(sender, receiver)
            receiver.arena.check(POISON, "the probe wrote to the receiver's memory")
            sender.arena.check(original, "the probe wrote to the sender's memory")

    async def test_done_can_be_cancelled_and_called_again(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair(LARGE)
            link, write = await rig.link(sender, receiver), sender.arena.whole()
            expected = sender.arena.after(write)
            link.allow(1, write)
            link.door.expect(1)
            handle = await rig.within("Connection.submit", link.submit(1, write))
            rig.spawn(handle.done())
            await asyncio.sleep(0)
            await rig.cancel_tasks()
            with anyio.CancelScope() as scope:
                scope.cancel()
                await handle.done()
            await rig.spawn(rig.within("done() after a cancellation", handle.done()))
            receiver.arena.check(expected, "done() returned early after a cancellation")

    async def test_inlets_and_outlets_work_side_by_side_and_close_alone(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            links = [await rig.link(sender, receiver) for _ in range(3)]
            write = sender.arena.scattered(50)
            parts = write.split(5)
            await asyncio.gather(*map(rig.spawn, map(rig.write, links, parts)))
            await rig.close_inlet(links[0].door)
            await rig.close_outlet(links[1].outlet)
            await rig.write(links[2], parts[3])
            await rig.write(await rig.link(sender, receiver), parts[4])
            receiver.arena.check(sender.arena.after(write), "a write went astray")

    async def test_several_connections_work_side_by_side(self) -> None:
        """They share an inlet and an outlet, if the transport says that they can."""
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            other_sender, other_receiver = await rig.pair()
            link = await rig.link(sender, receiver)
            door, outlet = link.door, link.outlet
            if not sender.transport.shared:
                door, outlet = await rig.inlet(receiver), await rig.outlet(sender)
            same_inlet = await rig.join(other_sender, await rig.outlet(other_sender), door)
            same_outlet = await rig.join(sender, outlet, await rig.inlet(other_receiver))
            links, parts = [link, same_inlet, same_outlet], sender.arena.scattered(50).split(5)
            await asyncio.gather(*map(rig.spawn, map(rig.write, links, parts)))
            link.connection.close()
            await rig.write(same_inlet, parts[3])
            await rig.write(same_outlet, parts[4])
            receiver.arena.check(sender.arena.after(*parts[:2], parts[3]), "two writers were mixed")
            other_receiver.arena.check(sender.arena.after(*parts[2::2]), "a write went astray")

    async def test_a_write_under_way_stops_when_its_inlet_closes(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair(LARGE)
            link, write = await rig.link(sender, receiver), sender.arena.whole()
            revokes = link.door.inlet.revokes
            link.allow(1, write)
            link.door.expect(1)
            rig.spawn(link.send(1, write))
            await rig.until("the write to start", lambda: _started(receiver.arena))
            await rig.close_inlet(link.door)
            if revokes is not Revokes.ANY_WRITER:
                await rig.cancel_tasks()
                await rig.close_outlet(link.outlet)
            receiver.arena.bytes.fill(POISON)
            await rig.settle()
            receiver.arena.check(POISON, f"bytes landed after Inlet.close, under {revokes}")

    @pytest.mark.parametrize("used", [False, True], ids=["only-probed", "used"])
    async def test_an_old_connection_reaches_no_closed_or_later_inlet(self, used: bool) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            link, write = await rig.link(sender, receiver), sender.arena.scattered(30)
            revokes = link.door.inlet.revokes
            if used:
                await rig.write(link, write)
            link.allow(grant := next(rig.grants), write)
            link.door.expect(1)
            await rig.close_inlet(link.door)
            receiver.arena.bytes.fill(POISON)
            later = await rig.link(sender, receiver)
            later.allow(grant, write)
            later.door.expect(1)
            late = rig.spawn(link.send(grant, write))
            await rig.settle()
            if revokes is not Revokes.ANY_WRITER:
                await rig.cancel_tasks()
                await rig.close_outlet(link.outlet)
                receiver.arena.bytes.fill(POISON)
                await rig.settle()
            receiver.arena.check(POISON, f"bytes landed after Inlet.close, under {revokes}")
            if revokes is Revokes.ANY_WRITER:
                assert not succeeded(late), "done() returned for a write that never landed"
            later.door.inlet.withdraw(grant)
            await rig.write(later, write)
            receiver.arena.check(sender.arena.after(write), "the later inlet does not work")

    async def test_the_source_is_not_read_after_its_outlet_closes(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair(LARGE)
            link = await rig.link(sender, receiver)
            for grant, write in enumerate(sender.arena.whole().split(3), 1):
                link.allow(grant, write)
                link.door.expect(1)
                rig.spawn(link.send(grant, write))
            await rig.until("a write to start", lambda: _started(receiver.arena))
            await rig.cancel_tasks()
            await rig.close_outlet(link.outlet)
            sender.arena.bytes.fill(CHANGED)
            await rig.settle()
            changed = int((receiver.arena.bytes == CHANGED).sum())
            assert changed == 0, "bytes were read from the source after Outlet.close"

    async def test_an_inlet_closes_while_its_writer_is_frozen(self, child: Child) -> None:
        async with Rig(self._subject) as rig, child.playing("writer", rig):
            receiver = await rig.side(LARGE, source=False)
            door, arena = await rig.inlet(receiver), receiver.arena
            revokes, spans = door.inlet.revokes, arena.whole().spans(arena.base)
            for grant in GRANTS:
                door.inlet.allow(grant, lambda: spans)
            door.expect(len(GRANTS))
            await child.ask("connect", [door.inlet.metadata, arena.base])
            await rig.until("the write to start", lambda: _started(arena))
            await child.freeze()
            await rig.close_inlet(door)
            arena.bytes.fill(POISON)
            child.thaw()
            await child.ask("go on writing, and then close its outlet")
            if revokes is not Revokes.ANY_WRITER:
                arena.bytes.fill(POISON)
            await rig.settle()
            arena.check(
                POISON, f"a thawed writer's bytes landed after Inlet.close, under {revokes}"
            )

    async def test_an_outlet_closes_while_its_receiver_is_frozen(self, child: Child) -> None:
        async with Rig(self._subject) as rig, child.playing("receiver", rig):
            sender = await rig.side(LARGE, source=True)
            outlet, arena = await rig.outlet(sender), sender.arena
            metadata, base = await child.ask("open an inlet")
            connection = await rig.connect(outlet, metadata)

            async def send() -> None:
                ranges = arena.whole().ranges(arena.base, base)
                await (await connection.submit(GRANTS[0], ranges)).done()

            await child.freeze()
            rig.spawn(send())
            await rig.settle()
            await rig.cancel_tasks()
            await rig.close_outlet(outlet)
            arena.bytes.fill(CHANGED)
            child.thaw()
            changed = await child.ask("count what has arrived")
            assert changed == 0, "bytes were read from the source after Outlet.close"

    async def test_connecting_to_a_closed_inlet_never_succeeds(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            door, outlet = await rig.inlet(receiver), await rig.outlet(sender)
            metadata = door.inlet.metadata
            await rig.close_inlet(door)
            (await rig.inlet(receiver)).expect(1)
            connecting = rig.spawn(outlet.connect(self.host, metadata))
            await asyncio.wait([connecting], timeout=2 * self.quiet)
            await rig.cancel_tasks()
            assert not succeeded(connecting), "a closed inlet's metadata still leads somewhere"

    async def test_an_idle_transport_uses_no_cpu(self) -> None:
        async with Rig(self._subject) as rig:
            sender, receiver = await rig.pair()
            await rig.write(await rig.link(sender, receiver), sender.arena.scattered(3))
            async with rig.limit("the process to go idle"):
                while True:
                    before = time.process_time()
                    await rig.settle()
                    if time.process_time() - before < self.quiet / 20:
                        break

    async def test_an_unknown_option_is_a_value_error(self) -> None:
        with pytest.raises(ValueError):  # noqa: PT011 (the wording is the transport's)
            replace(self._subject, options={**self.options, "no_such_option": "1"}).create()

    async def test_it_closes_without_a_start(self) -> None:
        await Rig(self._subject).within("Transport.close", self._subject.create().close())

    @pytest.mark.parametrize("ending", ["failed", "cancelled"])
    async def test_it_closes_after_a_start_that_did_not_finish(self, ending: str) -> None:
        async with Rig(self._subject) as rig:
            arena = Arena(SMALL, source=False)
            if ending == "failed":
                # No name is this long, so nothing is looked up or bound. A transport that listens
                # later, or not at all, starts and must close just the same.
                try:
                    transport = self._subject.create(host="x" * 300)
                except ValueError:
                    pytest.skip("this transport rejects a bad host before it starts")
                starting = rig.spawn(transport.start(arena.regions))
                await rig.within("Transport.start", asyncio.wait([starting]))
            else:
                transport = self._subject.create()
                rig.spawn(transport.start(arena.regions))
                await asyncio.sleep(0)
            await rig.cancel_tasks()
            await rig.within("Transport.close", transport.close())

    async def test_no_thread_descriptor_or_task_is_left(self) -> None:
        async with Rig(self._subject) as rig:
            # A library may keep what it makes on first use.
            await self._use_and_close(rig, turns=[])
            before = held()
            await self._use_and_close(rig, turns=[2, 6])
            with suppress(AssertionError):  # the one below names what is left
                await rig.until("everything to be released", lambda: held() <= before)
            left = sorted(held() - before)
            assert not left, "these outlived Transport.close"
            gc.collect()  # an exception that nobody retrieved is reported when it is collected

    async def _use_and_close(self, rig: Rig, turns: list[int]) -> None:
        """Leave links in every state, with connects cancelled after so many `turns` of the loop."""
        sender, receiver = await rig.pair()
        closed, left_open = await rig.link(sender, receiver), await rig.link(sender, receiver)
        for link in closed, left_open:
            await rig.write(link, sender.arena.scattered(3))
        closed.connection.close()
        await rig.close_outlet(closed.outlet)
        await rig.close_inlet(closed.door)
        for count in turns:
            door, outlet = await rig.inlet(receiver), await rig.outlet(sender)
            door.expect(1)
            rig.spawn(outlet.connect(self.host, door.inlet.metadata))
            for _ in range(count):
                await asyncio.sleep(0)
            await rig.cancel_tasks()
            await rig.close_outlet(outlet)
        await rig.close_transports()


def _started(arena: Arena) -> bool:
    return bool((arena.bytes[::4096] != POISON).any())
