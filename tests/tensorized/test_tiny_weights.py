"""In bf16, every forward kernel keeps weights as small as fp32 does, however far the row maximum lags."""

import pytest
import torch

from attnbench.impls.tensorized import attention, attention_off, attention_portable

pytestmark = pytest.mark.hopper
KEYS = 4096


def cached(q, k, v, **options):
    return attention(q, k, v, cache_seqlens=torch.full((1,), KEYS, dtype=torch.int32, device="cuda"), **options)


# Each with its number of queries and its head dim.
CALLS = {
    "dense": (attention, 300, 128),
    "with the LSE": (lambda *qkv, **options: attention(*qkv, return_lse=True, **options)[0], 300, 64),
    "off": (attention_off, 300, 64),
    "portable": (attention_portable, 300, 64),
    "traced": (lambda *qkv, **options: attention(*qkv, score_mod=lambda score, *_: score, **options), 300, 64),
    "bias": (lambda *qkv, **options: attention(*qkv, bias=qkv[0].new_zeros(300, KEYS), **options), 300, 32),
    "decode": (cached, 1, 128),
    "chunk": (cached, 300, 128),
    "split decode": (lambda *qkv, **options: cached(*qkv, batch_invariant=True, **options), 1, 128),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("others", [-200, -134])
@pytest.mark.parametrize("largest", [5, KEYS - 5])
def test_a_tiny_weight_of_a_huge_value_counts(name, largest, others):
    """Only the key of weight 2^-114 has a value. Others at 2^-134 leave the maximum lagging when that key comes."""
    call, queries, dim = CALLS[name]
    q, k, v = (torch.zeros(1, n, 2, dim, dtype=torch.bfloat16, device="cuda") for n in (queries, KEYS, KEYS))
    q[..., 0], k[..., 0], v[:, 2000] = 1, others, 2.0**30
    k[:, largest, :, 0], k[:, 2000, :, 0] = 0, -114
    out = call(q, k, v, softmax_scale=0.6931471805599453)
    torch.testing.assert_close(out, torch.full_like(out, 2.0**-84), atol=0, rtol=0.02)
