"""What a full directory keeps of a prompt."""

import akv
from tests.support.servers import PATIENT


async def test_a_prompt_that_is_larger_than_the_limit_keeps_its_head(start, tmp_path):
    store = akv.StoreSettings(tmp_path, timeout=PATIENT, options={"max_bytes": "256Ki"})
    worker, prompt = await start(path="plain", stores=[store]), akv.Prompt(range(400))
    worker.kv.fill(range(50), 400)
    stored = (await worker.runtime.publish(prompt, range(50))).tokens
    assert 0 < await worker.runtime.lookup(prompt) == stored < 400
