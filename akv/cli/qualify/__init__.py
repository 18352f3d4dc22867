"""`akv qualify`: proving akv's guarantees on the user's own hosts, devices and network.

The command's process imports no torch, and calls three workers. The *keeper* is the one whose
memory must stay safe. The *victim* is frozen or killed, and the *neighbour* is a healthy writer
beside it. Between two hosts, the host that listens runs the keeper.

The checks are in `faults` and `transfers`, and run in the command's process. `worker`, `side` and
`tap` run in the workers.
"""
