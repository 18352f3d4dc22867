"""The side that claims pages, and grants its own memory for them to be written into.

`receives` admits a receive and makes a claim on each source. `contact` and `sessions` take the
claims to their senders. For each offer, `wanted` works out what to ask for, and `scheduler` decides
when and how, within the `budget`. `grants` then holds the memory until it is safe.
"""
