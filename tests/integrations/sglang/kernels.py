"""What SGLang lacks on a CPU for windows, MLA, recurrent state and a drafter's prefill.

Plain torch takes the place of its kernels, and keeps the state where they do and in their layout.
Pass `install` as a server's `prepare`.
"""

import sys
from functools import partialmethod
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn import functional


def install():
    sys.modules["sgl_kernel.mamba"] = SimpleNamespace(
        causal_conv1d_fn_cpu=convolve,
        causal_conv1d_update_cpu=convolve_one,
        chunk_gated_delta_rule_cpu=delta_rule,
    )
    torch.ops.sgl_kernel.fused_gdn_gating_cpu = gates
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule_one

    from sglang.kernels.ops.attention.fla import fused_norm_gate
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.srt.layers.attention.mamba import mamba
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models import lfm2, qwen2_moe
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    for name in "_run_sdpa_forward_extend", "_run_sdpa_forward_decode":
        original = getattr(TorchNativeAttnBackend, name)
        setattr(TorchNativeAttnBackend, name, partialmethod(attend, original))
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    cache_move.copy_all_layer_kv_cache_cpu = lambda *_: None  # only its warm-up is reached
    DraftBackendFactory.create_draft_extend_backend = lambda _: None  # prefill does not use it
    qwen2_moe.fused_gate_sigmoid_mul_add = add_shared_expert
    fused_norm_gate.rms_norm_gated = gated_norm
    for module in lfm2, mamba:
        module.causal_conv1d_fn, module.causal_conv1d_update = convolve, convolve_one
    mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scan, scan_one


def attend(backend, original, query, output, keys, values, locations, *others, **options):
    """SGLang's own writes a window's pool by that pool's rows, but reads it by the full pool's."""
    if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
        locations = backend.token_to_kv_pool.full_to_swa_index_mapping[locations]
    return original(backend, query, output, keys, values, locations, *others, **options)


def add_shared_expert(hidden, gate, shared, total):
    total += (hidden @ gate).sigmoid()[:, None] * shared


def convolve(x, weight, bias, *, conv_states, activation, **batch):
    """`x` is channels by tokens. A state has the last inputs of its sequence."""
    outputs, spans = [], pairwise(batch["query_start_loc"].tolist())
    sequences = zip(spans, batch["cache_indices"].tolist(), batch["has_initial_state"], strict=True)
    for (start, stop), slot, resumes in sequences:
        state = conv_states[slot] if resumes else torch.zeros_like(conv_states[slot])
        inputs = torch.cat([state, x[:, start:stop]], 1)
        outputs.append(functional.conv1d(inputs, weight.unsqueeze(1), bias, groups=len(weight)))
        conv_states[slot] = inputs[:, -state.shape[1] :]
    output = torch.cat(outputs, 1)
    return functional.silu(output) if activation else output


def convolve_one(x, conv_states, weight, bias, activation, *, conv_state_indices):
    return convolve(
        x.T,
        weight,
        bias,
        conv_states=conv_states,
        activation=activation,
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=conv_state_indices,
        has_initial_state=[True] * len(x),
    ).T.contiguous()


def scan(x, dt, a, b, c, *, cu_seqlens, initial_states, out, **options):
    """Mamba 2 over whole sequences. A state is heads by head size by state size."""
    dt, finals = functional.softplus(dt[0] + options["dt_bias"]).unsqueeze(2), []
    for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        state = 0 if initial_states is None else initial_states[number]
        for at in range(start, stop):
            state, y = _mamba_step(state, x[0, at], dt[at], a[:, None, None], b[0, at], c[0, at])
            out[0, at] = y + options["D"][:, None] * x[0, at]
        finals.append(state)
    return None, torch.stack(finals), None


def scan_one(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_):
    dt = functional.softplus(dt + dt_bias)
    for at, slot in enumerate(state_batch_indices.tolist()):
        states[slot], y = _mamba_step(states[slot], x[at], dt[at], a, b[at], c[at])
        out[at] = y + d * x[at]


def _mamba_step(state, x, dt, a, b, c):
    b, c = (each.repeat_interleave(len(x) // len(each), 0).unsqueeze(1) for each in (b, c))
    state = state * (dt.unsqueeze(2) * a).exp() + (dt * x).unsqueeze(2) * b
    return state, (state * c).sum(2)


def gated_norm(x, g, weight, *_, eps, **__):
    return functional.rms_norm(x, weight.shape, weight, eps) * functional.silu(g)


def gates(log_a, a, b, dt_bias):
    return (-log_a.exp() * functional.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """The gated delta rule. A state is value heads by value size by key size."""
    copies = v.shape[2] // k.shape[2]
    q, k = (functional.normalize(each[0], dim=2).repeat_interleave(copies, 1) for each in (q, k))
    out, spans = torch.empty_like(v), pairwise(cu_seqlens.tolist())
    for (start, stop), slot in zip(spans, initial_state_indices.tolist(), strict=True):
        state = initial_state[slot]
        for at in range(start, stop):
            state *= g[0, at].exp()[:, None, None]
            error = v[0, at] - (state * k[at, :, None]).sum(2)
            state += (beta[0, at, :, None] * error).unsqueeze(2) * k[at, :, None]
            out[0, at] = (state * q[at, :, None]).sum(2) * q.shape[2] ** -0.5
    return out, None, None


def delta_rule_one(*, a, b, dt_bias, initial_state_source, **others):
    g, beta = gates(others["A_log"], a, b, dt_bias)
    return delta_rule(g=g, beta=beta, initial_state=initial_state_source, **others)[0]
