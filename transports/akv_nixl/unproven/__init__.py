"""The path over a back end other than UCX, such as libfabric, which akv trusts very little.

Nothing shows that destroying such an agent stops a write, so the path is given only slots that are
thrown away with their agent. Also, libfabric reports a write as done before it has arrived. So each
write carries a notification, the receiver counts those, and the writer reads that count back.
"""

import itertools

from akv.backends import Path, Region, Revocation, Transport, TransportSpec
from akv_nixl.unproven.agent import UnprovenAgent
from akv_nixl.unproven.backoff import ProbeBackoff
from akv_nixl.unproven.inlet import CountingInlet
from akv_nixl.unproven.outlet import CheckingOutlet


def create(spec: TransportSpec, backend: str) -> Transport:
    numbers, backoff = itertools.count(), ProbeBackoff()

    def agent(regions: list[Region]) -> UnprovenAgent:
        return UnprovenAgent(f"akv-{spec.name}-{next(numbers)}", backend, regions)

    path = Path(
        name=f"nixl-{backend.lower()}",
        shared=True,  # an agent takes 32 MiB for each EFA device
        revocation=Revocation.UNPROVEN,
        open_inlet=lambda regions: CountingInlet(agent(regions)),
        open_outlet=lambda regions: CheckingOutlet(agent(regions), backoff),
    )
    return Transport([path], "cpu", shared_slots=True)
