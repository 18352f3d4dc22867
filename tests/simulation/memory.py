"""A node's pages and slots, who owns each, and the check of every read and store."""

import ctypes
import hashlib
from dataclasses import dataclass, field

import akv
from akv.copy import orders, signals
from tests.simulation.checks import require
from tests.simulation.world import SIMULATED

SLOT_BYTES = 4096
_RUBBISH = 0xAB


@dataclass(eq=False)
class Job:
    """One send or receive, as the engine that owns the cache sees it."""

    ticket: akv.Ticket
    pages: list
    have: int | None  # none unless it receives pages
    end: object = None
    released: bool = False
    ready: bool = True
    checked: bool = False
    fed: list | None = None  # for a send, how many tokens of each layer are ready
    announced: list | None = None  # for a receive whose layers are awaited, those that have come
    grants: dict = field(default_factory=dict)  # the latest for each part of it


@dataclass(eq=False)
class Granted:
    job: Job
    placing: bool = True  # its copy engine has not ended it
    replaced: bool = False


class Slots:
    def __init__(self, count):
        self.count, self.size = count, count * SLOT_BYTES
        self._buffer = ctypes.create_string_buffer(self.size)
        self.address = ctypes.addressof(self._buffer)
        self.loans = {}  # the number of the last that had each slot

    def holds(self, address, size):
        return self.address <= address <= self.address + self.size - size

    def spoil(self, slot):
        ctypes.memset(self.address + slot * SLOT_BYTES, _RUBBISH, SLOT_BYTES)


def ranges(blocks):
    return [
        (base + offset, width)
        for bases, offsets, width in blocks
        for base in bases.tolist()
        for offset in offsets.tolist()
    ]


def read(spans):
    return b"".join(ctypes.string_at(*span) for span in spans)


def write(spans, data):
    at = 0
    for address, size in spans:
        ctypes.memmove(address, data[at : at + size], size)
        at += size


def cut(spans, start, stop):
    """Return the spans of some of the bytes of `spans`."""
    some, at = [], 0
    for address, size in spans:
        if (first := max(start, at)) < (last := min(stop, at + size)):
            some.append((address + first - at, last - first))
        at += size
    return some


class Memory:
    """Pages are poisoned on release and reused at once, and so is a slot that is called free."""

    def __init__(self, node, kv):
        self._node, self._world, self._kv = node, node.world, kv
        [tensor] = kv.storage
        self._first, self._size = tensor.data_ptr(), tensor.nbytes
        self._page_stride, self._count = tensor.stride(2) * tensor.itemsize, kv.cache.pages
        self.free = list(range(self._count))
        self._owners, self._granted = {}, {}
        kv.poison(self.free)

    def allocate(self, job):
        """Give `job` its pages, and say whether there were enough."""
        count = -(-job.ticket.tokens // self._kv.page_tokens)
        if count <= len(self.free):
            job.pages = self._world.rng.sample(self.free[-2 * count :], count)
            if self._world.chance(0.3):
                job.pages.sort()
            self.free = [page for page in self.free if page not in job.pages]
            self._owners.update(dict.fromkeys(job.pages, job))
        return bool(job.pages)

    def release(self, job):
        job.released = True
        self._kv.poison(job.pages)
        self.free += job.pages

    def in_cache(self, address, size):
        return self._first <= address <= self._first + self._size - size

    def owners(self, spans):
        """Return the jobs that have these pages now, and may have them touched."""
        require(all(self.in_cache(*span) for span in spans), "an access was outside the cache")
        pages = {(address - self._first) // self._page_stride % self._count for address, _ in spans}
        jobs = dict.fromkeys(self._owners.get(page) for page in sorted(pages))
        for job in jobs:
            require(job and not job.released, "a page was touched after its release")
            require(job.ready, "a page was touched before the device had finished with it")
        return list(jobs)

    def told(self, order, slots):
        """A copy engine has been given a `Read` or a `Write`. Return whose pages it may touch."""
        reads = isinstance(order, orders.StartRead)
        block = (order.destination if reads else order.source)().blocks[0]
        first = int(block.bases[0] + block.offsets[0])
        [job] = self.owners([(first, block.width)])
        if (loan := order.loan if reads else order.own) is not None:
            slots.loans.update(dict.fromkeys(loan.slots, loan.number))
        if reads:
            if earlier := job.grants.get((first, order.size)):
                require(not earlier.placing, "a grant was given again before it had settled")
                earlier.replaced = True
                self._world.seen["granted again from the middle"] += order.start > 0
            job.grants[first, order.size] = self._granted[order.job] = Granted(job)
        return job

    def placed(self, grant):
        self._granted[grant].placing = False

    def store(self, inlet, signal, spans, data):
        """Bytes arrive from a peer, into the pages or a slot."""
        if not self._world.honest:
            write(spans, data)
            return
        filled = signals.decode_filled(signal)
        require(
            all(chunk.grant in self._granted for chunk in filled.chunks),
            "a write landed that was never granted here",
        )
        grants = [self._granted[chunk.grant] for chunk in filled.chunks]
        if filled.slot is None:
            [grant] = grants
            require(inlet.profile.pages, "pages were granted on a path that reaches only slots")
            require(self._node.settings.isolation != "always", "an isolated page was granted")
            require(self.owners(spans) == [grant.job], "a page was touched after its release")
            require(not grant.replaced, "a grant was given again before it had settled")
        else:
            self._check_slot(inlet, filled, spans)
        self._world.seen[inlet.profile.name, "in place" if filled.slot is None else "staged"] += 1
        self._world.seen["several jobs in one slot"] += len(grants) > 1
        jobs = [grant.job for grant in grants]
        if all(job.checked for job in jobs) and self.fails(jobs, odds=8):
            data = bytes([data[0] ^ 1]) + data[1:]
        write(spans, data)
        if filled.slot is None:
            self.check_announced(grants[0].job)

    def freed(self, inlet, frame):
        """A slot's writer may fill it from the moment that it is called free."""
        if self._world.honest:
            free = signals.decode_free(frame)
            if inlet.slots.loans.get(free.slot) == free.loan:
                inlet.slots.spoil(free.slot)

    def checksum(self, copy, job):
        spans = ranges(copy.blocks)
        require(self.owners(spans) == [job], "a page was touched after its release")
        return hashlib.blake2b(read(spans), digest_size=16).digest()

    def check_announced(self, job):
        if job.announced and self._world.honest:
            whole = self._kv.holds(
                job.pages, job.ticket.tokens, job.ticket.attempt, job.have, job.announced
            )
            require(whole, "wrong bytes in a layer that has been announced")

    def fails(self, jobs, odds=1):
        """Whether a fault of local memory strikes a copy for these jobs."""
        if fails := self._world.chance(odds * self._world.faults.copy_errors):
            self._world.touched.update(job.ticket.attempt for job in jobs)
        return fails

    def _check_slot(self, inlet, filled, spans):
        start = inlet.slots.address + filled.slot * SLOT_BYTES
        inside = all(start <= address <= start + SLOT_BYTES - size for address, size in spans)
        require(inside, "a write was outside its slot")
        returned = filled.slot in self._node.core._grants.slots[inlet.profile.name]._free
        lent = inlet.slots.loans.get(filled.slot) == filled.loan
        require(lent and not returned, "a slot was touched after its release")


class Copier:
    """Gathers and scatters for one copy engine, and only for the jobs that it has not ended."""

    def __init__(self, thread, chunk_bytes):
        self.chunk_bytes = chunk_bytes
        self._thread, self._memory = thread, thread.node.memory

    def gather(self, packing):
        self._admit(packing, "gather")
        for block, address in packing:
            write([(address, block.size)], read(ranges([block])))

    def scatter(self, packing):
        jobs = self._admit(packing, "scatter")
        for block, address in packing:
            write(ranges([block]), read([(address, block.size)]))
        for job in jobs:
            self._memory.check_announced(job)

    def _admit(self, packing, verb):
        thread = self._thread
        slots = thread.gateway.slots
        inside = all(slots.holds(address, block.size) for block, address in packing)
        require(inside, f"a {verb} was outside its slots")
        jobs = thread.may_touch(ranges(block for block, _ in packing))
        thread.world.seen[thread.path.name, verb] += 1
        if self._memory.fails(jobs):
            raise OSError(f"{SIMULATED} failure to {verb}")
        return jobs
