"""Looking into a worker's memory tier, which has no public way to show its pins or its sends."""

from collections import Counter

import numpy as np

from tests.chaos.memory import PAGE_BYTES


class TierProbe:
    def __init__(self, runtime):
        self._runtime, self._tier = runtime, runtime._lifetime.stores.memory
        self._tallied = Counter()

    def pinned_bytes(self):
        """A page that has been unpinned too often counts as well."""
        return int(np.count_nonzero(self._tier._indexes[0]._pins)) * PAGE_BYTES

    def tally(self):
        """Count the pages that have been evicted or fetched since the last call."""
        stores, total = dict(self._runtime.statistics().stores), Counter()
        total["evicted"] = stores["memory://"].evicted_bytes // PAGE_BYTES
        for name, counts in stores.items():
            origin = {"memory://": "own_hits", "peer://": "hint_hits"}.get(name, "peer_hits")
            total[origin] += counts.fetched_bytes // PAGE_BYTES
        new, self._tallied = total - self._tallied, total
        return new

    def watch_sends(self, on_start, on_changed):
        """Call `on_start` with each send to a peer, and `on_changed` if its pages do not last.

        A reader's checks are not enough. If its receive fails, it does not look at the pages, which
        may by then have been sent another prompt's cache.
        """
        admission = self._runtime._lifetime.services[1].admission
        usual = admission.send

        def send(ticket, pages, *options):
            (table,) = pages.values()
            before, transfer = self._glimpse(table), usual(ticket, pages, *options)

            def compare():
                if changed := np.count_nonzero(self._glimpse(table) != before):
                    on_changed(changed)

            transfer.internals.release_callbacks.append(compare)  # it runs before akv's own
            on_start(transfer)
            return transfer

        admission.send = send

    def _glimpse(self, table):
        """The first word of each of these pages."""
        view = self._tier.cache.views[0]
        return view.tensor.numpy()[tuple(table if axis == "page" else 0 for axis in view.axes)]
