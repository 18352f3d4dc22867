"""From layouts and page tables to ranges of bytes. Pure: no I/O, no clock, no memory touched."""
