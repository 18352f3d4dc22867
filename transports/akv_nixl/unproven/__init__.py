"""The path over a back end other than UCX, such as libfabric. It trusts that with very little.

Nothing shows that destroying such an agent stops a write, so the path is given only slots that are
thrown away with their agent. And libfabric reports a write as done before it has arrived. So each
write carries a notification, the receiver counts those, and the writer reads that count back.
"""

import itertools

from akv.backends import Path, Region, Revocation, Transport, TransportSpec
from akv_nixl.unproven.agent import GuardedAgent
from akv_nixl.unproven.inlet import CountingInlet
from akv_nixl.unproven.outlet import CheckingOutlet
from akv_nixl.unproven.suspects import Suspects


def create(spec: TransportSpec, backend: str) -> Transport:
    numbers, suspects = itertools.count(), Suspects()

    def agent(regions: list[Region]) -> GuardedAgent:
        return GuardedAgent(f"akv-{spec.name}-{next(numbers)}", backend, regions)

    path = Path(
        name=f"nixl-{backend.lower()}",
        shared=True,  # an agent takes 32 MiB for each EFA device
        revocation=Revocation.UNPROVEN,
        open_inlet=lambda regions: CountingInlet(agent(regions)),
        open_outlet=lambda regions: CheckingOutlet(agent(regions), suspects),
    )
    return Transport([path], "cpu", shared_slots=True)
