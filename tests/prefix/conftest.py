import pytest

import akv
from tests.prefix.prompts import OURS, PROMPT, settled


@pytest.fixture
def stocked(start, store):
    """Starts a worker whose store has `PROMPT`. A batch has three entries."""

    async def stocked(kv=None, *, settings=(), **limits):
        stores, settings = [akv.StoreSettings(store.url, **limits)], dict(settings)
        worker = await start(
            kv, path="plain", stores=stores, slot_bytes=4096, staging_bytes=0, **settings
        )
        worker.kv.fill(OURS, 40)
        await worker.runtime.publish(PROMPT, OURS)
        await settled(worker)
        return worker

    return stocked
