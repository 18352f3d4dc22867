"""Finding and fetching prefixes in other workers' memory tiers.

`remote` asks one worker, `sources` chooses among several, and `receives` moves the pages.
"""
