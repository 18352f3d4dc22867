"""Reservations through CUDA's virtual memory calls, here with host memory behind them."""

import asyncio
import errno
import gc
import sys

import pytest
import torch

import akv
from akv.cache import device_memory, elastic, reservation
from tests.support.cuda_driver import GRANULE, Driver, Work
from tests.support.workers import fails, pause, until

PAGE = GRANULE * 3 // 4


@pytest.fixture
def driver(monkeypatch):
    driver = Driver(granules=8)
    monkeypatch.setattr(device_memory, "_driver", lambda: driver)
    monkeypatch.setattr(reservation, "_memory_for", device_memory.DeviceMemory)
    return driver


def reserve(pages=18):
    memory = akv.Reservation((pages, PAGE // 4), torch.int32)
    return memory, akv.Cache.from_tensors(memory, "page token")


async def test_any_aligned_part_of_a_range_can_go_and_the_rest_keeps_its_bytes(driver):
    memory, cache = reserve()
    assert (memory.alignment, driver.used) == (4, 0)
    await fails(akv.PageError, cache.grow(range(2)), "multiples of 4 pages")
    await cache.grow(range(8))
    await cache.grow(range(16, 18))  # it ends in the middle of a granule
    assert driver.used == 8 * GRANULE
    assert not memory.tensor(range(8)).any()
    memory.tensor(range(8)).fill_(5)
    await cache.shrink(range(4))
    await cache.shrink(range(16, 18))
    assert driver.used == 3 * GRANULE
    await cache.grow(range(4))
    assert memory.tensor(range(8))[:, -1].tolist() == [0] * 4 + [5] * 4


async def test_a_device_that_fills_up_halfway_changes_nothing(driver):
    _, cache = reserve()
    await cache.grow(range(4))
    with pytest.raises(OSError, match="cuMemCreate failed: CUDA_ERROR_OUT_OF_MEMORY") as raised:
        await cache.grow(range(4, 12))
    assert (raised.value.errno, driver.used) == (errno.ENOMEM, 3 * GRANULE)
    await cache.grow(range(4, 8))


async def test_the_memory_goes_with_its_last_view(driver):
    memory, cache = reserve()
    await cache.grow(range(4))
    view = memory.tensor(range(1, 2))
    del memory, cache
    await asyncio.sleep(0)  # the change's task lets go of them
    gc.collect()
    await pause()
    assert view.add_(1).sum() == PAGE // 4
    del view
    await until(lambda: gc.collect() >= 0 and not driver.reserved)
    assert driver.used == 0


async def test_a_shrink_waits_for_the_work_that_is_queued_on_the_device(driver, monkeypatch):
    work, (_, cache) = Work(), reserve()
    monkeypatch.setattr(elastic, "mark", lambda _: work.mark)
    await cache.grow(range(4))
    shrinking = asyncio.create_task(cache.shrink(range(4)))
    await pause()
    assert driver.used == 3 * GRANULE
    work.end()
    await shrinking
    assert driver.used == 0


@pytest.mark.parametrize("call", ["query", "wait"])
async def test_a_shrink_whose_wait_fails_unmaps_nothing(driver, monkeypatch, call):
    work, (_, cache) = Work(), reserve()
    monkeypatch.setattr(elastic, "mark", lambda _: work.mark)
    await cache.grow(range(4))
    work.end(failing=call)
    await fails(RuntimeError, cache.shrink(range(4)), "CUDA error")
    assert (driver.used, akv.PagePool(cache).free_pages) == (3 * GRANULE, 4)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(reservation, "_memory_for", device_memory.DeviceMemory)
    with pytest.raises(akv.ConfigError, match=r"akv-runtime\[cuda\]"):
        reserve()


@pytest.mark.parametrize("device", ["meta", "cuda:99", "nonsense", None])
def test_a_device_that_cannot_be_used_is_refused(device):
    with pytest.raises(akv.LayoutError, match="device"):
        akv.Reservation((4, 1024), torch.int32, device)
