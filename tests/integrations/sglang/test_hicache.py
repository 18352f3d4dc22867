"""Real servers whose HiCache keeps its prefixes in akv's stores, against a server without one."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.sglang import kernels
from tests.integrations.sglang.adapters import pin_no_memory, with_adapter
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import (
    PAGE,
    Server,
    answer_of,
    routed,
    running,
    save_model,
)
from tests.integrations.sglang.test_kinds import MODELS, drafters_keys
from tests.integrations.sglang.test_plugin import break_the_core
from tests.integrations.sglang.test_plugin_parallel import TWO_STAGES, allow_data_parallelism
from tests.integrations.sglang.test_plugin_updates import KEYS, update
from tests.support.inference import free_port, new_prompt, same, until

HICACHE = """--enable-hierarchical-cache --hicache-io-backend direct
    --hicache-storage-prefetch-policy wait_complete"""
LENGTH, WHOLE = 150, 144  # of a prompt, and of its complete pages


def config(*stores, **options):
    given = {"backend_name": "akv", "prefetch_threshold": PAGE} | options
    return json.dumps(given | ({"stores": list(map(str, stores))} if stores else {}))


def flags(*stores, attached=True, **options):
    backend = ["--hicache-storage-backend", "dynamic"] if attached else []
    extra = "--hicache-storage-backend-extra-config", config(*stores, **options)
    return *HICACHE.split(), *backend, *extra


def ask(server, prompt, **options):
    """Return the answer and how many tokens came from storage, once the backups are over."""
    replies = server.generate(prompt, **options)
    until(server.is_empty)
    details = replies[0]["meta_info"].get("cached_tokens_details") or {}
    return answer_of(replies), details.get("storage", 0)


def stored(server, prompt, **options):
    """As `ask`, with nothing in the server's own caches."""
    server.wipe()
    server.ask(wipe_host)
    return ask(server, prompt, **options)


def wipe_host(rank):
    for entry in rank.scheduler.tree_cache.host_pool_group.entries:
        entry.host_pool.kv_buffer.zero_()


def attach(server, extra):
    body = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config_json": extra,
    }
    return server.http.put("/hicache/storage-backend", json=body)


def entries(store):
    return {file for file in store.rglob("*") if file.is_file() and len(file.name) > 60}


@pytest.fixture(scope="module")
def store(logs):
    return logs / "store"


@pytest.fixture(scope="module")
def servers(logs, model, store):
    """They differ in their ranks, their host layouts, and the weights of their adapter "tuned"."""

    def server(name, seed, *own, **options):
        lora = with_adapter(logs / "adapter", seed)
        return Server(logs / f"{name}.log", model, None, *own, *lora, **options)

    whole = server("whole", 0, *flags(store), "--enable-metrics", prepare=pin_no_memory)
    with running(whole):
        own = *flags(attached=False), "--hicache-mem-layout", "layer_first"
        with running(server("split", 1, *own, tp=2, prepare=pin_no_memory)) as [split]:
            assert attach(split, config(store)).is_success
            yield whole, split


def test_a_prefix_comes_back_from_the_store_after_a_flush(servers, single):
    server, prompt = servers[0], new_prompt(LENGTH)
    cold = same(single.complete(prompt))
    assert ask(server, prompt) == (cold, 0)
    assert stored(server, prompt) == (cold, WHOLE)


def test_servers_of_other_sizes_and_layouts_continue_each_others_conversations(servers, single):
    whole, split = servers
    prompt = new_prompt(LENGTH)
    [(output, _)], _ = ask(whole, prompt, tokens=40)
    second = prompt + output + new_prompt(100)
    assert ask(split, second) == (same(single.complete(second)), 176)
    third = second + new_prompt(20)  # its first 176 tokens are in the server's own cache
    assert ask(whole, third) == (same(single.complete(third)), 288 - 176)


def test_many_requests_at_once_get_their_own_prefixes(servers, single):
    whole, split = servers
    prompts = [new_prompt(40 + 13 * number) for number in range(16)]
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(split.complete, prompts))
        until(split.is_empty)
        replies = list(clients.map(whole.generate, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert answer_of(reply) == same(single.complete(prompt))
        assert reply[0]["meta_info"]["cached_tokens"] == (len(prompt) - 1) // PAGE * PAGE


def test_salts_keys_and_adapters_keep_their_own_entries(servers):
    server, prompt = servers[0], new_prompt(LENGTH)
    [lora_id] = server.ask(lora_ids)[0]
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    kinds += [{"lora_path": "tuned"}, {"extra_key": lora_id}]
    first = [stored(server, prompt, **kind) for kind in kinds]
    assert [tokens for _, tokens in first] == [0] * len(kinds)
    again = [stored(server, prompt, **kind) for kind in kinds]
    assert again == [(same(answer), WHOLE) for answer, _ in first]


def lora_ids(rank):
    return list(rank.scheduler.tp_worker.model_runner.lora_manager.loras)


def test_adapters_with_one_name_and_path_and_other_weights_share_nothing(servers):
    whole, split = servers
    assert whole.ask(lora_ids)[0] == split.ask(lora_ids)[0]
    prompt = new_prompt(LENGTH)
    answer, _ = ask(whole, prompt, lora_path="tuned")
    other, tokens = ask(split, prompt, lora_path="tuned")
    assert tokens == 0
    assert other != same(answer)


def test_a_damaged_entry_only_shortens_the_hit(servers, store, single):
    whole, split = servers
    prompt = new_prompt(LENGTH)
    ask(whole, prompt[:81], tokens=1)
    before = entries(store)
    ask(whole, prompt[:97], tokens=1)
    (damaged, _) = entries(store) - before  # one head of the sixth page, and so one rank's
    ask(whole, prompt)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"junk")
    cold = same(single.complete(prompt))
    assert stored(split, prompt) == (cold, 80)
    assert stored(split, prompt) == (cold, WHOLE)


def trimmed_prefetch(rank):
    from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import PrefetchOperation

    operation = PrefetchOperation(CacheRequestHandle("id", 0), [], prefix_keys=["a"])
    operation.hash_value = ["b", "c", "d"]
    rank.scheduler.tree_cache.cache_controller.trim_prefetch_full_head(operation, 2 * PAGE)
    return operation.prefix_keys, operation.hash_value


def test_a_prefetch_that_leaves_out_its_first_pages_keeps_its_place_in_the_prompt(servers):
    assert servers[0].ask(trimmed_prefetch) == [(["a", "b", "c"], ["d"])]


def test_both_sets_of_metrics_count_the_calls(servers):
    server, prompt = servers[0], new_prompt(LENGTH)

    def total(name):
        found = re.findall(rf"(?m)^sglang:{name}{{.*}} (.+)", server.http.get("/metrics").text)
        return sum(map(float, found))

    ask(server, prompt)
    stored(server, prompt)
    [statistics] = server.ask(Rank.statistics)
    for name in "prefetch_pgs_sum", "backup_pgs_sum", "prefetch_bandwidth_sum":
        until(lambda name=name: total(name) > 0)
    until(lambda: total("akv_moved_bytes_total") == sum(statistics.bytes.values()))


def test_stores_are_detached_and_attached_while_the_server_runs(servers, store, single):
    split, prompt = servers[1], new_prompt(LENGTH)
    cold = same(single.complete(prompt))
    ask(split, prompt)
    assert split.http.delete("/hicache/storage-backend").is_success
    assert stored(split, prompt) == (cold, 0)
    assert "has no stores" in attach(split, config()).text
    assert "did you mean 'stores'" in attach(split, config(store=str(store))).text
    assert attach(split, config(f"redis://127.0.0.1:{free_port()}")).is_success  # which is down
    assert [stored(split, prompt) for _ in range(2)] == [(cold, 0)] * 2
    assert split.http.delete("/hicache/storage-backend").is_success
    assert attach(split, config(store)).is_success
    assert stored(split, prompt) == (cold, WHOLE)


def test_sglangs_call_to_clear_its_storage_empties_the_store(servers, store):
    whole, split = servers
    ask(whole, prompt := new_prompt(LENGTH))
    assert entries(store)
    split.post("/hicache/storage-backend/clear")
    assert not entries(store)
    assert [stored(whole, prompt)[1] for _ in range(2)] == [0, WHOLE]


def test_an_update_of_the_weights_leaves_older_entries_behind(servers, model, single):
    """This comes last of the tests that share servers, because it changes one."""
    whole, split = servers
    prompt, outlived = new_prompt(LENGTH), new_prompt(LENGTH)
    cold, _ = ask(whole, prompt)
    with ThreadPoolExecutor() as client:
        with whole.stopping_after(1):
            request = client.submit(whole.complete, outlived, tokens=400)
            until(whole.is_held)
            paused = client.submit(whole.post, "/pause_generation", mode="in_place")
        paused.result()
        keys = torch.randn_like(load_file(model / "model.safetensors")[KEYS])
        update(keys, whole, idle=False, flush_cache=False)
        assert not request.done()
        whole.post("/continue_generation")
        [(output, _)] = request.result()
    updated, tokens = stored(whole, prompt)
    assert tokens == 0
    assert updated != same(cold)
    assert stored(whole, prompt) == (same(updated), WHOLE)
    # The request that both weights computed has left nothing wrong for either.
    assert stored(whole, outlived + output)[1] == 0
    assert stored(split, outlived + output)[0] == same(single.complete(outlived + output))
    assert stored(split, prompt) == (same(cold), WHOLE)


def test_servers_take_prefixes_from_each_others_memory(tmp_path, model, single):
    port, memory = free_port(), "memory://?max_bytes=16MiB"
    own = flags(memory, listen=f"tcp://127.0.0.1:{port}")
    first = Server(tmp_path / "first.log", model, None, *own)
    second = Server(
        tmp_path / "second.log", model, None, *flags(memory, f"peer://127.0.0.1:{port}"), tp=2
    )
    with running(first, second):
        prompt = new_prompt(LENGTH)
        cold = same(single.complete(prompt))
        ask(first, prompt)
        assert stored(first, prompt) == (cold, WHOLE)
        assert ask(second, prompt) == (cold, WHOLE)

        # The first server knows of the second only from a router's hint.
        [source] = second.http.get("/server_info").json()["kv_hint_sources"]
        other = new_prompt(LENGTH)
        ask(second, other)
        hinted = ask(first, other, kv_hints=hint(source["source_control_endpoint"]))
        assert hinted == (same(single.complete(other)), WHOLE)
        assert stored(first, prompt, kv_hints=hint("no address")) == (cold, WHOLE)

        unshared = new_prompt(LENGTH)
        ask(first, unshared)
        first.signal(signal.SIGSTOP)
        assert ask(second, unshared) == (same(single.complete(unshared)), 0)
        assert stored(second, prompt) == (cold, WHOLE)  # it has kept what it fetched
        second.post("/hicache/storage-backend/clear")
        assert stored(second, prompt) == (cold, 0)

        # A runtime that fails during a fetch from a peer may never release the pages.
        first.signal(signal.SIGCONT)
        ask(second, last := new_prompt(LENGTH))
        first.ask(break_the_core)
        with pytest.raises((httpx.TransportError, AssertionError)):
            first.generate(last, kv_hints=hint(source["source_control_endpoint"]))
        until(lambda: not first.alive)
        assert "akv's runtime has failed" in first.log.read_text()


def hint(source):
    action = {"action_id": "1", "action_type": "kv.fetch", "action_version": "1.0"}
    action["payload"] = {"source_control_endpoint": source}
    return {"protocol_version": "0.1", "message_id": "1", "actions": [action]}


@pytest.mark.parametrize("in_memory", [False, True], ids=["directory", "memory"])
def test_pipeline_stages_store_their_own_layers(tmp_path, model, single, in_memory):
    store = "memory://?max_bytes=16MiB" if in_memory else tmp_path / "store"
    own = *flags(store), *TWO_STAGES
    with running(Server(tmp_path / "staged.log", model, None, *own, tp=2)) as [server]:
        prompt = new_prompt(LENGTH)
        cold = same(single.complete(prompt))
        assert ask(server, prompt) == (cold, 0)
        assert stored(server, prompt) == (cold, WHOLE)
        assert server.http.delete("/hicache/storage-backend").is_success
        assert "with --pp-size cannot attach" in attach(server, config(store)).text
        assert stored(server, prompt) == (cold, 0)


def test_data_parallel_ranks_share_prefixes(tmp_path):
    qwen = save_model(tmp_path / "model", "qwen3")
    own = *flags(tmp_path / "store"), "--enable-dp-lm-head", "--attn-dp-size", "2"
    server = Server(tmp_path / "dp.log", qwen, None, *own, tp=2, prepare=allow_data_parallelism)
    with running(server):
        prompt = new_prompt(LENGTH)
        cold, _ = ask(server, prompt, routed_dp_rank=0)
        assert ask(server, prompt, routed_dp_rank=1) == (same(cold), WHOLE)


def test_latents_in_pages_of_one_token_pass_through_a_host_pool_that_only_stages(tmp_path):
    deepseek = save_model(tmp_path / "model", "deepseek_v3", **MODELS["deepseek_v3"])
    own = *flags(tmp_path / "store"), "--page-size", "1", "--chunked-prefill-size", "512"
    own += "--hicache-host-memory-mode", "buffer_only"
    server = Server(tmp_path / "mla.log", deepseek, None, *own, tp=2, prepare=kernels.install)
    with running(server):
        prompt = new_prompt(300)  # SGLang stores and fetches it in three batches
        cold, _ = ask(server, prompt)
        until(server.is_empty)
        server.post("/flush_cache")
        server.ask(wipe_host)
        assert ask(server, prompt) == (same(cold), 299)


def test_an_eagle_drafters_pages_are_served_only_for_the_same_next_token(tmp_path, model):
    """A CPU has no kernels to verify drafts with, so each request ends with its first token."""
    drafter = save_model(tmp_path / "drafter", seed=1)
    settings = json.loads((drafter / "config.json").read_text())
    settings["architectures"] = ["LlamaForCausalLMEagle"]
    (drafter / "config.json").write_text(json.dumps(settings))
    own = f"""--speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps 1
        --speculative-num-draft-tokens 2 --speculative-draft-model-path {drafter}
        --speculative-draft-load-format dummy --disable-overlap-schedule""".split()
    own += flags(tmp_path / "store")
    with running(Server(tmp_path / "eagle.log", model, None, *own, prepare=kernels.install)) as [s]:
        prompt = new_prompt(LENGTH)
        cold, _ = ask(s, prompt, tokens=1)
        [computed] = s.ask(drafters_keys)
        s.ask(wipe_drafter)
        assert stored(s, prompt, tokens=1) == (same(cold), WHOLE)
        [fetched] = s.ask(drafters_keys)
        assert sum(row in computed for row in fetched) >= WHOLE
        other = [*prompt[:96], prompt[96] - 1, *prompt[97:]]
        assert stored(s, other, tokens=1)[1] == 96 - PAGE


def wipe_drafter(rank):
    for tensor in rank.scheduler.draft_worker.primary_draft_kv_pool.k_buffer:
        tensor.zero_()


def test_a_model_with_a_sliding_window_is_refused_by_name(tmp_path):
    gemma = save_model(tmp_path / "model", "gemma3_text", **MODELS["gemma3_text"])
    own = flags(tmp_path / "store")
    server = Server(tmp_path / "window.log", gemma, None, *own, prepare=kernels.install)
    with pytest.raises(AssertionError), running(server):
        pass
    assert "does not support SGLang's pool 'swa'" in server.log.read_text()


def test_one_server_has_both_back_ends_on_fixed_ports(tmp_path, model, single):
    port = free_port()
    variables = {"AKV_STORES": str(tmp_path / "store"), "AKV_LISTEN": f"tcp://127.0.0.1:{port}"}
    own = *flags(), "--enable-metrics"
    prefill = Server(tmp_path / "prefill.log", model, "prefill", *own, tp=2, environment=variables)
    decode = Server(tmp_path / "decode.log", model, "decode")
    with running(prefill, decode), routed(prefill, decode) as pair:
        ports = re.findall(r"runtime_started.*?127.0.0.1:(\d+)", prefill.log.read_text())
        assert sorted(map(int, ports)) == list(range(port, port + 4))
        prompt = new_prompt(LENGTH)
        for cached in 0, WHOLE:  # only prefill has the key's extra hash, and the two still pair
            replies = pair.router.generate(prompt, extra_key="a")
            assert answer_of(replies) == same(single.complete(prompt))
            assert replies[0]["meta_info"]["cached_tokens"] == cached
            prefill.wipe()
        prefill.signal(signal.SIGTERM)
        until(lambda: not prefill.alive)


def test_prefill_finds_the_tokens_that_decode_has_generated(tmp_path, model, single):
    own, caching = flags(tmp_path / "store"), "--disaggregation-decode-enable-radix-cache"
    prefill = Server(tmp_path / "prefill.log", model, "prefill", *own)
    decode = Server(tmp_path / "decode.log", model, "decode", *own, caching)
    with running(prefill, decode), routed(prefill, decode) as pair:
        prompt = new_prompt(LENGTH)
        [(output, _)] = pair.router.complete(prompt, tokens=60)
        prefill.wipe()
        decode.wipe()
        replies = pair.router.generate(second := prompt + output + new_prompt(30))
        assert answer_of(replies) == same(single.complete(second))
        assert replies[0]["meta_info"]["cached_tokens"] == 208


def test_a_server_that_did_not_name_akv_at_its_start_cannot_attach_it(tmp_path, model):
    with running(Server(tmp_path / "other.log", model, None, *HICACHE.split())) as [server]:
        module = "akv.integrations.sglang.hicache.attachment"
        extra = config(tmp_path / "store", module_path=module, class_name="AkvStorage")
        assert "must follow a server's weights from its start" in attach(server, extra).text
