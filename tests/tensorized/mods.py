"""Mask and score functions that between them use every kind of operation, and FP64 attention under them."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, or_masks


def masks(seq_q, seq_k, device):
    generator = torch.Generator().manual_seed(0)
    document = torch.randint(0, 200, (max(seq_q, seq_k),), generator=generator).eq(0).cumsum(0).to(device)
    table = (torch.rand(8, -(-seq_q // 50), -(-seq_k // 90), generator=generator) < 0.4).to(device)
    prefix, shift = torch.tensor([200, 0, 77], device=device), torch.tensor(-40, device=device)

    def causal(b, h, q, k):
        return q >= k

    def on_a_grid(b, h, q, k):
        across = (k % 20 - (q % 20).clamp(2, 17)).abs() <= 2
        return torch.logical_and(across, torch.abs(torch.div(q, 20, rounding_mode="floor") - k // 20) < 3)

    return {
        "causal": causal,
        "prefix of each sequence": or_masks(causal, lambda b, h, q, k: k < prefix[b]),
        "documents": and_masks(causal, lambda b, h, q, k: document[q] == document[k]),
        "table for each head": lambda b, h, q, k: table[h, q // 50, k // 90],
        "grid": on_a_grid,
        "negative numbers": lambda b, h, q, k: (
            ((shift + k - q) // 7 % 3 != 1) ^ ~((q - k) % -5 == -1) ^ (document[-1 - k] > 1)
        ),
        "empty rows and tiles": lambda b, h, q, k: (q // 140 % 2 == 0) & (k >> 7 != 1) & ((q & 3) > 0),
    }


def scores(seq_q, seq_k, device, dtype=torch.float32):
    """Each with the tensors that it learns."""
    generator = torch.Generator().manual_seed(0)
    table, gain = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in ((8, 41), (8,))
    )

    def mixed(s, b, h, q, k):
        bent = torch.where(s > 0, torch.log1p(s.relu()), s.sigmoid() - 0.5) + torch.minimum(s**2, s.new_ones(())) / (
            1 + b
        )
        return bent * torch.rsqrt(gain[h].square() + 1) + torch.sin(k / 9.0) - 2.0 ** -(h + 1.0) * (q - k).abs().sqrt()

    return {
        "alibi": (lambda s, b, h, q, k: s + torch.exp2(-(h + 1) * 1.0) * (k - q).clamp(max=0), []),
        "softcap": (lambda s, b, h, q, k: 3 * torch.tanh(s / 3), []),
        "relative bias": (lambda s, b, h, q, k: s + table[h, (q - k).clamp(-20, 20) + 20], [table]),
        "hiding": (lambda s, b, h, q, k: s.masked_fill((k > 2 * q) | (q == 5), -torch.inf), []),
        "activations": (lambda s, b, h, q, k: F.gelu(s) + F.gelu(-s, approximate="tanh") / 2 - F.silu(s / 3), []),
        "mixed": (mixed, [gain]),
    }


def exact(q, k, v, score_mod=None, mask_mod=None):
    """Tensors are (batch, heads, seq, dim). Returns the output and the LSE."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * q.shape[-1] ** -0.5
    at = [torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(logits.shape)]
    at = torch.broadcast_tensors(*at)
    logits = logits if score_mod is None else score_mod(logits, *at)
    logits = logits if mask_mod is None else logits.masked_fill(~mask_mod(*at), -torch.inf)
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    return (logits.softmax(-1) * ~empty) @ v, logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
