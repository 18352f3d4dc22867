"""Check that a long-lived worker's memory, descriptors, threads and tasks stay flat.

It sends, receives, publishes and fetches, and serves its peers from a memory tier that is always
full. Each transfer is small, and is checked. Meanwhile its peers are killed mid-traffic or closed,
and restarted: one at the address of its `peer://` entry, and one at a new address each time. It is
sampled at quiet points: first after a warm-up that fills its bounded caches, and last at the end.
Between the two it may gain

    resident_bytes  8 MiB: malloc keeps about 6 in the arenas of threads that come and go
    heap_bytes      what malloc has handed out: 20 bytes a transfer, or 512 KiB if that is more
    python_blocks   Python's small allocations: 1 in 20 transfers, or 1,000 if that is more
    the others      2 each, and fewer than there were restarts

So a descriptor, thread, task or mapping of shared slots that is lost per restart fails any run. An
object lost per transfer fails a run of over 1,000, and 100 bytes lost per transfer in C fail a run
of over 5,300. One transfer in four is a fetch and a publish, so a leak in those alone needs four
times as many. A run also fails if it lacks an eviction, or a hit from the worker's own tier, by a
hint or from its `peer://` entry.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import sys
import time
from pathlib import Path

from tests.chaos.config import LONG_PAGES, PATHS, Config
from tests.chaos.member import Member, Record, WorkerError, say
from tests.chaos.network import loopback_address
from tests.chaos.prefixes import (
    Conversations,
    fetch_from,
    fill,
    start_long_fetch,
)
from tests.chaos.prompts import HEAD_PAGES
from tests.chaos.traffic import reach, start_long_write, ticket_for

_PEERS = 2
_LANES = 24  # transfers under way at once
_PAGES = LONG_PAGES + 512
# The bounded caches are small, so that a short warm-up fills them.
_SETTINGS = {
    "remembered_tickets": 64,
    "stage_below": 64 << 10,  # so that every path stages lone pages
    "slot_bytes": 256 << 10,
    "staging_bytes": 1 << 20,
    "spare_bytes": 512 << 10,
}
# So are a plan's caches, and the times for which it remembers a peer that has gone.
_CONSTANTS = {
    "akv.planning.group_plan._CACHED_ENTRIES": 2,
    "akv.prefix.peers.sources._REMEMBERED_HINTS": 2,
    "akv.prefix.peers.remote._WANTED_FOR": 0.2,
    "akv.prefix.breaker._FIRST_REST": 0.05,
    "akv.prefix.breaker._LONGEST_REST": 0.05,
    "akv.runtime.control.queries._IDLE": 0.3,
    "akv.runtime.control.queries._UNANSWERED": 0.3,
}
_WARM_UP_SHARE, _LEAST_WARM_UP = 0.1, (400, 2)  # transfers and restarts
_STAGED = 0.02  # of the transfers; these have the 20 pages that it takes on a network
_PREFIXES = 0.25  # of the transfers
_SAMPLES = 5
_CANCELLED = 0.05  # of the fetches and publishes
_AIMS = 5
_ENDINGS = "killed writing", "killed fetching", "closed", "killed serving", "killed receiving"
_COVERAGE = "evicted", "own_hits", "hint_hits", "peer_hits"


def tolerances(transfers, restarts):
    few = max(0, min(2, restarts - 1))
    return {
        "resident_bytes": 8 << 20,
        "heap_bytes": max(20 * transfers, 512 << 10),
        "python_blocks": max(transfers // 20, 1000),
        "descriptors": few,
        "slot_mappings": few,
        "threads": few,
        "tasks": few,
    }


def grown(first, last, allowed):
    return [name for name, most in allowed.items() if last[name] - first[name] > most]


class Soak:
    def __init__(self, path, verbose):
        self.record, self._others = Record(), Record()
        self.restarts = 0
        self._chance = random.Random(0)
        self._keys = (f"request-{number}" for number in itertools.count())
        self._addresses = map(loopback_address, itertools.count(PATHS.index(path), len(PATHS)))
        self._delivered = 0
        self._progress = asyncio.Event()
        self._conversations = Conversations(self._chance, HEAD_PAGES + 4, self._fetch_limits)

        def member(name, record, peers=()):
            options = {"peers": peers, "constants": _CONSTANTS, "verbose": verbose}
            config = Config(name, path, next(self._addresses), _PAGES, _SETTINGS, **options)
            return Member(config, record)

        self._peers = [member(f"{path}-peer-{number}", self._others) for number in range(_PEERS)]
        self._subject = member(path, self.record, (self._peers[0].config.listen,))

    async def run(self, transfers, restarts):
        """Return the samples. The first is after the warm-up, which does not count."""
        for member in self._subject, *self._peers:
            await member.started()
        await self._fill_tier()
        least_transfers, least_restarts = _LEAST_WARM_UP
        await self._stretch(
            max(least_transfers, int(transfers * _WARM_UP_SHARE)),
            max(least_restarts, int(restarts * _WARM_UP_SHARE)),
        )
        self._delivered = self.restarts = self.record.counts["rotations"] = 0
        samples, parts = [await self._sample()], max(1, min(_SAMPLES, transfers // 2000))
        self.record.counting = True
        for part in range(1, parts + 1):
            await self._stretch(
                transfers * part // parts - self._delivered,
                restarts * part // parts - self.restarts,
            )
            samples.append(await self._sample())
        for member in self._subject, *self._peers:
            member.stop(drain=1)
            await member.gone()
        return samples

    async def abort(self):
        for member in self._subject, *self._peers:
            member.kill()
            await member.gone()

    def problems(self):
        for record in self.record, self._others:
            yield from record.failures
            if record.corruptions:
                yield f"{len(record.corruptions)} checks found corrupt pages"
            if record.leaks:
                yield f"{record.leaks.total()} bytes stayed held"
        yield from (f"not covered: {name}" for name in _COVERAGE if not self.record.prefixes[name])

    async def _fill_tier(self):
        """Touch all of the tier's memory, and have a burst of long fetches start every thread."""
        text = (await fill(self._subject))._replace(pages=_PAGES // 4)
        options = {"source": None, "pages": text.pages, "scattered": False, "timeout": 30}
        await asyncio.gather(*(self._subject.ask("fetch", text=text, **options) for _ in range(4)))

    async def _stretch(self, transfers, restarts):
        """Keep traffic up until that many have succeeded, with restarts spread among them."""
        start = self._delivered
        async with asyncio.TaskGroup() as tasks:
            over = asyncio.Event()
            for _ in range(_LANES):
                tasks.create_task(self._lane(over))
            for number in range(restarts):
                await self._until(start + transfers * number // restarts + _LANES)
                await self._restart()
            await self._until(start + transfers)
            over.set()

    async def _until(self, delivered):
        while self._delivered < delivered:
            self._progress.clear()
            try:
                await asyncio.wait_for(self._progress.wait(), 30)
            except TimeoutError:
                raise WorkerError(f"{self._subject.config.name}: nothing succeeds") from None

    async def _lane(self, over):
        while not over.is_set():
            if not self._subject.serving:
                raise WorkerError(f"{self._subject.config.name} has gone")
            if not (peers := [peer for peer in self._peers if peer.serving]):
                raise WorkerError(f"the peers of {self._subject.config.name} have gone")
            sender, receiver = self._chance.sample([self._subject, self._chance.choice(peers)], 2)
            work = self._conversations.turn if self._chance.random() < _PREFIXES else self._transfer
            if await work(sender, receiver):
                self._delivered += 1
                self._progress.set()

    async def _transfer(self, sender, receiver):
        staged = self._chance.random() < _STAGED
        ticket = ticket_for(sender, next(self._keys), 20 if staged else 1)
        options = {"ticket": ticket, "scattered": staged, "timeout": 0.5}
        sender.order("send", **options)
        await (receive := receiver.order("receive", **options)).ended
        return receive.succeeded

    def _fetch_limits(self):
        cancelled = self._chance.random() < _CANCELLED
        return {
            "timeout": 0.5,
            "cancel_after": self._chance.uniform(0, 0.01) if cancelled else None,
        }

    async def _restart(self):
        index, ending = self.restarts % _PEERS, _ENDINGS[self.restarts % len(_ENDINGS)]
        peer = self._peers[index]
        if ending == "closed":
            peer.stop(drain=0.5)
        else:  # a small write is seldom caught in flight, and only one that is forces a rotation
            writes = ending in ("killed writing", "killed serving")
            pair = (peer, self._subject) if writes else (self._subject, peer)
            for _ in range(_AIMS):
                if ending in ("killed serving", "killed fetching"):
                    starting = start_long_fetch(*pair, scattered=False, timeout=1)
                else:
                    starting = start_long_write(*pair, next(self._keys), scattered=False, timeout=1)
                if await starting:
                    break
            peer.kill()
        moved = {"listen": next(self._addresses)} if index else {}
        self._peers[index] = await peer.successor(**moved)
        await self._peers[index].started()
        await self._connect(self._peers[index])
        self.restarts += 1

    async def _connect(self, peer):
        for source, reader in (self._subject, peer), (peer, self._subject):
            await reach(source, reader, next(self._keys))
            await fetch_from(source, reader)

    async def _sample(self):
        """Each figure is the least of a few readings: what is merely slow to close is no leak."""
        await self._subject.ask("settle")
        for peer in self._peers:
            await self._connect(peer)
        process, readings = Path("/proc", str(self._subject.child.pid)), []
        for _ in range(4):
            await asyncio.sleep(0.15)
            census = await self._subject.ask("census")
            readings.append(_read(process) | census["counts"])
        sample = {"transfers": self._delivered, "restarts": self.restarts}
        sample |= {name: min(reading[name] for reading in readings) for name in readings[0]}
        say(f"{self._subject.config.name}: {sample}")
        return sample


def _read(process):
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        # Not the cache's pages or the libraries' code: both are of a fixed size, and fault in late.
        "resident_bytes": int(status["RssAnon"].split()[0]) << 10,
        "slot_mappings": (process / "maps").read_text().count("memfd:akv-slots"),
        "descriptors": len(os.listdir(process / "fd")),
        "threads": int(status["Threads"]),
    }


async def soak(path, options):
    run, samples, problems = Soak(path, options.verbose), [], []
    try:
        samples = await run.run(options.transfers, options.restarts)
    except* WorkerError as errors:
        problems.append(str(errors.exceptions[0]))
    finally:
        await run.abort()
    problems += run.problems()
    allowed, growth = tolerances(options.transfers, options.restarts), {}
    if samples:
        growth = {name: samples[-1][name] - samples[0][name] for name in allowed}
        problems += [f"{name} grew" for name in grown(samples[0], samples[-1], allowed)]
    rotations = run.record.counts["rotations"]
    figures = {"samples": samples, "growth": growth, "allowed": allowed, "rotations": rotations}
    figures["prefixes"] = dict(run.record.prefixes)
    return figures | {"used": list(run.record.used), "problems": problems}


async def soak_all(options):
    paths = list(dict.fromkeys(options.path or PATHS))
    return dict(zip(paths, await asyncio.gather(*(soak(p, options) for p in paths)), strict=True))


def table(report):
    for path, figures in report["paths"].items():
        if samples := figures["samples"]:
            first, last = samples[0], samples[-1]
            counts = f"{last['transfers']} transfers, {last['restarts']} restarts"
            used = ", ".join(figures["used"])
            yield f"{path}, over {used}: {counts}, {figures['rotations']} rotations"
            for name, most in figures["allowed"].items():
                change = f"{figures['growth'][name]:+}"
                yield f"  {name:<15}{first[name]:>11}{last[name]:>11}{change:>10} (at most +{most})"
        yield from (f"{path}: {problem}" for problem in figures["problems"])
    yield "flat" if report["flat"] else "FAILED"


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.soak", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--transfers", type=int, default=100_000, help="on each path (default: 100000)")
    add("--restarts", type=int, default=100, help="on each path (default: 100)")
    add("--path", choices=PATHS, action="append", help="may be repeated (default: all at once)")
    add("--json", action="store_true", help="print one JSON object")
    add("--verbose", action="store_true", help="show the workers' logs")
    options, began = parser.parse_args(), time.monotonic()
    # Each thread's cache of freed chunks would count as in use, and varies by up to 230 KiB. With a
    # fixed threshold, a closed agent's pools leave no holes in the heap.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mmap_threshold=131072"
    # UCX's pool of send buffers would follow each agent's busiest moment, and vary by 600 KiB.
    os.environ["UCX_TCP_TX_BUFS_GROW"] = "256"
    paths = asyncio.run(soak_all(options))
    report = {"flat": not any(figures["problems"] for figures in paths.values()), "paths": paths}
    report["elapsed_s"] = round(time.monotonic() - began, 1)
    print(json.dumps(report) if options.json else "\n".join(table(report)))
    return 0 if report["flat"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
