"""RDMA cards and GPUs that exist only as the files which the kernel would have for them."""

import resource
from types import SimpleNamespace

from akv_nixl import network, obstacles


class Sysfs:
    """While it is patched in, this process sees only the cards that a test adds."""

    def __init__(self, root, monkeypatch):
        self.root, self._patch = root, monkeypatch.setattr
        for name, folder in ("RDMA_DEVICES", "cards"), ("_VERBS", "verbs"), ("_VERBS_NODES", "dev"):
            self._patch(network, name, root / folder)
        self.lock_at_most(resource.RLIM_INFINITY)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def port(self, card, number=1, state="4: ACTIVE", given=True, gigabits=400):
        """Add or change the port `mlx5_CARD:NUMBER`. A container can open only what is `given`."""
        folder = f"cards/mlx5_{card}/ports/{number}"
        self.write(f"{folder}/state", state)
        self.write(f"{folder}/lid", "0x1")
        self.write(f"{folder}/rate", f"{gigabits} Gb/sec (4X NDR)")
        self.write(f"verbs/uverbs{card}/ibdev", f"mlx5_{card}")
        self.write(f"dev/{f'uverbs{card}' if given else 'rdma_cm'}")

    def pci(self, place, node=0):
        """Add a device with a PCIe 5 x16 link at a place such as "root/switch/slot"."""
        self.write(f"devices/{place}/numa_node", node)
        self.write(f"devices/{place}/max_link_speed", "32.0 GT/s PCIe")
        self.write(f"devices/{place}/max_link_width", 16)
        return self.root / "devices" / place

    def card(self, card, place, node=0, **port):
        self.port(card, **port)
        (self.root / f"cards/mlx5_{card}/device").symlink_to(self.pci(place, node))

    def lock_at_most(self, limit, capabilities="0", users="0 0 4294967295", pinned=0):
        """Show this process that memlock limit, those capabilities and that map of user ids."""
        self.write("status", f"Name:\tpython\nVmPin:\t{pinned >> 10:8} kB\nCapEff:\t{capabilities}")
        self.write("uid_map", users)
        self._patch(obstacles, "_STATUS", self.root / "status")
        self._patch(obstacles, "_USER_IDS", self.root / "uid_map")
        limits = SimpleNamespace(**vars(resource) | {"getrlimit": lambda _: (limit, limit)})
        self._patch(obstacles, "resource", limits)
