"""`akv bench`: akv beside bare NIXL. `docs/performance.md` has the method."""
