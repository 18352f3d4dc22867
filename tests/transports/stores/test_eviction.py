"""What a full directory keeps of a prompt."""

import threading

import akv
from akv.backends import StoreSpec
from akv.conformance.lending import StoreDriver, new_names
from akv_stores import directory
from tests.support.servers import PATIENT


async def test_a_prompt_that_is_larger_than_the_limit_keeps_its_head(start, tmp_path):
    store = akv.StoreSettings(tmp_path, timeout=PATIENT, options={"max_bytes": "256Ki"})
    worker, prompt = await start(path="plain", stores=[store]), akv.Prompt(range(400))
    worker.kv.fill(range(50), 400)
    stored = (await worker.runtime.publish(prompt, range(50))).tokens
    assert 0 < await worker.runtime.lookup(prompt) == stored < 400


async def test_a_directory_reports_on_the_loop_what_it_evicts_and_not_what_is_deleted(tmp_path):
    store = directory.create(StoreSpec(tmp_path.as_uri(), PATIENT, {"max_bytes": "256Ki"}))
    reports, lent, names = [], StoreDriver(store, PATIENT), new_names(100)
    store.on_evicted(lambda gone: reports.append((threading.current_thread(), gone)))
    await lent.start()
    try:
        await lent.write(names, [b"value"] * len(names))
        missing = [name for name, has in zip(names, await lent.has(names), strict=True) if not has]
        await store.delete(names[-3:])
    finally:
        await store.close()
    assert [name for _, gone in reports for name in gone] == missing != []
    assert {thread for thread, _ in reports} == {threading.current_thread()}
