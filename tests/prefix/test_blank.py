"""Publishing tokens that have not been computed."""

import pytest
import torch

import akv
from tests.prefix.prompts import OURS, PROMPT, memory
from tests.support.caches import SCOPE, Kv
from tests.support.devices import device


@pytest.mark.parametrize("axes", ["kv page token head dim", "layer page dim head kv token"])
@pytest.mark.parametrize("computed", [0, 16, 39])
async def test_a_publish_of_more_than_has_been_computed_stores_nothing(
    start, tmp_path, caplog, axes, computed
):
    worker = await start(kv := Kv(axes=axes), path="plain", stores=[memory(), tmp_path])
    for tensor in kv.storage:
        tensor.zero_()
    kv.fill(OURS, computed)
    result = await worker.runtime.publish(PROMPT, OURS)
    assert (result.tokens, result.shortfall, worker.leased) == (0, "not_computed", 0)
    assert "give tokens= only what has been computed" in caplog.text
    assert await worker.runtime.lookup(PROMPT) == 0
    await worker.runtime.publish(PROMPT, OURS, tokens=computed)
    assert await worker.runtime.lookup(PROMPT) == computed // 8 * 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
async def test_one_element_in_one_layer_counts_as_computed(dtype):
    layers = torch.zeros(3, 5, 8, 4, device=device())
    layers[2, 4, 7, 3] = 1
    cache = akv.Cache.from_tensors(layers.to(dtype), "layer page token dim")
    async with akv.Runtime(cache, SCOPE, transport="tcp", stores=[memory()]) as runtime:
        assert (await runtime.publish(PROMPT, range(5))).tokens == 40
