"""Attaching akv's stores to a scheduler's HiCache, as it starts or later."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from sglang.srt.runtime_context import get_disagg, get_parallel, get_spec

import akv
from akv.integrations.common import Options, Worker
from akv.integrations.sglang import BACKEND, hooks, network, replica
from akv.integrations.sglang.hicache.host import cache_of
from akv.integrations.sglang.hicache.storage import HostStores, StoreCalls
from akv.integrations.sglang.metrics import metrics_of
from akv.integrations.sglang.scope import drafter_name
from akv.integrations.sglang.updates import WeightHooks

_Original = Callable[..., Any]

_CONTROLLER = "mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"
_TREE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
# What SGLang needs to load the back end, and to use its zero-copy interface.
_LOADING = {"module_path": __name__, "class_name": "AkvStorage", "interface_v1": 1}
_SGLANGS_OWN = {*_LOADING, "backend_name", "allocator", "file_storage_path"}


class StorageHooks:
    """Gives the storage back end the scheduler, which SGLang does not. Making this applies hooks.

    It must be made before the scheduler is.
    """

    _cache: akv.Cache
    _scope: akv.Scope  # of the weights that it started with

    def __init__(self, weights: WeightHooks) -> None:
        weights.for_stores = True
        self._weights = weights
        self._scheduler: Any = None  # once it has made all of its host pools
        self._ranks: akv.Ranks | None = None
        self._waiting: list[tuple[StoreCalls, Options]] = []
        hooks.apply(
            {
                f"{_CONTROLLER}.parse_storage_backend_extra_config": _complete_config,
                f"{_TREE}.check_hicache_events": _check_runtime,
                # akv needs all hashes before a call's pages, and these two would leave some out.
                f"{_TREE}.get_prefix_hash_values": _hashes_through_node,
                f"{_CONTROLLER}.trim_prefetch_full_head": _trim_head,
                "managers.scheduler.Scheduler.init_weight_updater": self._start,
            }
        )

    def attach(self, storage: StoreCalls, options: Options) -> None:
        """Start the stores. At start-up that waits, since SGLang adds a drafter's pools later."""
        if self._scheduler is None:
            self._waiting.append((storage, options))
        elif get_parallel().pp_size > 1:
            # The ranks start together, and SGLang asks a stage only once the one before has ended.
            raise akv.ConfigError(
                "a server with --pp-size cannot attach akv's stores while it runs: "
                "start it with --hicache-storage-backend dynamic"
            )
        else:
            storage.serve(self._open(options))

    def _start(self, original: _Original, scheduler: Any) -> None:
        self._cache = cache_of(scheduler)
        self._scope = _scope(self._weights.follow(scheduler).scope)
        self._scheduler, self._ranks = scheduler, replica.new_ranks()
        while self._waiting:
            storage, options = self._waiting.pop()
            storage.serve(self._open(options))
        original(scheduler)

    def _open(self, options: Options) -> HostStores:
        scheduler, weights = self._scheduler, self._weights.follow(self._scheduler)
        cache, index = self._cache, replica.rank_index()
        split = get_disagg()
        if split.disaggregation_mode != "null" and split.disaggregation_transfer_backend == BACKEND:
            index += replica.rank_count()  # a fixed port's first numbers are that back end's
        worker = Worker(cache, self._scope, options, index=index, ranks=self._ranks)
        worker.start()
        assert worker.runtime is not None
        assert cache.page_tokens is not None
        schemes = {str(store.url).partition("://")[0].lower() for store in options.stores}
        return HostStores(
            worker,
            weights,
            scheduler.tree_cache.host_pool_group.page_size,
            cache.page_tokens,
            options.load_timeout,
            metrics_of(scheduler, worker, index),
            keep_fetched=schemes - {"peer"} == {"memory"},
            hint_source=_hint_source(worker.runtime) if "memory" in schemes else None,
        )


class AkvStorage(StoreCalls):
    """The class that SGLang's factory makes each time that the back end is attached.

    Raises:
        ConfigError: The options are wrong, or akv cannot store this server's cache safely.
    """

    server: ClassVar[StorageHooks | None] = None

    def __init__(self, config: Any, _arguments: Any = None) -> None:
        super().__init__()
        if self.server is None or config.extra_config["backend_name"] != BACKEND:
            raise akv.ConfigError(
                "akv must follow a server's weights from its start: start the server with "
                """--hicache-storage-backend-extra-config '{"backend_name": "akv"}', """
                "and with akv in SGLANG_PLUGINS if you set that"
            )
        given = config.extra_config
        options = network.load_options({key: given[key] for key in given.keys() - _SGLANGS_OWN})
        if not options.stores:
            raise akv.ConfigError(
                """akv's storage back end has no stores: add "stores": ["/a/directory"] to """
                "--hicache-storage-backend-extra-config, or set AKV_STORES"
            )
        self.server.attach(self, options)


def install(server_args: Any, weights: WeightHooks) -> None:
    """Apply the hooks, unless that has been done.

    Raises:
        ConfigError: A hook did not take, or the server's arguments do not suit the back end.
    """
    if server_args.disaggregation_decode_enable_offload_kvcache:  # it gives no page's position
        raise akv.ConfigError(
            "akv's storage back end does not support SGLang's "
            "--disaggregation-decode-enable-offload-kvcache"
        )
    if AkvStorage.server is None:
        AkvStorage.server = StorageHooks(weights)


def _complete_config(original: _Original, text: str | None) -> Any:
    """Fill in what akv's back end always needs. The last value asks for each page's prefix."""
    config, *timing, with_prefixes = original(text)
    if config.get("backend_name") == BACKEND:
        return config | _LOADING, *timing, True
    return config, *timing, with_prefixes


def _check_runtime(original: _Original, tree: Any, *arguments: Any, **options: Any) -> Any:
    """Stop the scheduler at its next step if the runtime has failed."""
    if isinstance(storage := tree.cache_controller.storage_backend, AkvStorage):
        storage.check()
    return original(tree, *arguments, **options)


def _hashes_through_node(original: _Original, tree: Any, node: Any) -> list[str]:
    """List the hashes before a prefetch that starts after `node`. SGLang omits that node's own."""
    hashes: list[str] = original(tree, node)
    if isinstance(tree.cache_controller.storage_backend, AkvStorage):
        own = tree.tree_core.get_hash_values(node)
        if hashes[-1:] != own[-1:]:
            return [*hashes, *own]
    return hashes


def _trim_head(original: _Original, controller: Any, operation: Any, tokens: int) -> None:
    """When a prefetch leaves out its first pages, count them as part of its prefix."""
    hashes = operation.hash_value
    original(controller, operation, tokens)
    if isinstance(controller.storage_backend, AkvStorage):
        trimmed = hashes[: len(hashes) - len(operation.hash_value)]
        operation.prefix_keys = [*(operation.prefix_keys or ()), *trimmed]


def _hint_source(runtime: akv.BlockingRuntime) -> dict[str, Any] | None:
    if not replica.leads():
        return None
    return {
        "dp_rank": replica.number(),
        "capabilities": ["router_hint"],
        "source_control_endpoint": runtime.call(lambda own: own.address),
    }


def _scope(scope: akv.Scope) -> akv.Scope:
    """Keep these entries apart from those that are named by real tokens, and name the drafter."""
    drafter = drafter_name() if get_spec().speculative_algorithm else None
    extra = scope.extra | {"pages": "named by HiCache's hashes", "drafter": drafter}
    return dataclasses.replace(scope, extra=extra)
