"""Exact attention, forward, for Hopper GPUs, with the softmax's row sum on the tensor cores."""

from torch import Tensor

from attnbench.impls.tensorized.forward import forward as _forward

__all__ = ["attention", "attention_off"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q k^T * softmax_scale) v, with flash-attn's arguments and conventions.

    q, k and v are (batch, seq, heads, dim), or (total, heads, dim) with int32 `cu_seqlens_q` and `cu_seqlens_k`;
    the longest lengths are accepted but not needed. The LSE is float32 in natural logarithms, (batch, heads, seq_q)
    or (heads, total_q). A row that sees no key gives zeros and an LSE of -inf.

    Raises ValueError for arguments that make no sense, and NotImplementedError for what this kernel can't do.
    """
    scale = None if softmax_scale is None else float(softmax_scale)
    options = (scale, bool(causal), tuple(window_size), float(softcap), bool(return_lse))
    return _forward(True, q, k, v, alibi_slopes, cu_seqlens_q, cu_seqlens_k, options)


def attention_off(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` with all softmax work on the vector units, to show what tensorizing buys."""
    scale = None if softmax_scale is None else float(softmax_scale)
    options = (scale, bool(causal), tuple(window_size), float(softcap), bool(return_lse))
    return _forward(False, q, k, v, alibi_slopes, cu_seqlens_q, cu_seqlens_k, options)
