"""The workers of one path: routing requests among them, and carrying out the faults."""

import asyncio
import itertools
import random
import signal
import time
from contextlib import contextmanager

import numpy as np

from tests.chaos.member import Member, WorkerError, say
from tests.chaos.memory import PAGE_TOKENS
from tests.chaos.recovery import Spell
from tests.chaos.schedule import PEER_TIMEOUT

PAGES = 2048
SETTINGS = {
    "peer_timeout": PEER_TIMEOUT,
    "slot_bytes": 1 << 20,
    "staging_bytes": 8 << 20,
    "spare_bytes": 8 << 20,
}
_REQUESTS_PER_SECOND = 12
_TIMEOUTS = 0.3, 0.8
_CANCELLED = 0.05  # of sends, and of receives
_ATTEMPTS = 3
_AIMED_PAGES = 512  # 16 MiB, so that a write is still going when it has been seen to start
_AIMS = 3
_HEAL_WITHIN = 30.0  # TCP backs off for about as long again as a link was cut


def ticket_for(sender, key, pages, attempt=0):
    tokens = pages * PAGE_TOKENS
    return {"key": key, "attempt": attempt, "source": sender.endpoint, "tokens": tokens}


async def reach(sender, receiver, key):
    """Raise unless a transfer between two healthy workers soon succeeds."""
    deadline, options = time.monotonic() + _HEAL_WITHIN, {"scattered": False, "timeout": 2}
    for attempt in itertools.count():
        ticket = ticket_for(sender, key, 8, attempt)
        send = sender.order("send", ticket=ticket, **options)
        receive = receiver.order("receive", ticket=ticket, **options)
        try:
            async with asyncio.timeout(_HEAL_WITHIN):
                if await receive.succeeded() & await send.succeeded():
                    return
        except TimeoutError:
            pass
        if time.monotonic() > deadline or not (sender.serving and receiver.serving):
            names = f"from {sender.config.name} to {receiver.config.name}"
            raise WorkerError(f"nothing succeeds {names}\n{receiver.child.last_words()}")
        await asyncio.sleep(0.1)


class Cluster:
    def __init__(self, configs, record, network, seed):
        self._configs, self._record, self._network = configs, record, network
        self._chance = random.Random(seed)
        self._keys = (f"request-{number}" for number in itertools.count())
        self._members = []
        self._in_trouble = [asyncio.Lock() for _ in configs]

    async def start(self):
        self._members = [Member(config, self._record) for config in self._configs]
        for member in self._members:
            await member.started()
        await self._reach_all()

    async def run(self, faults, seconds):
        began = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            load = requests.create_task(self._load(requests))
            async with asyncio.TaskGroup() as strikes:
                for fault in faults:
                    await asyncio.sleep(began + fault.at - time.monotonic())
                    strikes.create_task(self._strike(fault))
                await asyncio.sleep(began + seconds - time.monotonic())
            load.cancel()

    async def finish(self):
        # Leaks are measured first, since new traffic or a drain might shake one loose.
        await asyncio.gather(*(member.ask("settle") for member in self._members))
        await self._reach_all()
        for member in self._members:
            member.stop(drain=1)
        for member in self._members:
            await member.gone()

    async def abort(self):
        """Kill whoever is left. Their pages are still checked."""
        for member in self._members:
            member.kill()
        for member in self._members:
            await member.gone()

    async def _reach_all(self):
        pairs = itertools.permutations(self._members, 2)
        await asyncio.gather(*(reach(*pair, next(self._keys)) for pair in pairs))

    async def _load(self, requests):
        while True:
            await asyncio.sleep(self._chance.expovariate(_REQUESTS_PER_SECOND))
            requests.create_task(self._request())

    async def _request(self):
        """Route one request as a router would, which cannot tell who is frozen or cut off."""
        chance, key = self._chance, next(self._keys)
        scattered = chance.random() < 0.5
        pages = chance.randint(20, 64) if scattered else chance.randint(1, 160)
        for attempt in range(_ATTEMPTS):
            if len(serving := [member for member in self._members if member.serving]) < 2:
                return
            sender, *receivers = chance.sample(serving, len(serving))
            receivers = receivers[: chance.choice([1, 1, 2])]
            common = {"ticket": ticket_for(sender, key, pages, attempt), "scattered": scattered}
            offer = {"receivers": len(receivers), "claim_timeout": 1, **self._limits(2)}
            # Either side may be first.
            asyncio.get_running_loop().call_later(
                chance.choice([0, 0.01]), lambda s=sender, o=common | offer: s.order("send", **o)
            )
            await asyncio.sleep(0.005)
            for receiver in receivers:
                limits = self._limits(1)
                call = receiver.order("receive", **common, **limits, linger=chance.random() / 4)
                await asyncio.wait([call.ended], timeout=limits["timeout"] + 0.1)
                if call.ended.done() and await call.succeeded():
                    return

    def _limits(self, scale):
        cancelled = self._chance.random() < _CANCELLED
        return {
            "timeout": scale * self._chance.uniform(*_TIMEOUTS),
            "cancel_after": self._chance.uniform(0, 0.012) if cancelled else None,
        }

    async def _strike(self, fault):
        async with self._in_trouble[fault.victim]:
            victim = self._members[fault.victim]
            unfinished = await self._aim(fault)
            with self._spell(fault, victim) as spell:
                await self._inflict(fault, victim, spell, unfinished)
            if not victim.serving:
                self._members[fault.victim] = Member(victim.config, self._record)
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
            victim.stop(drain=self._chance.choice([0, 0.3]))
        elif fault.kind == "kill":
            victim.kill()
        elif spell.frozen:
            victim.child.signal(signal.SIGSTOP)
        else:
            self._network.cut(fault.victim, carrier=fault.kind == "cut")
        if spell.frozen or fault.kind == "kill":
            while not victim.child.halted():  # noqa: ASYNC110
                await asyncio.sleep(0.001)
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

    async def _aim(self, fault):
        """Start a long write, and return when its bytes are seen to be arriving.

        The result tells whether that write is still unfinished.
        """
        for _ in range(_AIMS):
            pair = self._members[fault.victim], self._members[fault.partner]
            if unfinished := await self._start_write(fault, *pair[:: fault.victim_writes or -1]):
                return unfinished
        return lambda: False

    async def _start_write(self, fault, sender, receiver):
        if not (sender.serving and receiver.serving):
            await asyncio.sleep(_TIMEOUTS[0])
            return None
        ticket = ticket_for(sender, next(self._keys), _AIMED_PAGES)
        common, memory = {"ticket": ticket, "scattered": fault.scattered}, receiver.memory
        timeout, patience = self._chance.uniform(*_TIMEOUTS), _TIMEOUTS[1]
        send = sender.order("send", **common, timeout=2 * timeout, watched=True)
        await asyncio.wait([send.started], timeout=patience)
        receive = receiver.order("receive", **common, timeout=timeout, watched=True)
        await asyncio.wait([receive.started], timeout=patience)
        if not receive.started.done() or "table" not in (started := receive.started.result() or {}):
            return None
        table, poison = started["table"], np.array(started["glimpse"], np.uint64)
        deadline = time.monotonic() + patience

        def unfinished():
            return bool((memory.glimpse(table) == poison).any())

        while not receive.ended.done() and time.monotonic() < deadline:
            if (memory.glimpse(table) != poison).any():
                return unfinished if unfinished() else None
            await asyncio.sleep(0.0005)
        return None
