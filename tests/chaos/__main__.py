"""Run workers under load, while killing, freezing, restarting and cutting them off.

transfers       receives that succeeded, each checked word by word
faults          kills, freezes, restarts and cut links; `mid_write` of them were seen to take
                effect with a write partly landed, and for `mid_fetch` of those it was a fetch's
spared          requests with long timeouts that succeeded, and had to: no fault hit their own two
                workers, or only a brief freeze or cut did
wronged         such requests that failed
corrupt         checks that failed: a receive or a fetch with wrong bytes, or a change to a free
                page, to another owner's, or to a tier's page under a send
leaked          bytes still leased, held or pinned 15 s after the faults, or after a worker's drain
recovery_p99_s  from a failed outcome to its release, less the time for which the holder itself was
                frozen
fetches         those that were not cancelled, each checked word by word; `cut_short` of them had a
                shortfall
evicted         pages that the memory tiers evicted
own_hits        pages that were fetched from the worker's own tier; `hint_hits` came from a worker
                that only a hint named, and `peer_hits` from a `peer://` entry

The paths are local (shared-slots, or cuda-ipc on a GPU), tcp (nixl, over TCP) and plain (tcp). A
worker fails if a session of its uses another. With `--path verbs`, workers use nixl over this
host's RDMA ports alone, and no link is cut.

The exit status is 0 if nothing is corrupt, leaked or wronged, recovery is within 5 s, no worker
failed, and each path saw evictions, hits of each kind and a fetch cut short. A worker fails if a
fetch or a publish does, other than by cancellation, or if a peer does not serve it after the
faults. In the emulated RDMA guest, every time but `--seconds` is stretched by one factor.
"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import ExitStack

from tests.chaos import report
from tests.chaos.cluster import BRIEF_SENDS, PAGES, SETTINGS, UNSTAGED, Cluster
from tests.chaos.config import PATHS, VERBS, Config, default_device
from tests.chaos.excuses import is_excused
from tests.chaos.member import Record, WorkerError, say
from tests.chaos.network import Network, UnavailableError, loopback_address
from tests.chaos.schedule import KINDS, WORKERS, schedule
from tests.rdma.ports import active_ports
from tests.support.ports import free_ports

_PROGRESS_EVERY = 10


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--seconds", type=float, default=60, help="how long the faults go on (default: 60)")
    add("--seed", type=int, default=0, help="fixes the schedule of faults (default: 0)")
    add(
        "--path",
        choices=[*PATHS, VERBS],
        action="append",
        help="may be repeated (default: all but verbs, at once)",
    )
    add("--fault", choices=KINDS, action="append", help="may be repeated (default: all)")
    add(
        "--device",
        default=default_device(),
        help="where the pages are, such as cuda (default: cpu)",
    )
    add("--loopback", action="store_true", help="make no namespaces, and so cut no links")
    add("--free-on-timeout", action="store_true", help="reuse pages at the outcome: this must fail")
    add("--fail-together", action="store_true", help="spread each failure: this must fail too")
    add("--bug", help="plant a bug from tests/chaos/bugs.py in every worker")
    add("--json", action="store_true", help="print one JSON object")
    add("--verbose", action="store_true", help="show each fault, and the workers' logs")
    options = parser.parse_args()
    if VERBS in (options.path or ()) and not active_ports():
        parser.error("this host has no active RDMA port: run this under python -m tests.rdma.guest")
    return options


def make_networks(options, paths, stack):
    """Return a network for each path that can have one, and a line that says how that went."""
    remote = [path for path in paths if path not in ("local", VERBS)]
    if options.loopback or not remote:
        return {}, "not cut: all workers share one network namespace"
    try:
        networks = {}
        for path in remote:
            networks[path] = Network(WORKERS)
            stack.callback(networks[path].close)
    except UnavailableError as error:
        return {}, f"not cut: no network namespaces, so all workers are on loopback ({error})"
    return networks, f"cut between network namespaces on {' and '.join(remote)}"


def places_for(path, network):
    for number in range(WORKERS):
        if path == VERBS:
            address = active_ports()[0].address
            place = {"listen": f"tcp://{address}:{free_ports(1)[0]}"}
            place["options"] = {"peers": [address], "insecure": True}
        elif network is None:
            place = {"listen": loopback_address(PATHS.index(path) * WORKERS + number)}
        else:
            place = {"listen": network.address(number), "namespace": network.namespaces[number]}
            place["options"] = network.options
        yield place


def configs_for(options, path, network):
    """Each worker has the next one or two as `peer://` entries. Only hints lead to the others."""
    places = list(places_for(path, network))
    names = "free_on_timeout", "fail_together", "bug", "verbose", "device"
    modes = {name: getattr(options, name) for name in names}
    for number, place in enumerate(places):
        following = (places * 2)[number + 1 : number + 2 + number % 2]
        place["peers"] = tuple(each["listen"] for each in following)
        place["constants"] = BRIEF_SENDS if number % 2 else {}
        settings = SETTINGS | UNSTAGED if number < WORKERS // 2 else SETTINGS
        yield Config(f"{path}-{number}", path, pages=PAGES, settings=settings, **place, **modes)


async def exercise(cluster, faults, seconds, record, all_started):
    try:
        await cluster.start()
        await all_started.wait()
        await cluster.run(faults, seconds)
        await cluster.finish()
    except* WorkerError as errors:
        while isinstance(errors, ExceptionGroup):
            errors = errors.exceptions[0]
        record.failures.append(str(errors))
        say(f"FAILED: {errors}")
    finally:
        await cluster.abort()


def has_wronged(record):
    return any(each.error and not is_excused(each, record.spells) for each in record.patients)


async def watch(runs, records, options):
    """Show progress until the runs are over, or there is no point in going on."""
    began = shown = time.monotonic()
    while not all(run.done() for run in runs):
        await asyncio.wait(runs, timeout=0.1)
        corrupt = sum(len(record.corruptions) for record in records)
        planted = options.free_on_timeout or options.bug
        if any(record.failures for record in records) or (corrupt and planted):
            return
        if options.fail_together and any(map(has_wronged, records)):
            return
        if (now := time.monotonic()) >= shown + _PROGRESS_EVERY:
            transfers, shown = sum(record.counts["transfers"] for record in records), now
            faults = sum(len(record.spells) for record in records)
            say(f"{now - began:.0f} s: {transfers} transfers, {faults} faults, {corrupt} corrupt")


async def run(options, records, networks):
    runs, all_started = [], asyncio.Barrier(len(records))
    async with asyncio.TaskGroup() as tasks:
        for path, record in records.items():
            network = networks.get(path)
            configs = list(configs_for(options, path, network))
            cluster = Cluster(configs, record, network, f"{options.seed} {path} load")
            faults = schedule(
                options.seed, path, options.seconds, links=bool(network), kinds=options.fault
            )
            work = exercise(cluster, faults, options.seconds, record, all_started)
            runs.append(tasks.create_task(work))
        await watch(runs, records.values(), options)
        for each in runs:
            each.cancel()


def main():
    options, began = parse(), time.monotonic()
    records = {path: Record() for path in options.path or PATHS}
    with ExitStack() as stack:
        networks, links = make_networks(options, records, stack)
        say(f"links: {links}")
        asyncio.run(run(options, records, networks))
    about = {"seed": options.seed, "elapsed_s": round(time.monotonic() - began, 1)}
    figures = report.build(records, **about, namespaces=bool(networks), links=links)
    print(json.dumps(figures) if options.json else report.table(figures))
    return 0 if figures["passed"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
