"""Which server has which keys, and reading that from a cluster's replies."""

from collections import Counter
from dataclasses import dataclass, field

from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from akv_stores.redis.connection import ErrorReply
from akv_stores.redis.settings import ServerAddress


@dataclass
class Topology:
    """The servers of a store, as one of them or a sentinel has described them.

    Attributes:
        owners: The primary for each of a cluster's hash slots, or just the one server.
        guides: The cluster's nodes or the sentinels, any of which can describe the servers again.
        members: The guides' ids, which unlike their addresses are never given to another server.
        hostnames: Those that a cluster's nodes announce beside their addresses.
        partial: It is a cluster that will not list its slots, so they are learnt from redirections.
    """

    owners: list[ServerAddress]
    guides: list[ServerAddress] = field(default_factory=list)
    members: set[bytes] = field(default_factory=set)
    hostnames: dict[ServerAddress, str] = field(default_factory=dict)
    partial: bool = False

    @classmethod
    def of_cluster(cls, slots: object, asked: ServerAddress) -> "Topology | None":
        """Read a reply to `CLUSTER SLOTS`. A slot with no owner is left to the node `asked`."""
        if not isinstance(slots, list) or not slots:
            return None
        topology, guides = cls([asked] * SLOTS), dict[ServerAddress, None]()
        for each in slots:
            match each:
                case [int(first), int(last), *nodes] if nodes and 0 <= first <= last < SLOTS:
                    addresses = [topology._read_node(node, asked) for node in nodes]
                    topology.owners[first : last + 1] = addresses[:1] * (last + 1 - first)
                    guides |= dict.fromkeys(addresses)
                case _:
                    raise exceptions.InvalidResponse("the cluster's list of slots is malformed")
        topology.guides = list(guides)
        return topology

    def owner(self, key: bytes) -> ServerAddress:
        return self.owners[key_slot(key, len(self.owners))]

    def move(self, key: bytes, owner: ServerAddress) -> None:
        if len(self.owners) < SLOTS:
            self.owners, self.partial = self.owners * SLOTS, True
        self.owners[key_slot(key)] = owner

    def shares(self, prefix: bytes) -> dict[ServerAddress, float]:
        """Say what part of the keys with this prefix each server has."""
        tag, closed, _ = prefix.partition(b"{")[2].partition(b"}")
        if tag and closed:  # a hash tag puts all of them into one slot
            return {self.owner(prefix): 1.0}
        return {owner: slots / len(self.owners) for owner, slots in Counter(self.owners).items()}

    def _read_node(self, node: object, asked: ServerAddress) -> ServerAddress:
        match node:
            case [bytes() | None as host, int(port), *rest]:
                self.members.update(each for each in rest[:1] if isinstance(each, bytes))
                more = fields_of(rest[1]) if len(rest) > 1 else {}
                host = more.get(b"ip") if host == b"?" else host
                address = ServerAddress(host.decode() if host else asked.host, port)
                if hostname := more.get(b"hostname"):
                    self.hostnames[address] = hostname.decode()
                return address
        raise exceptions.InvalidResponse("the cluster's description of a node is malformed")


def redirected_to(reply: ErrorReply, asked: ServerAddress) -> ServerAddress:
    """Read `MOVED slot host:port` or `ASK`. With no host, it is that of the node that was asked."""
    host, _, port = reply.rpartition(b" ")[2].rpartition(b":")
    return ServerAddress(host.strip(b"[]?").decode() or asked.host, int(port))


def fields_of(reply: object) -> dict[bytes, bytes]:
    """Read an array in which names and values alternate."""
    if not isinstance(reply, list):
        raise exceptions.InvalidResponse(f"expected an array, not {type(reply).__name__}")
    pairs = zip(reply[::2], reply[1::2], strict=True)
    return {name: value for name, value in pairs if type(name) is type(value) is bytes}
