"""Real cores, copy engines and caches on a virtual clock, with paths that misbehave."""
