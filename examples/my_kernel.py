"""A plain attention kernel, to try attnbench on: `attnbench verify examples/my_kernel.py:attention`."""

import torch


def attention(q, k, v, softmax_scale=None, causal=False):
    """q, k and v are (batch, seq, heads, dim). The keywords that it names are the features that get tested."""
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    group = q.shape[2] // k.shape[2]
    keys, values = (x.float().repeat_interleave(group, dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * scale
    if causal:
        # The last query sees every key. With more queries than keys, the first ones see none, and give 0.
        seq_q, seq_k = scores.shape[-2:]
        hidden = torch.ones(seq_q, seq_k, dtype=torch.bool, device=q.device).triu(seq_k - seq_q + 1)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    else:
        weights = scores.softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype)
