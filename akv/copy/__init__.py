"""The copy engines, which move the bytes of grants and know nothing of requests.

The protocol sends an engine `orders`, and gets events back. The `sender` engine cuts each grant
into chunks and writes them, either in place or through staging slots. It keeps its records in
`outgoing`. The `receiver` engine scatters each filled slot into the pages. The two engines tell
each other about chunks and slots with `signals`, which travel on `sockets`. Neither engine starts a
thread: `threads` runs one engine for each inlet or outlet.

A `copier` does the gathers and scatters, on the `host` or on a `device`, with the help of `runs`
and `indices`. The memory of the slots is in `slots`, `shared_slots` and `disposable`. Stores use
the same copiers on an `executor`, and `checksums` hashes a copy's bytes.

Much of this code is shaped by the GIL. While another thread runs Python, a call that releases the
GIL waits 5 ms to get it back. So short calls keep the GIL, and a long call does all that it can.
"""
