"""`Runtime` itself: its configuration, its lifetime, and the I/O around the protocol core."""
