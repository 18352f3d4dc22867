"""Checking from the packets alone that no receive succeeds without its writers' reports."""

from collections import defaultdict

from akv.protocol import wire
from akv.protocol.messages import (
    Batch,
    ClaimMessage,
    FinishMessage,
    GrantMessage,
    ReportMessage,
    WriteResult,
)
from tests.simulation.checks import require


class Wiretap:
    """Grants and claims are known by their receiver's endpoint and their number."""

    def __init__(self):
        self._early = {}  # the last grant that came with each claim
        self._latest = defaultdict(dict)  # for each claim, the last grant of each list of tiles
        self._done = set()

    def hear(self, speaker, to, data):
        packet = wire.decode(data)
        for message in packet.messages if isinstance(packet, Batch) else ():
            match message:
                case ClaimMessage():
                    self._early[packet.session, message.claim] = message.early
                case GrantMessage():
                    latest, tiles = self._latest[speaker, message.claim], tuple(message.tiles)
                    latest[tiles] = max(latest.get(tiles, 0), message.grant)
                case ReportMessage(result=WriteResult.DONE):
                    self._done.add((to.decode(), message.grant))
                case FinishMessage():
                    grants = list(self._latest[speaker, message.claim].values())
                    if not grants and (early := self._early[packet.session, message.claim]):
                        grants = [early.grant]
                    reported = all((speaker, grant) in self._done for grant in grants)
                    require(reported, "a receive succeeded without its writer's report")
