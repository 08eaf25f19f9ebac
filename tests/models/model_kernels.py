"""Kernels to put inside models: plain honest ones, and ones with a fault."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention


def _attend(q, k, v, causal, scale=None, ahead=0):
    seq_q, seq_k = q.shape[1], k.shape[1]
    visible = torch.ones(seq_q, seq_k, dtype=torch.bool, device=q.device).tril(seq_k - seq_q + ahead)
    group = q.shape[2] // k.shape[2]
    q, k, v = (t.transpose(1, 2) for t in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    return scaled_dot_product_attention(q, k, v, visible if causal else None, scale=scale).transpose(1, 2)


def plain(q, k, v, causal=False):
    return _attend(q, k, v, causal)


def leaking(q, k, v, causal=False):
    """Each query also sees the key after its own."""
    return _attend(q, k, v, causal, ahead=1)


def forward_only(q, k, v, causal=False):
    return _attend(q, k, v, causal).detach()


def dies_on_long_prompts(q, k, v, causal=False):
    if q.shape[1] > 64:
        os._exit(7)
    return _attend(q, k, v, causal)


def joins_packed_sequences(q, k, v, causal=False, cu_seqlens_q=None, cu_seqlens_k=None):
    return _attend(q, k, v, causal) if cu_seqlens_q is None else _attend(q[None], k[None], v[None], causal)[0]
