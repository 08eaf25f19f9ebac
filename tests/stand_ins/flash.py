"""FlashAttention-2, as its own package and inside torch."""

import itertools
import math
from types import SimpleNamespace

import torch

from attnbench.impls.plain import chunked

CU = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def attend(q, k, v, scale, causal, window=(-1, -1), softcap=0.0, lengths=(), **others):
    others.update(zip(CU, lengths, strict=False))
    others.update(softmax_scale=scale, causal=causal, window_size=window, softcap=softcap)
    return chunked(q, k, v, return_lse=True, **others)


def as_version_2(out, lse, causal, window, slopes, q_lens, k_lens, longest):
    """Its LSE is +inf in an empty row, and under a plain causal mask its ALiBi adds slope * key."""
    lse = lse.clone()
    if slopes is not None and (causal or window[1] == 0) and (window[0] < 0 or window[0] >= longest):
        starts = [0, *itertools.accumulate(q_lens)]
        for index, (q_len, k_len) in enumerate(zip(q_lens, k_lens, strict=True)):
            rows = lse[index] if lse.ndim == 3 else lse[:, starts[index] : starts[index + 1]]
            rows += (slopes[index] if slopes.ndim == 2 else slopes)[:, None] * torch.arange(k_len - q_len, k_len)
    return out, lse.masked_fill(lse == -math.inf, math.inf)


# fmt: off
def dense_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
            alibi_slopes=None, deterministic=False, return_attn_probs=False):
    found = attend(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes=alibi_slopes, dropout_p=dropout_p)
    lengths = [q.shape[1]] * len(q), [k.shape[1]] * len(q), k.shape[1]
    return (*as_version_2(*found, causal, window_size, alibi_slopes, *lengths), None) if return_attn_probs else found[0]


def varlen_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
             causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
             return_attn_probs=False, block_table=None):
    pages = {} if block_table is None else {"block_table": block_table, "cache_seqlens": cu_seqlens_k.diff()}
    offsets = (cu_seqlens_q, None if pages else cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    found = attend(q, k, v, softmax_scale, causal, window_size, softcap, offsets, alibi_slopes=alibi_slopes, **pages)
    lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), max_seqlen_k
    return (*as_version_2(*found, causal, window_size, alibi_slopes, *lengths), None) if return_attn_probs else found[0]


def kvcache_2(q, k_cache, v_cache, k=None, v=None, *, cache_seqlens=None, block_table=None, softmax_scale=None,
              causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, num_splits=0,
              return_softmax_lse=False, cache_batch_idx=None, cache_leftpad=None):
    if block_table is not None and k_cache.shape[1] % 256:
        raise RuntimeError("Paged KV cache block size must be divisible by 256")
    found = attend(q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, alibi_slopes=alibi_slopes,
                   cache_seqlens=cache_seqlens, block_table=block_table, cache_batch_idx=cache_batch_idx,
                   cache_leftpad=cache_leftpad)
    in_use = cache_seqlens if cache_leftpad is None else cache_seqlens - cache_leftpad
    lengths = [q.shape[1]] * len(q), in_use.tolist(), k_cache.shape[1]
    return as_version_2(*found, causal, window_size, alibi_slopes, *lengths) if return_softmax_lse else found[0]


def in_torch(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *,
             scale=None, window_size_left=None, window_size_right=None, seqused_k=None, block_table=None):
    """aten._flash_attention_forward."""
    assert query.shape[-1] % 8 == 0
    window = tuple(-1 if side is None else side for side in (window_size_left, window_size_right))
    if seqused_k is None:
        lengths = () if cum_seq_q is None else (cum_seq_q, cum_seq_k, max_q, max_k)
        out, lse = attend(query, key, value, scale, is_causal, window, lengths=lengths, dropout_p=dropout_p)
    elif block_table is not None:
        out, lse = attend(query, key, value, scale, is_causal, window, lengths=(cum_seq_q, None, max_q),
                          cache_seqlens=seqused_k, block_table=block_table)
    else:
        key, value = (torch.stack(t.split(cum_seq_k.diff().tolist())) for t in (key, value))
        out, lse = attend(torch.stack(query.split(cum_seq_q.diff().tolist())), key, value, scale, is_causal, window,
                          cache_seqlens=seqused_k)
        out, lse = torch.cat(list(out)), torch.cat(list(lse), dim=1)
    return out, lse.masked_fill(lse == -math.inf, math.inf), None, None, None
# fmt: on


VERSION_2 = SimpleNamespace(flash_attn_func=dense_2, flash_attn_varlen_func=varlen_2, flash_attn_with_kvcache=kvcache_2)
