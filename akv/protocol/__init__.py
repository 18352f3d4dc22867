"""Every decision that akv makes about peers, as a state machine that does no I/O.

Events and the time go in through `core.Core`, and `actions` come out. `receiver/` and `sender/`
hold the two sides, and the files beside them are shared by both. To see why memory is released,
read `states.py`, `request.py`, `receiver/grants.py` and `sender/writes.py`.
"""
