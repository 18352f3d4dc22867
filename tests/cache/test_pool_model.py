"""Random calls on a pool, against a model that looks at every page each time."""

import asyncio
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

import akv

POLICIES = [None, None, 0, 1, 2, "pack", "spread"]


class Model:
    def __init__(self, domains):
        self.domains, self.allocated, self.leases = domains, set(), Counter()

    def free(self, domain=None):
        busy = self.allocated | set(+self.leases)
        return [p for p, d in enumerate(self.domains) if p not in busy and domain in (None, d)]

    def choose(self, count, policy):
        if policy == "pack":
            policy = max(range(3), key=lambda domain: len(self.free(domain)))
        if policy == "spread":
            rounds = itertools.zip_longest(*map(self.free, range(3)))
            chosen = sorted([p for each in rounds for p in each if p is not None][:count])
        else:
            chosen = self.free(policy)[:count]
        return chosen if len(chosen) == count else None


def cache_of(domains):
    buffers = akv.Buffers([torch.zeros(len(domains), 1, 1)], "page token dim")
    return akv.Cache(akv.Group(buffers, domains=domains))


def draw_domains(draw, size):
    run = draw.choice([1, 2, size // 3])
    return [page // run % 3 for page in range(size)]


@pytest.mark.parametrize("size", [9, 64, 65, 700, 4200])
async def test_the_lowest_free_pages_are_chosen_and_counted(size):
    draw = random.Random(size)
    model = Model(draw_domains(draw, size))
    cache = cache_of(model.domains)
    pool, requests, leases = akv.PagePool(cache), [], []
    for _ in range(250 if size < 1000 else 80):
        call = draw.choice(["allocate", "resize", "resize", "free", "lease", "release"])
        count, policy = draw.randint(1, size // 3), draw.choice(POLICIES)
        if call in ("allocate", "resize"):
            old = requests.pop() if call == "resize" and requests else []
            model.allocated -= set(old[count:])
            packed = model.domains[old[0]] if old and policy == "pack" else policy
            added = model.choose(max(count - len(old), 0), packed)
            try:
                new = await pool.resize(old, count, history=0, domain=policy, wait=False)
                assert new == old[:count] + added
            except (akv.OverloadedError, akv.PageError):
                assert added is None
                new = old
            model.allocated |= set(new)
            requests.insert(0, new)
        elif call == "free" and requests:  # some of a request, which fragments the pool
            freed = set(draw.sample(pages := requests.pop(), draw.randint(0, len(pages))))
            pool.free(list(freed))
            model.allocated -= freed
            requests.append([page for page in pages if page not in freed])
        elif call == "lease":
            pages = draw.choices(range(size), k=count)
            leases.append((cache.internals.leases.lease((np.array(pages),), writes=False), pages))
            model.leases.update(pages)
        elif leases:
            lease, pages = leases.pop(draw.randrange(len(leases)))
            cache.internals.leases.release(lease)
            model.leases.subtract(pages)
        assert pool.free_by_domain() == {domain: len(model.free(domain)) for domain in range(3)}
        assert (pool.free_pages, cache.leased_pages) == (len(model.free()), len(+model.leases))


@pytest.mark.parametrize("seed", range(4))
async def test_no_call_waits_while_it_could_go_on(seed):
    draw = random.Random(seed)
    cache = cache_of(domains := draw_domains(draw, 30))
    pool, requests, leases, calls = akv.PagePool(cache), [], [], {}

    def fits(old, count, policy):
        free = pool.free_by_domain()
        if policy == "pack":
            policy = domains[old[0]] if old else max(free, key=free.get)
        return count <= free.get(policy, pool.free_pages)

    for _ in range(300):
        action = draw.choice(["resize", "resize", "resize", "free", "lease", "release", "cancel"])
        if action == "resize":
            old = requests.pop() if requests and draw.random() < 0.5 else []
            count, policy = draw.randint(1, 6), draw.choice(POLICIES)
            call = pool.resize(old, len(old) + count, history=0, domain=policy)
            calls[asyncio.create_task(call)] = old, count, policy
        elif action == "free" and requests:
            pool.free(requests.pop(0))
        elif action == "lease":
            leases.append(
                cache.internals.leases.lease((np.array([draw.randrange(30)]),), writes=False)
            )
        elif action == "release" and leases:
            cache.internals.leases.release(leases.pop(0))
        elif calls:  # just when it may have been woken
            if requests:
                pool.free(requests.pop(0))
            draw.choice(list(calls)).cancel()
        for _ in range(len(calls) + 2):
            await asyncio.sleep(0)
        for task in [task for task in calls if task.done()]:
            old, *_ = calls.pop(task)
            requests.append(old if task.cancelled() else task.result())
        assert not any(fits(*call) for call in calls.values())
        owned = [*itertools.chain(*requests, *(old for old, *_ in calls.values()))]
        assert sorted(owned) == cache.internals.leases.spaces[0].allocated.nonzero()[0].tolist()
    for task in calls:
        task.cancel()


async def test_a_waiting_resize_goes_before_an_allocation_that_has_waited_longer():
    pool = akv.PagePool(cache_of([0, 0]))
    running, over = await pool.allocate(1), await pool.allocate(1)
    new = asyncio.create_task(pool.allocate(1))
    growing = asyncio.create_task(pool.resize(running, 2, history=1))
    await asyncio.sleep(0)
    pool.free(over)
    await asyncio.wait([new, growing], return_when=asyncio.FIRST_COMPLETED)
    assert (growing.done(), new.done()) == (True, False)
    new.cancel()


async def test_a_resize_takes_the_page_that_it_drops_once_that_is_released():
    buffers = akv.Buffers([torch.zeros(2, 1, 1)], "page token dim")
    cache = akv.Cache(akv.Group(buffers, window=2))
    pool = akv.PagePool(cache)
    pages = await pool.allocate(2, history=0)
    lease = cache.internals.leases.lease((np.array(pages[:1]),), writes=False)
    moving = asyncio.create_task(pool.resize(pages, 3, history=2))
    await asyncio.sleep(0)
    assert not moving.done()
    cache.internals.leases.release(lease)
    assert await moving == [akv.NO_PAGE, 1, 0]


async def test_a_packed_allocation_wakes_for_a_domain_that_is_new(monkeypatch):
    monkeypatch.setattr("akv.cache.reservation.numa_nodes", list)
    cache = akv.Cache.from_tensors(akv.Reservation((8, 1, 1024), torch.float32), "page token dim")
    await cache.grow(range(1))
    waiting = asyncio.create_task(akv.PagePool(cache).allocate(2, domain="pack"))
    await cache.grow(range(4, 6), domain=1)
    assert await waiting == [4, 5]
