"""`akv doctor`: what this host has, the path that a transfer takes on it, and what to fix."""
