"""The ZeroMQ sockets that carry control messages, and the keys that protect them."""
