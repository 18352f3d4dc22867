"""Real cores and real caches on a virtual clock, with a network and a transport that misbehave."""
