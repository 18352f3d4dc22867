"""Real workers under load and faults, with every page accounted for. See `__main__`."""
