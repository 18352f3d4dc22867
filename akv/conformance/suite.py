"""The transport contract, one test for each promise."""

import gc
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import pytest

from akv.backends import Revocation
from akv.conformance.arena import CHANGED, LARGE, POISON, SMALL, Arena, placed
from akv.conformance.child import EVERYTHING, PeerProcess
from akv.conformance.ends import connected_pair
from akv.conformance.leaks import held
from akv.conformance.rig import PROBE, Rig, TransportUnderTest


class TransportSuite:
    """Subclass this under a name that starts with `Test`. Each test runs on each path.

    Attributes:
        transport: The name of its entry point, or its factory as "module:name".
        options: Its options.
        host: The address of this machine that connections use, or `None` for Unix sockets.
        patience: Seconds after which a call that must return has hung.
        quiet: Seconds to watch for something that must not happen.
    """

    transport: ClassVar[str]
    options: ClassVar[Mapping[str, str]] = {}
    host: ClassVar[str | None] = "127.0.0.1"
    patience: ClassVar[float] = 30.0
    quiet: ClassVar[float] = 0.2

    @property
    def subject(self) -> TransportUnderTest:
        return TransportUnderTest(
            self.transport, dict(self.options), self.host, self.patience, self.quiet
        )

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "rig" in metafunc.fixturenames:
            names = [path.name for path in self.subject.create().paths]
            metafunc.parametrize("rig", names, indirect=True)

    @pytest.fixture
    def rig(self, request: pytest.FixtureRequest) -> Iterator[Rig]:
        with Rig(self.subject, request.param) as rig:
            yield rig

    @pytest.fixture(scope="class")
    @classmethod
    def child(cls) -> Iterator[PeerProcess]:
        child = PeerProcess()
        yield child
        child.end()

    def test_scattered_blocks_land_and_nothing_else_changes(self, rig: Rig) -> None:
        link = rig.link()
        source = link.outlet.arena
        write, original = source.scattered(600), source.bytes.copy()  # several times IOV_MAX
        rig.write(link, write)
        link.inlet.arena.check(source.after(write), "the write did not land as it was asked to")
        source.check(original, "the write changed its source")

    def test_the_probe_needs_no_region_and_touches_none(self, rig: Rig) -> None:
        link = rig.link()
        source, destination = link.outlet.arena, link.inlet.arena
        rig.join(rig.outlet(source, registered=False), rig.inlet(destination, registered=False))
        destination.check(POISON, "the probe wrote to the receiver's memory")
        source.check(Arena(SMALL, source=True).bytes, "the probe wrote to the sender's memory")
        assert link.outlet.call("Writer.depth", lambda: link.sending.writer.depth) >= 1
        assert link.outlet.call("Writer.stage_below", lambda: link.sending.writer.stage_below) >= 0
        network = link.outlet.call("Writer.network", lambda: link.sending.writer.network)
        assert network.kind in ("rdma", "tcp", "local", "unknown")

    def test_a_write_that_is_done_needs_nothing_more_of_its_writer(self, rig: Rig) -> None:
        link = rig.link(LARGE)
        source, destination = link.outlet.arena, link.inlet.arena
        expected = source.after(write := source.whole())
        signal = rig.start(link, write)
        rig.until("the write to be done", lambda: link.sending.done == link.sending.started)
        if rig.path.revocation is not Revocation.AT_ONCE:
            # These come first, because a full comparison gives late bytes time to land.
            ends = write.destinations[0].starts() + LARGE - 1
            assert POISON not in destination.bytes[ends], "a write was done before it was visible"
            destination.check(expected, "a write was done before it was visible")
        source.bytes.fill(CHANGED)
        link.outlet.paused = True
        rig.until("the signal of a write that is done", lambda: signal in link.receiving.landed)
        destination.check(expected, "a write was done before its source had been read")

    def test_signals_follow_their_bytes_and_keep_their_order(self, rig: Rig) -> None:
        link = rig.link(LARGE)
        source, destination = link.outlet.arena, link.inlet.arena
        expected = source.after(source.whole())
        signals = [rig.start(link, source.whole())]
        rig.until("a signal", lambda: signals[0] in link.receiving.landed)
        destination.check(expected, "a signal came before its bytes")

        destination.bytes.fill(POISON)
        write = source.scattered(48)
        signals += [rig.start(link, part) for part in write.split(24)]
        rig.until("every signal", lambda: len(link.receiving.landed) > len(signals))
        assert link.receiving.landed == [PROBE, *signals], "signals came out of order"
        destination.check(source.after(write), "writes that were under way together went astray")

    def test_gateways_work_side_by_side_and_close_alone(self, rig: Rig) -> None:
        first = rig.link()
        links, source = [first, rig.link(beside=first), rig.link()], first.outlet.arena
        parts = source.scattered(10).split(5)
        for link, signal in zip(links, list(map(rig.start, links, parts)), strict=True):
            rig.finish(link, signal)
        rig.close(links[0].inlet)
        rig.close(links[1].outlet)
        rig.write(links[2], parts[3])
        rig.write(rig.link(beside=first), parts[4])
        first.inlet.arena.check(source.after(*parts[:2], parts[4]), "a write went astray")
        links[2].inlet.arena.check(source.after(*parts[2:4]), "a write missed later regions")

    def test_connections_work_side_by_side_and_close_alone(self, rig: Rig) -> None:
        """They share an inlet and an outlet, if the path says that they can."""
        first = rig.link()
        source, destination, other = first.outlet.arena, first.inlet.arena, rig.link().inlet.arena
        if rig.path.shared:
            links = [
                rig.join(first.outlet, first.inlet),
                rig.join(rig.outlet(source), first.inlet),
                rig.join(first.outlet, rig.inlet(other)),
            ]
        else:
            links = [rig.link(beside=first) for _ in range(2)]
            links.append(rig.join(rig.outlet(source), rig.inlet(other)))
        parts = source.scattered(14).split(7)
        started = list(map(rig.start, [*links, first], parts))
        for link, signal in zip([*links, first], started, strict=True):
            rig.finish(link, signal)
        rig.disconnect(first)
        for link, part in zip(links, parts[4:], strict=True):
            rig.write(link, part)
        destination.check(source.after(*parts[:2], *parts[3:6]), "two writers were mixed")
        other.check(source.after(parts[2], parts[6]), "a write went astray")

    def test_a_reader_stores_only_when_it_is_polled_and_where_it_is_told(self, rig: Rig) -> None:
        if rig.path.revocation is not Revocation.AT_ONCE:
            pytest.skip("only a path that is revoked AT_ONCE promises this")
        link = rig.link(LARGE)
        source, destination = link.outlet.arena, link.inlet.arena
        link.inlet.paused = True
        signal = rig.start(link, source.whole())
        rig.settle()
        destination.check(POISON, "bytes landed while the reader was not polled")
        link.inlet.paused = False
        rig.until("the write to start", destination.touched)
        del link.receiving.places[signal]
        destination.bytes.fill(POISON)
        rig.finish(link, signal)
        destination.check(POISON, "bytes landed where an earlier poll was told to put them")

        unwanted, wanted = source.scattered(20).split(2)
        del link.receiving.places[rig.start(link, unwanted)]
        rig.write(link, wanted)
        destination.check(source.after(wanted), "an unwanted write was not thrown away")

    def test_a_write_under_way_stops_when_its_inlet_closes(self, rig: Rig) -> None:
        _skip_if_unproven(rig)
        link, revocation = rig.link(LARGE), rig.path.revocation
        destination = link.inlet.arena
        rig.start(link, destination.whole())
        rig.until("the write to start", destination.touched)
        rig.close(link.inlet)
        if revocation is Revocation.WITH_WRITER:
            rig.close(link.outlet)
        destination.bytes.fill(POISON)
        rig.settle()
        destination.check(POISON, f"bytes landed after Inlet.close, under {revocation}")

    @pytest.mark.parametrize("used", [False, True], ids=["only-probed", "used"])
    def test_an_old_connection_reaches_no_closed_or_later_inlet(self, rig: Rig, used: bool) -> None:
        _skip_if_unproven(rig)
        link, revocation = rig.link(), rig.path.revocation
        source, destination = link.outlet.arena, link.inlet.arena
        late, *wanted = source.scattered(9).split(3)
        if used:
            rig.write(link, late)
        rig.close(link.inlet)
        destination.bytes.fill(POISON)
        later, done = rig.link(beside=link), link.sending.done
        rig.start(link, late)
        rig.write(later, wanted[0])
        rig.settle()
        if revocation is Revocation.WITH_WRITER:
            rig.close(link.outlet)
            destination.bytes[:] = source.after(wanted[0])
            rig.settle()
        rig.write(later, wanted[1])
        complaint = f"bytes landed after Inlet.close, under {revocation}"
        destination.check(source.after(*wanted), complaint)
        if revocation is Revocation.BY_CLOSING:
            assert link.sending.done == done, "a write that never landed is done"

    def test_a_probe_of_a_closed_inlet_does_not_land(self, rig: Rig) -> None:
        """Peers choose a path by whether its probe lands."""
        if rig.path.revocation is Revocation.AT_ONCE:
            pytest.skip("a path that is revoked AT_ONCE leads wherever its socket does")
        outlet, arena = rig.outlet(Arena(SMALL, source=True)), Arena(SMALL, source=False)
        closed, (ours, theirs) = rig.inlet(arena), connected_pair(self.host)
        metadata = closed.gateway.metadata
        later = rig.inlet(arena)
        rig.close(closed)
        receiving = rig.accept(later, theirs)
        with ours:
            with suppress(Exception):  # refusing to connect is as good
                rig.connect(outlet, ours, metadata)
            rig.settle()
            assert not receiving.landed, "a closed inlet's metadata still leads somewhere"
            arena.check(POISON, "the probe wrote to a stranger's memory")
            rig.close(outlet)

    def test_the_source_is_not_read_after_its_outlet_closes(self, rig: Rig) -> None:
        _skip_if_unproven(rig)
        link = rig.link(LARGE)
        for _ in range(2):
            rig.start(link, link.outlet.arena.whole())
        rig.until("a write to start", link.inlet.arena.touched)
        rig.close(link.outlet)
        link.outlet.arena.bytes.fill(CHANGED)
        rig.settle()
        changed = int((link.inlet.arena.bytes == CHANGED).sum())
        assert changed == 0, "bytes were read from the source after Outlet.close"

    def test_an_inlet_closes_while_its_writer_is_frozen(self, rig: Rig, child: PeerProcess) -> None:
        _skip_if_unproven(rig)
        inlet, revocation = rig.inlet(arena := Arena(LARGE, source=False)), rig.path.revocation
        with child.playing("writer", rig) as connected:
            places = rig.accept(inlet, connected).places
            places[EVERYTHING] = placed(arena.whole().destinations, arena.base)
            starts = arena.whole().destinations[0].starts()
            first, last = arena.bytes[starts[0] :], arena.bytes[starts[-1] + LARGE - 1 :]
            child.ask("connect", [inlet.gateway.metadata, arena.base])
            for tries_left in reversed(range(1 if revocation is Revocation.AT_ONCE else 20)):
                rig.until("a write to start", lambda: first[0] != POISON)
                child.freeze()
                if last[0] == POISON or not tries_left:  # it is halfway, if that can be seen
                    break
                arena.bytes.fill(POISON)
                child.thaw()
            if rig.path.shared:  # its other peers must not be held up
                rig.write(rig.join(rig.outlet(Arena(LARGE, source=True)), inlet), arena.whole())
            rig.close(inlet)
            arena.bytes.fill(POISON)
            child.thaw()
            child.ask("go on writing, and then close its outlet")
        if revocation is Revocation.WITH_WRITER:
            arena.bytes.fill(POISON)
        rig.settle()
        arena.check(POISON, f"a thawed writer's bytes landed after Inlet.close ({revocation})")

    def test_an_outlet_closes_while_its_receiver_is_frozen(
        self, rig: Rig, child: PeerProcess
    ) -> None:
        _skip_if_unproven(rig)
        outlet = rig.outlet(arena := Arena(LARGE, source=True))
        with child.playing("receiver", rig) as connected:
            metadata, address = child.ask("open an inlet")
            sending = rig.connect(outlet, connected, metadata)
            rig.until("the probe", lambda: sending.done)
            child.freeze()
            rig.post(outlet, sending, arena.whole(), address, EVERYTHING)
            rig.settle()
            if rig.path.shared:  # its other peers must not be held up
                rig.write(rig.join(outlet, rig.inlet(Arena(LARGE, source=False))), arena.whole())
            rig.close(outlet)
            arena.bytes.fill(CHANGED)
            child.thaw()
            changed = child.ask("count what has arrived")
        assert changed == 0, "bytes were read from the source after Outlet.close"

    def test_an_idle_path_uses_no_cpu(self, rig: Rig) -> None:
        link = rig.link()
        rig.write(link, link.outlet.arena.scattered(3))
        rig.until("progress to return inf", lambda: link.inlet.due == link.outlet.due == math.inf)

        def is_quiet() -> bool:
            before = time.process_time()
            time.sleep(self.quiet)
            return time.process_time() - before < self.quiet / 20

        rig.until("the process to go idle", is_quiet)

    def test_an_unknown_option_is_a_value_error(self) -> None:
        with pytest.raises(ValueError):  # noqa: PT011 (the wording is the transport's)
            replace(self.subject, options={**self.options, "no_such_option": "1"}).create()

    def test_no_thread_or_descriptor_is_left(self, rig: Rig) -> None:
        self._use_and_close(rig)  # a library may keep what it makes on first use
        gc.collect()
        before = held()
        with Rig(self.subject, rig.path.name) as second:
            assert held() <= before, "the factory acquired something"
            self._use_and_close(second)
            with suppress(AssertionError):  # the one below names what is left
                second.until("everything to be released", lambda: held() <= before)
            left = sorted(held() - before)
            assert not left, "these outlived their gateways"

    def _use_and_close(self, rig: Rig) -> None:
        """Close gateways whose connections are closed, idle, busy and not yet probed."""
        links = closed, _, busy = rig.link(), rig.link(), rig.link()
        for link in links:
            rig.write(link, link.outlet.arena.scattered(3))
        rig.disconnect(closed)
        rig.start(busy, busy.outlet.arena.whole())
        inlet, (ours, theirs) = rig.inlet(busy.inlet.arena), connected_pair(self.host)
        rig.accept(inlet, theirs)
        rig.connect(rig.outlet(busy.outlet.arena), ours, inlet.gateway.metadata)
        rig.close_all()


def _skip_if_unproven(rig: Rig) -> None:
    if rig.path.revocation is Revocation.UNPROVEN:
        pytest.skip("a path whose revocation is UNPROVEN does not promise this")
