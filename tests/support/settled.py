"""The fork server's last import. It loads what a runtime would in each child, but for NIXL."""

import gc

import anyio

import akv.api  # noqa: F401
import akv_nixl  # noqa: F401
import akv_tcp  # noqa: F401

anyio.run(anyio.sleep, 0)
gc.freeze()  # or a child's full collection would stall it to walk torch's objects, and copy them
