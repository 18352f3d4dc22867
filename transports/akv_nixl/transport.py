"""The backend contract, met with two agents."""

from contextlib import suppress

import msgspec

from akv.backends import Connection, Region, TransportSpec
from akv_nixl.agent import SEGMENTS, Agent, Card
from akv_nixl.outbound import NixlConnection, Outbound
from akv_nixl.worker import Worker


class NixlTransport:
    """One agent sends and another receives, each on its own thread.

    A long copy out then never delays bytes coming in, and a write in doubt pins only the first.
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

        self._outbound = Outbound()
        self._inbound = Worker("akv-nixl-receive", self._progress)
        self._workers = [sender, receiver] = [self._outbound.worker, self._inbound]
        await sender.call(lambda: open_agent(sender, "send"))
        self._outbound.agent = self._agents[sender]
        return msgspec.msgpack.encode(await receiver.call(lambda: open_agent(receiver, "receive")))

    async def connect(self, metadata: bytes) -> Connection:
        connection = NixlConnection(self._outbound, msgspec.msgpack.decode(metadata, type=Card))
        await connection.open()
        return connection

    def expect(self, writes: int) -> None:
        self._expected = writes
        if writes:
            self._inbound.post(lambda: None)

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
