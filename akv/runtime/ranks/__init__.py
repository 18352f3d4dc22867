"""The ranks of one engine: starting them together, and agreeing on each transfer's outcome."""
