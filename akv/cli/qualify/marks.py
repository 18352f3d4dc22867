"""The top two bits of every byte say where it came from, so that one stray byte is recognised."""

from enum import IntEnum

MARK_BITS = 0xC0


class Mark(IntEnum):
    BLANK = 0x00  # a receiver's memory before a transfer, and once it has come back
    SENDER = 0x40
    NEIGHBOUR = 0x80
    OVERWRITTEN = 0xC0  # a sender's memory once it has come back
