"""The workers of one path: routing requests among them, and carrying out the faults."""

import asyncio
import itertools
import random
import signal
import time
from contextlib import contextmanager
from functools import partial

from tests.chaos.member import Member, say
from tests.chaos.prefixes import Conversations, crowd, fetch_from, fill, start_long_fetch
from tests.chaos.recovery import Spell
from tests.chaos.schedule import PEER_TIMEOUT
from tests.chaos.traffic import reach, run_patiently, start_long_write, ticket_for
from tests.support.slowdown import SLOWDOWN

PAGES = 1536
SETTINGS = {
    "peer_timeout": PEER_TIMEOUT,
    "stage_below": 64 << 10,  # so that every path stages lone pages
    "slot_bytes": 1 << 20,
    "staging_bytes": 8 << 20,
    "spare_bytes": 8 << 20,
}
if SLOWDOWN != 1:  # otherwise a run has akv's own defaults
    SETTINGS |= {"fence_timeout": 1.0 * SLOWDOWN, "rotation_timeout": 2.0 * SLOWDOWN}
# For half of the workers. A tier's ranges form no runs, so the others stage every long fetch.
UNSTAGED = {"stage_below": 0}
# For half of them too. A send to a frozen reader then times out, well before it can be revoked.
BRIEF_SENDS = {"akv.runtime.peers.memory_service._LONGEST_SEND": 1.0 * SLOWDOWN}
_REQUESTS_PER_SECOND = 12 / SLOWDOWN
_PATIENTS_PER_SECOND = 5 / SLOWDOWN
_TURNS_PER_SECOND = 6 / SLOWDOWN
_TIMEOUTS = 0.3 * SLOWDOWN, 0.8 * SLOWDOWN
_CANCELLED = 0.05  # of sends, and of receives
_HURRIED = 0.1  # of fetches, whose timeout is about as long as their work
_ATTEMPTS = 3
_BACKLOG = 6  # per worker, so that on a busy machine retries do not crowd out all success
_AIMS = 3


class Cluster:
    def __init__(self, configs, record, network, seed):
        self._configs, self._record, self._network = configs, record, network
        self._chance = random.Random(seed)
        self._keys = (f"request-{number}" for number in itertools.count())
        self._members = []
        self._in_trouble = [asyncio.Lock() for _ in configs]
        self._conversations = Conversations(self._chance, 96, self._fetch_limits)

    async def start(self):
        self._members = [Member(config, self._record) for config in self._configs]
        for member in self._members:
            await member.started()
        await self._reach_all()

    async def run(self, faults, seconds):
        began, self._record.counting = time.monotonic(), True
        async with asyncio.TaskGroup() as requests:
            loads = [
                requests.create_task(self._load(requests, self._request, _REQUESTS_PER_SECOND)),
                requests.create_task(self._load(requests, self._patient, _PATIENTS_PER_SECOND)),
                requests.create_task(self._load(requests, self._turn, _TURNS_PER_SECOND)),
            ]
            async with asyncio.TaskGroup() as strikes:
                for fault in faults:
                    await asyncio.sleep(began + fault.at - time.monotonic())
                    strikes.create_task(self._strike(fault))
                await asyncio.sleep(began + seconds - time.monotonic())
            for load in loads:
                load.cancel()
        self._record.counting = False

    async def finish(self):
        # Leaks are measured first, since new traffic or a drain might shake one loose.
        await asyncio.gather(*(member.ask("settle") for member in self._members))
        await self._reach_all()
        for member in self._members:
            member.stop(drain=SLOWDOWN)
        for member in self._members:
            await member.gone()

    async def abort(self):
        """Kill whoever is left. Their pages are still checked."""
        for member in self._members:
            member.kill()
        for member in self._members:
            await member.gone()

    async def _reach_all(self):
        """Require every worker to serve every other, and to fill its whole tier."""
        pairs = list(itertools.permutations(self._members, 2))
        await asyncio.gather(*(reach(*pair, next(self._keys)) for pair in pairs))
        await asyncio.gather(*map(fill, self._members))
        await asyncio.gather(*(fetch_from(*pair) for pair in pairs))

    async def _load(self, requests, request, per_second):
        while True:
            await asyncio.sleep(self._chance.expovariate(per_second))
            requests.create_task(request())

    def _with_room(self):
        return [each for each in self._members if each.serving and each.backlog < _BACKLOG]

    async def _patient(self):
        """Make a request that may have to succeed. It stays open a while, for faults to find it."""
        chance = self._chance
        if len(serving := self._with_room()) >= 2:
            shape = {"pages": chance.randint(1, 160), "scattered": chance.random() < 0.5}
            pair, delay = chance.sample(serving, 2), chance.uniform(0, 0.2) * SLOWDOWN
            if request := await run_patiently(*pair, next(self._keys), delay=delay, **shape):
                self._record.patients.append(request)

    async def _request(self):
        """Route one request as a router would, which cannot tell who is frozen or cut off."""
        chance, key = self._chance, next(self._keys)
        scattered = chance.random() < 0.5
        pages = chance.randint(20, 64) if scattered else chance.randint(1, 128)
        for attempt in range(_ATTEMPTS):
            if len(serving := self._with_room()) < 2:
                return
            sender, *receivers = chance.sample(serving, len(serving))
            receivers = receivers[: chance.choice([1, 1, 2])]
            common = {"ticket": ticket_for(sender, key, pages, attempt), "scattered": scattered}
            offer = {"receivers": len(receivers), "claim_timeout": SLOWDOWN, **self._limits(2)}
            # Either side may be first.
            send = partial(sender.order, "send", **common, **offer)
            asyncio.get_running_loop().call_later(chance.choice([0, 0.01]), send)
            await asyncio.sleep(0.005)
            for receiver in receivers:
                limits, linger = self._limits(1), chance.random() / 4 * SLOWDOWN
                call = receiver.order("receive", **common, **limits, linger=linger)
                await asyncio.wait([call.ended], timeout=limits["timeout"] + 0.1 * SLOWDOWN)
                if call.succeeded:
                    return

    async def _turn(self):
        if serving := self._with_room():
            await self._conversations.turn(*map(self._chance.choice, (serving, self._members)))

    def _fetch_limits(self):
        """Some fetches outlast a brief fault, and then show what the source has kept for them."""
        limits = self._limits(self._chance.choice([1, 4]))
        if self._chance.random() < _HURRIED:
            limits["timeout"] = self._chance.uniform(0, 0.012) * SLOWDOWN
        return limits

    def _limits(self, scale):
        cancelled = self._chance.random() < _CANCELLED
        return {
            "timeout": scale * self._chance.uniform(*_TIMEOUTS),
            "cancel_after": self._chance.uniform(0, 0.012) * SLOWDOWN if cancelled else None,
        }

    async def _strike(self, fault):
        async with self._in_trouble[fault.victim]:
            victim = self._members[fault.victim]
            in_fetch = fault.in_fetch and await self._aim(fault, self._start_fetch)
            unfinished = in_fetch or await self._aim(fault, self._start_write) or (lambda: False)
            async with asyncio.TaskGroup() as tasks:
                source = self._pair(fault)[0]
                crowding = [tasks.create_task(crowd(source))] if in_fetch else []
                with self._spell(fault, victim) as spell:
                    spell.in_fetch = bool(in_fetch)
                    await self._inflict(fault, victim, spell, unfinished)
                for task in crowding:
                    task.cancel()
            if not victim.serving:
                self._members[fault.victim] = await victim.successor()
                await self._members[fault.victim].started()

    @contextmanager
    def _spell(self, fault, victim):
        self._record.spells.append(spell := Spell(fault.kind, victim.endpoint, time.monotonic()))
        yield spell
        spell.stop = time.monotonic()
        if victim.config.verbose:
            say(f"{spell.stop:.3f} {victim.config.name} since {spell.start:.3f}: {fault}")

    async def _inflict(self, fault, victim, spell, unfinished):
        """Each fault is over when this returns."""
        if fault.kind == "restart":
            victim.stop(drain=self._chance.choice([0, 0.3]) * SLOWDOWN)
        elif fault.kind == "kill":
            victim.kill()
        elif spell.frozen:
            victim.child.signal(signal.SIGSTOP)
        else:
            self._network.cut(fault.victim, carrier=fault.kind == "cut")
        if spell.frozen or fault.kind == "kill":
            await victim.child.halted()
        spell.mid_write = unfinished()
        await asyncio.sleep(fault.lasts)
        if fault.kind == "freeze":
            victim.child.signal(signal.SIGCONT)
        elif fault.kind == "kill_frozen":
            victim.kill()
        elif fault.kind in ("cut", "unplug"):
            self._network.mend(fault.victim)
        spell.thawed = time.monotonic()
        if not victim.serving:
            await victim.gone()

    def _pair(self, fault):
        """Return the writer and the reader."""
        victim, partner = self._members[fault.victim], self._members[fault.partner]
        return (victim, partner) if fault.victim_writes else (partner, victim)

    async def _aim(self, fault, start):
        """Give the fault a write to hit. Return a function that tells whether it is unfinished."""
        for _ in range(_AIMS):
            if not self._members[fault.partner].serving:
                await asyncio.sleep(self._chance.uniform(*_TIMEOUTS))
            elif unfinished := await start(*self._pair(fault), fault.scattered):
                return unfinished
        return None

    async def _start_write(self, sender, receiver, scattered):
        options = {"scattered": scattered, "timeout": self._chance.uniform(*_TIMEOUTS)}
        return await start_long_write(sender, receiver, next(self._keys), **options)

    async def _start_fetch(self, source, reader, scattered):
        """The fetch ends during the fault by a timeout or a cancellation, or may outlast it."""
        soon, late = self._chance.uniform(*_TIMEOUTS), 10 * SLOWDOWN
        timeout, cancel_after = self._chance.choice([(soon, None), (late, soon), (late, None)])
        limits = {"timeout": timeout, "cancel_after": cancel_after}
        return await start_long_fetch(source, reader, scattered=scattered, **limits)
