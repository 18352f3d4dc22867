"""The `akv` command."""
