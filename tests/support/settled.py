"""The fork server's last import."""

import gc

gc.freeze()  # or a child's full collection would stall it to walk torch's objects, and copy them
