"""The copy engine: gathers, scatters, staging slots, and the threads that move chunks."""
