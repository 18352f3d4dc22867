"""What other connectors need in order to load on the test platform, for `measure_turns`."""
