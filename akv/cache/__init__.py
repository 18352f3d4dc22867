"""What a cache is, and who may touch its pages.

- Describing a cache: the user builds `buffers`, a `group` of those and a `cache` of groups. Each
  buffer becomes one of the `views`, which `overlap` checks. `layout` is the same description as
  plain data for peers, and `scope` says what the bytes mean. The rest of akv reaches a cache
  through `internals`, and checks its callers' page tables with `pages`.
- Protecting pages: a transfer takes a lease from the table in `leases`, which counts it in the page
  `space` of each group. One lock, in `guard`, covers all of that.
- Allocating pages: `pool` is the optional allocator. It finds pages in `free`, chooses among them
  in `placement`, and queues the calls that must wait in `waiting`.
- Growing and shrinking: a `reservation` holds addresses, on the host or in `device_memory`.
  `elastic` puts memory behind them, and has each runtime register that through `registrars`.

The other files are small tools for these.
"""
