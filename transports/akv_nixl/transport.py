"""The backend contract, met with NIXL agents."""

from contextlib import suppress
from functools import partial

import msgspec

from akv.backends import Connection, Region, TransportSpec
from akv_nixl.agent import SEGMENTS, Agent, Card
from akv_nixl.outbound import NixlConnection, Writer
from akv_nixl.worker import Worker

# Where writes need our polls, their traffic keeps the naps short. Elsewhere polls only cost CPU.
_BUSY_NAP = 0.001
_WRITERS = {"cpu": 2, "cuda": 1}  # a device copies without the posting thread


class NixlTransport:
    """Sending and receiving have separate agents, each on its own thread.

    A long copy out then never delays bytes coming in, and a write in doubt pins only its sender.
    """

    def __init__(self, spec: TransportSpec) -> None:
        if spec.memory not in SEGMENTS:
            raise ValueError(f"the nixl transport cannot register {spec.memory} memory")
        for name, value in spec.options.items():
            if name != "engine_config" or not isinstance(value, str):
                raise ValueError(
                    f"the nixl transport has one option, the string engine_config: "
                    f"got {name}={value!r}"
                )
        self._spec = spec
        self._workers: list[Worker] = []
        self._agents: dict[Worker, Agent] = {}
        self._expected = 0

    async def start(self, regions: list[Region]) -> bytes:
        def open_agent(worker: Worker, role: str) -> Card:
            self._agents[worker] = Agent(f"akv-{self._spec.name}-{role}", self._spec)
            return self._agents[worker].register(regions)

        self._inbound = receiver = Worker("akv-nixl-receive", self._progress)
        self._writers = [Writer() for _ in range(_WRITERS[self._spec.memory])]
        self._workers = [receiver, *(writer.worker for writer in self._writers)]
        for index, writer in enumerate(self._writers):
            await writer.worker.call(partial(open_agent, writer.worker, f"send{index}"))
            writer.agent = self._agents[writer.worker]
        return msgspec.msgpack.encode(await receiver.call(partial(open_agent, receiver, "receive")))

    async def connect(self, metadata: bytes) -> Connection:
        connection = NixlConnection(self._writers, msgspec.msgpack.decode(metadata, type=Card))
        await connection.open()
        return connection

    def expect(self, writes: int) -> None:
        was_idle, self._expected = not self._expected, writes
        if writes:
            self._inbound.hurry(0 if was_idle else _BUSY_NAP)

    async def close(self) -> None:
        self._expected = 0
        try:
            for worker, agent in self._agents.items():
                await worker.call(agent.destroy)
        finally:
            self.abandon()

    def abandon(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _progress(self) -> int:
        if not self._expected:
            return 0
        with suppress(Exception):  # a broken connection is its writer's to report
            self._agents[self._inbound].progress()
        return 1
