"""This rank's place in its server.

A *replica* is the ranks that serve the same requests: all of a server's, or one data-parallel
rank's share of them.
"""

import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel

import akv


def number() -> int:
    """Return the data-parallel rank of this rank's replica."""
    parallel = get_parallel()
    return int(_server_rank() + parallel.attn_dp_rank)  # one of the two is always 0


def leads() -> bool:
    """Whether this is the first rank of its replica."""
    parallel = get_parallel()
    return bool(parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0)


def rank_count() -> int:
    """Count all of the server's ranks, across its data-parallel ranks."""
    parallel = get_parallel()
    return int(parallel.dp_size * parallel.world_group.world_size)


def rank_index() -> int:
    """Number this rank among all of the server's."""
    world = get_parallel().world_group
    return int(_server_rank() * world.world_size + world.rank_in_group)


def new_ranks() -> akv.Ranks | None:
    """Give this rank's replica a process group of akv's own. All ranks must call it together."""
    parallel = get_parallel()
    world, replicas = parallel.world_group, dict[int, list[int]]()
    for rank, replica in zip(
        world.ranks, world.all_gather_object(parallel.attn_dp_rank), strict=True
    ):
        replicas.setdefault(replica, []).append(rank)
    if len(replicas) == world.world_size:
        return None
    groups = {each: dist.new_group(ranks, backend="gloo") for each, ranks in replicas.items()}
    return akv.Ranks(groups[parallel.attn_dp_rank])


def _server_rank() -> int:
    """Each of a server's `--dp-size` ranks has a process group of its own as its world."""
    parallel = get_parallel()
    return int(parallel.dp_rank) if parallel.dp_size > 1 else 0
