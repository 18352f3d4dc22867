"""The side that claims pages, and grants its own memory for them to be written into.

`receives` admits a receive and makes a claim on each source, and `sessions` takes the claims to
their senders. For each offer, `scheduler` decides when and how to grant it, within the `budget`.
`grants` then holds the memory until it is safe. `records` has the state that they share.
"""
