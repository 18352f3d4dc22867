"""akv's plain TCP transport."""
