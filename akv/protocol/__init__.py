"""Every decision that akv makes about a transfer. Pure: events and the time in, actions out."""
