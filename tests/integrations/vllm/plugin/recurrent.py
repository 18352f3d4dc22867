"""Mamba 2's and short convolutions' kernels, in plain torch. Importing this installs them."""

from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus


def convolve_one_token(x, states, weight, bias, activation, blocks, starts, null_block):
    """`states` is (block, channel, column), and has each channel's latest inputs."""
    blocks, history = blocks.flatten().long(), weight.size(1) - 1
    inputs = torch.cat([states[blocks, :, :history], x[..., None]], -1)
    states[blocks, :, :history] = inputs[..., 1:]
    output = (inputs * weight).sum(-1) + (0 if bias is None else bias)
    return silu(output) if activation else output


def advance(state, x, step, decay, write, read, skip):
    """Take one token. `write` and `read` are Mamba's B and C, which heads share in groups."""
    write, read = (
        each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (write, read)
    )
    state.mul_((step[..., None] * decay).exp()).add_((step * x)[..., None] * write)
    return (state * read).sum(-1) + skip * x


def scan(out, states, x, steps, decay, write, read, skip, gate, starts, saved=None, chunks=None):
    ends = {} if saved is None else {end - 1: at for at, end in enumerate(chunks[1:].tolist())}
    for state, (first, last) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(first, last):
            step, rates = steps[t, :, None], decay[:, None, None]
            out[t] = advance(state, x[t], step, rates, write[t], read[t], skip[:, None])
            if t in ends:
                saved[ends[t]] = state


def update(
    states, x, steps, decay, write, read, skip, gate, bias, _, before, after, null, out, *__
):
    pairs = zip(before.flatten().tolist(), after.flatten().tolist(), strict=True)
    for t, (old, new) in enumerate(pairs):
        state = states[old].clone()
        out[t] = advance(state, x[t], softplus(steps[t] + bias), decay, write[t], read[t], skip)
        states[new] = state


torch.ops._C.causal_conv1d_update_cpu_vec = convolve_one_token
torch.ops._C.mamba_chunk_scan_fwd_cpu = scan
torch.ops._C.selective_state_update_cpu = update
