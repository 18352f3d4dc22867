"""Sharing prefixes through stores: lookup, fetch and publish.

`stores` admits each call. `job` leases and releases its pages, and `fetch` and `publish` move them
through the `slots` of a `tier`. `slices` cuts pages into entries, `catalog` names them, and
`entries` has their format.
"""
