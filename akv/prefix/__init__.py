"""Prefixes in shared stores: their names and format, and lookup, fetch and publish."""
