import numpy as np
import pytest
import torch

import akv
from akv.cache.scope import meaning_of
from tests.support.caches import AXES, SCOPE

PLAIN = "page token head dim"


def buffers(cache):
    return {(buffer.layer, buffer.role): buffer for buffer in cache.internals.layout.buffers}


def test_a_cache_reports_its_geometry():
    cache = akv.Cache.from_tensors([torch.zeros(2, 10, 16, 3, 64) for _ in range(4)], AXES)
    assert (cache.pages, cache.page_tokens, cache.page_bytes) == (10, 16, 4 * 2 * 16 * 3 * 64 * 4)
    assert cache.device.type == "cpu"


def test_addresses_come_from_strides():
    whole = torch.zeros(12, 5, 2, 4, 3, 10, dtype=torch.bfloat16)
    view = whole[1::2, 1:4, ..., :8]
    cache = akv.Cache.from_tensors(view, "page layer kv token head dim", first_layer=7)
    buffer = buffers(cache)[9, "value"]
    head, dim = buffer.axes
    address = buffer.address + 3 * buffer.page_stride + 2 * buffer.token_stride
    assert address + head.stride + 5 * dim.stride == view[3, 2, 1, 2, 1, 5].data_ptr()
    assert len(buffers(cache)) == 6
    assert len(cache.internals.memory.regions()) == 1


def test_keys_and_values_may_be_pairs_of_different_widths():
    layers = [(torch.zeros(4, 2, 1, 8), torch.zeros(4, 2, 1, 4))]
    cache = akv.Cache.from_tensors(layers, PLAIN)
    assert {key: b.shape["dim"] for key, b in buffers(cache).items()} == {
        (0, "key"): 8,
        (0, "value"): 4,
    }


def test_interleaved_buffers_do_not_count_as_overlapping():
    whole = torch.zeros(8, 4, 2, 16)
    assert akv.Cache.from_tensors([(whole[..., ::2], whole[..., 1::2])], PLAIN).pages == 8


def overlapping():
    whole, array = torch.zeros(9, 4, 2, 8), np.zeros((9, 4, 2, 8), np.float32)
    return {
        "the same tensor twice": [whole, whole],
        "shifted views": [whole[:8], whole[1:]],
        "two storages on one allocation": [torch.from_numpy(a) for a in (array[:8], array[1:])],
        "an expanded tensor": [whole[:1].expand(8, 4, 2, 8)],
    }


@pytest.mark.parametrize("name", overlapping())
def test_overlapping_buffers_are_refused(name):
    with pytest.raises(akv.LayoutError, match="overlap"):
        akv.Cache.from_tensors(overlapping()[name], PLAIN)


@pytest.mark.parametrize(
    ("layers", "axes", "cause"),
    [
        ([], PLAIN, "at least one tensor"),
        (None, PLAIN, "NoneType"),
        ([torch.zeros(4, 2)], ["page", "token"], "must be a string"),
        ([torch.zeros(4, 2)], "page dim", "no axis is named 'token'"),
        ([torch.zeros(4, 2, 2)], "page token token", "no axis twice"),
        ([torch.zeros(4, 2, 8)], PLAIN, r"shape \(4, 2, 8\)"),
        ([torch.zeros(3, 4, 2, 1, 8)], AXES, "kv axis"),
        ([np.zeros((4, 2, 1, 8))], PLAIN, "ndarray"),
        ([torch.zeros(0, 2, 1, 8)], PLAIN, "empty"),
        ([torch.zeros(4, 2, 1, 8, device="meta")], PLAIN, "meta"),
        ([torch.zeros(4, 2, 1, 8), torch.zeros(5, 2, 1, 8)], PLAIN, "page axis has size 4"),
        ([torch.zeros(4, 2, 1, 8), torch.zeros(4, 3, 1, 8)], PLAIN, "token axis has size 2"),
    ],
)
def test_tensors_that_are_no_cache_are_refused(layers, axes, cause):
    with pytest.raises(akv.LayoutError, match=cause):
        akv.Cache.from_tensors(layers, axes)


def digest(scope=SCOPE, shape=(2, 8, 4, 2, 8), axes=AXES, dtype=torch.float32):
    cache = akv.Cache.from_tensors([torch.zeros(shape, dtype=dtype)], axes)
    return akv.Runtime(cache, scope).digest


def test_every_field_of_the_scope_and_the_geometry_changes_the_digest():
    fields = akv.Scope.__dataclass_fields__
    digests = [digest(akv.Scope(**{"model": "toy", "revision": "1", f: "x"})) for f in fields]
    digests += [digest(), digest(dtype=torch.int32), digest(shape=(2, 8, 4, 4, 4))]
    assert len(set(digests)) == len(fields) + 3


def test_pool_size_page_size_and_axis_order_leave_the_digest_alone():
    assert digest() == digest(shape=(5, 2, 2, 16, 8), axes="page head kv token dim")


def test_the_order_of_a_mapping_leaves_the_digest_alone():
    one, other = (
        akv.Scope(model="m", revision="r", rope=rope)
        for rope in ({"a": 1, "b": 2}, {"b": 2, "a": 1})
    )
    assert digest(one) == digest(other)


@pytest.mark.parametrize("fields", [{"revision": None}, {"model": ""}, {"rope": object()}])
def test_a_scope_must_be_data(fields):
    with pytest.raises(akv.ConfigError, match=next(iter(fields))):
        akv.Scope(**{"model": "m", "revision": "r"} | fields)


def test_a_scope_is_known_by_its_values_when_it_was_made():
    def meaning(rope):
        return meaning_of(akv.Scope(model="m", revision="r", rope=rope), [])

    assert meaning({"theta": [10000.0], "kind": 1}) == meaning({"kind": 1, "theta": (10000,)})
    values = None, float("inf"), float("nan"), 1, 1.5, True
    assert len({meaning([value])["rope"] for value in values}) == len(values)
    scope = akv.Scope(model="m", revision="r", rope=(rope := {"theta": 1}))
    rope["theta"] = 2
    assert meaning_of(scope, []) == meaning({"theta": 1})
