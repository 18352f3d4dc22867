"""An SGLang plug-in for the places where SGLang takes a GPU for granted."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    # SGLang's own NIXL back end has no setting for a cache that is in host memory.
    target = "sglang.srt.disaggregation.nixl.transport._mem_kind"
    HookRegistry.register(target, lambda device: "DRAM", HookType.REPLACE)
    allow_hicache()


def allow_hicache():
    """Leave host pools unpinned, and give `--hicache-io-backend direct` its copies in torch."""
    from sglang.srt.mem_cache.pool_host import common, dsa, mha, mla

    common._cuda_host_register = lambda *_: None
    for module in dsa, mha, mla:
        module.transfer_kv_direct = _copy_rows
        module.transfer_kv_all_layer_direct_lf_pf = _copy_to_pages
        module.transfer_kv_per_layer_direct_pf_lf = _copy_from_pages


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _copy_to_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """The sources are all layers of the first destination, and then all of the next."""
    layers = [each[:, layer] for each in dst_ptrs for layer in range(each.shape[1])]
    for source, pages in zip(src_ptrs, layers, strict=True):
        pages[dst_indices // page_size, dst_indices % page_size] = source[src_indices]


def _copy_from_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for pages, rows in zip(src_ptrs, dst_ptrs, strict=True):
        rows[dst_indices] = pages[src_indices // page_size, layer_id, src_indices % page_size]
