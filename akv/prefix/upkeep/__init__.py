"""Showing, verifying and removing what the tiers hold.

`admin` has the calls. `shared` does the work in a directory, Redis or S3, and `memory` in a memory
tier.
"""
