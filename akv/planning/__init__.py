"""The planner, which works out from two layouts and their page tables which bytes go where.

It is pure: it does no I/O, reads no clock and touches no cache memory. Its steps are these:

- `peer_plan` matches the buffers of one source rank with those of one destination rank, once for
  each peer, and sorts the pairs into group plans.
- `assignment` chooses one writer wherever several source ranks have the same bytes.
- `group_plan` turns a range of tokens into *tiles*, which a grant lists, and a tile with its page
  numbers into *blocks*. It uses `units` to find which tokens both ranks have, and `pattern` to find
  where the bytes lie within a page.
- `description` strings one side's blocks together as a `Copy`, which a copy engine cuts up.

For example, take two caches with two layers of one buffer each. A page holds 4 tokens of 100 bytes.
A request of 8 tokens is in the pages `[7, 2]` of the source, and goes to the pages `[3, 4]` of the
destination. One tile covers both pairs of buffers and all 8 units:

    Tile(group=0, first_pair=0, stop_pair=2, first_unit=0, stop_unit=8)

A tile has no page numbers, so it means the same to both sides. Each side's pages make it a block:

    source:       Block(bases=[layer_0, layer_1], offsets=[2800, 800], width=400)
    destination:  Block(bases=[layer_0, layer_1], offsets=[1200, 1600], width=400)

Each block stands for four fragments of 400 bytes, one at each offset from each layer's address. The
nth fragment of the source is copied to the nth fragment of the destination.
"""
