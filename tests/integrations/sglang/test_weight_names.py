"""How weights are named and keyed under settings that need a GPU, with SGLang's own config."""

from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

import akv
from akv.integrations.sglang.scope import with_generation
from akv.integrations.sglang.weights import Update, WeightTracker

STORAGE = [
    {"enable_hierarchical_cache": True},
    {"hicache_storage_backend": "file"},
    {"enable_lmcache": True},
    {"enable_unified_cache_external_linker": True},
    {"radix_cache_backend": "a plug-in's"},
]


@pytest.fixture(autouse=True)
def configured():
    alone = SimpleNamespace(all_gather_object=lambda own: [own], world_size=1, rank_in_group=0)
    with get_context().override_server_args(), get_parallel().override(tp_group=alone):
        yield


def started(*drafters, **flags):
    get_context().override("test", **flags)
    model = torch.nn.BatchNorm1d(4)  # it has parameters and persistent buffers
    worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
    return model, WeightTracker(
        SimpleNamespace(tp_worker=worker), akv.Scope(model="m", revision="1"), drafters
    )


def update(weights, tensor):
    weights.begin()
    tensor.data += 1
    weights.on_flush()
    weights.end(Update.IN_MEMORY)


def storage_key(weights):
    key = RadixKey(array("q", [5, 6, 7, 8]), with_generation(None, weights.generation))
    return str(get_storage_hash_str(key, page_size=4))


@pytest.mark.parametrize("flags", STORAGE, ids=lambda flags: next(iter(flags)))
def test_storage_that_outlasts_a_flush_has_other_keys_after_each_update(flags):
    model, weights = started(**flags)
    assert weights.generation is None
    keys = [storage_key(weights)]
    for _ in range(2):
        update(weights, model.weight)
        weights.on_flush()
        keys.append(storage_key(weights))
    assert len(set(keys)) == 3


def test_servers_that_share_storage_share_keys_only_if_their_versions_are_equal():
    def key(version):
        model, weights = started(enable_lmcache=True, enable_eplb=True, weight_version="0")
        update(weights, model.weight)
        get_context().override("test", weight_version=version)
        return storage_key(weights)

    assert key("1") == key("1") != key("2")


def test_without_storage_a_flush_leaves_keys_as_sglang_makes_them():
    model, weights = started()
    update(weights, model.weight)
    assert weights.generation is None


def test_flexkv_is_trusted_until_the_weights_change():
    model, weights = started(enable_flexkv=True)
    weights.begin()
    weights.end(Update.IN_MEMORY)
    assert not weights.mixed_in_flexkv
    update(weights, model.weight)
    assert weights.mixed_in_flexkv


def test_experts_that_eplb_has_moved_are_not_taken_for_an_update():
    model, weights = started(enable_eplb=True)
    name = weights.name
    model.weight.data += 1
    weights.begin()
    weights.end(Update.NOTHING)
    assert (weights.name, weights.generation) == (name, None)


def test_an_update_of_only_a_buffer_changes_the_name():
    model, weights = started()
    name = weights.name
    update(weights, model.running_mean)
    assert weights.name != name


def test_stores_tell_apart_weights_that_have_been_given_one_version():
    def name(step):
        model, weights = started(enable_hierarchical_cache=True, weight_version="0")
        assert weights.stored_as == ""
        weights.begin()
        assert weights.stored_as is None
        model.weight.data += step
        get_context().override("test", weight_version="1")
        weights.end(Update.IN_MEMORY)
        return weights.stored_as

    assert name(1) == name(1) != name(2)


def test_weights_that_have_only_a_version_bypass_the_stores():
    model, weights = started(enable_eplb=True, weight_version="0")
    update(weights, model.weight)
    get_context().override("test", weight_version="1")
    assert weights.name is not None
    assert weights.stored_as is None


def test_an_update_of_only_the_drafter_changes_the_name_in_the_stores():
    drafter = torch.nn.BatchNorm1d(4)
    _, weights = started(drafter, enable_hierarchical_cache=True)
    name = weights.name
    update(weights, torch.zeros(1))
    assert (weights.stored_as, weights.generation) == ("", None)
    update(weights, drafter.weight)
    assert weights.stored_as
    assert weights.generation
    assert weights.name == name


def test_weights_whose_memory_was_given_up_bypass_the_stores_until_an_update():
    _, weights = started()
    weights.on_unload()
    weights.begin()
    weights.end(Update.NOTHING)
    assert weights.stored_as is None
    update(weights, torch.zeros(1))
    assert weights.stored_as == ""
