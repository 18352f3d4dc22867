"""The processes that the parts start. Each is the sender or the receiver of a measurement."""
