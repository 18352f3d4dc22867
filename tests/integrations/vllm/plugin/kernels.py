"""Plain torch in place of the Triton kernels that run in every step. Importing this installs them.

Triton's interpreter takes about 5 ms for each kernel and request, and more with a large vocabulary.
The kernels that read block tables are left to it, since the tests are about those.
"""

import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import sampler


def gumbel_sample(logits, requests, temperature, seed, pos, apply_temperature, **_):
    scores = logits.to(torch.float32, copy=True)
    for row, request, position in zip(scores, requests.tolist(), pos.tolist(), strict=True):
        if heat := temperature[request].item():
            generator = torch.Generator().manual_seed(hash((seed[request].item(), position)))
            row /= heat if apply_temperature else 1
            row -= torch.empty_like(row).exponential_(generator=generator).log()
    return scores.argmax(-1)


def compute_token_logprobs(logits, token_ids):
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def count_ranks(ranks, logits, _stride, token_ids, _vocabulary, **_):
    ranks[:] = (logits >= logits.gather(-1, token_ids.long().view(-1, 1))).sum(-1)


def prepare_pos_seq_lens(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request in enumerate(requests.tolist()):
        (first, last), done = starts[row : row + 2].tolist(), computed[request].item()
        lengths[row] = done + last - first
        positions[first:last] = torch.arange(done, done + last - first)


def post_update(
    requests,
    computed,
    last,
    counts,
    tokens,
    sampled,
    rejected,
    starts,
    history,
    total,
    new_drafts=None,
    drafts=None,
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        if new_drafts is not None:
            drafts[request] = new_drafts[row]
        for token in tokens[row, : sampled[row]].tolist():
            last[request] = history[request, total[request]] = token
            total[request] += 1
            if counts is not None:
                counts[request, token] += 1
        scheduled = 0 if starts is None else starts[row + 1] - starts[row]
        computed[request] += scheduled - rejected[row]


sampler.gumbel_sample = gumbel_sample  # drafters, which need more of it, keep the original
register_kernels(
    {
        "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p_cpu": apply_top_k_top_p_pytorch,
        "vllm.v1.worker.gpu.input_batch.post_update": post_update,
        "vllm.v1.worker.gpu.input_batch.prepare_pos_seq_lens": prepare_pos_seq_lens,
        "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": count_ranks,
        "vllm.v1.worker.gpu.sample.logprob.compute_token_logprobs": compute_token_logprobs,
    }
)
