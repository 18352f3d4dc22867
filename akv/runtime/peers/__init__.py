"""Sends and receives: admitting them, and carrying out what the protocol core decides."""
