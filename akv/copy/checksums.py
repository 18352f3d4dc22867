"""Hashing a copy's bytes as they are in the pages."""

import torch
import xxhash

from akv.cache.device import HOST
from akv.copy.copier import copier_for
from akv.copy.host import host_bytes
from akv.copy.slots import HostSlots
from akv.planning.description import Copy

_HASHED_AT_ONCE = 4 << 20


def checksum(copy: Copy, device: torch.device) -> bytes:
    """Hash the bytes in the order in which they travel. This blocks."""
    scratch = HostSlots(1, min(copy.size, _HASHED_AT_ONCE), device)
    copier, digest, start = copier_for(device, HOST), xxhash.xxh3_128(), 0
    while start < copy.size:
        stop = copy.cut(start, scratch.slot_bytes)
        copier.gather(copy.packed(start, stop, scratch.address))
        digest.update(host_bytes(scratch.address, stop - start).data)
        start = stop
    return digest.digest()
