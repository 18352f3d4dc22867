"""Assembly, the ZeroMQ channel, and the tasks that carry out what the protocol core decides."""
