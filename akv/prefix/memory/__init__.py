"""The memory tier: prefixes in this host's memory, for this worker and for its peers.

`arena` has the memory and `layout` arranges pages in it. `index` knows which page has which name,
and evicts. `tier` joins those, and `copies` moves pages in and out for a fetch or a publish.
"""
