"""The one factor by which time limits stretch, and loads shrink, in the emulated RDMA guest.

Everywhere else it is 1, and that includes a host with a real RDMA card.
"""

import os

from tests.rdma.guest import MARK

EMULATED = MARK in os.environ
SLOWDOWN = 8 if EMULATED else 1
