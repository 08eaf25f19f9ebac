"""The entry point behind all the others, and its two variations."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS
from attnbench.impls.tensorized.common.layouts import side_tensors
from attnbench.impls.tensorized.common.request import OFF, PORTABLE, TENSORIZED, Options, as_query_hint, window_of
from attnbench.impls.tensorized.flex.attention import Modifiers, attend_modified
from attnbench.impls.tensorized.flex.tracing import Mod
from attnbench.impls.tensorized.runtime import dispatch
from attnbench.impls.tensorized.runtime.tracing import is_recorded, needs_operator, refuse_tangents
from attnbench.impls.tensorized.torch_op import OpArguments, eager_op, forward_op

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def draw_seed(like: Tensor) -> Tensor:
    """A seed for dropout from torch's generator. It stays on the device, so each replay of a graph draws a new one."""
    return torch.randint(2**62, (1,), device=like.device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    cache_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: "BlockMask | None" = None,
    score_mod: Mod | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    _flavour: str = TENSORIZED,
    _dropout_seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q k^T * softmax_scale) v, with flash-attn's arguments and conventions.

    q, k and v are (batch, seq, heads, dim), or (total, heads, dim) with int32 `cu_seqlens_q` and `cu_seqlens_k`;
    the longest lengths are not needed, but over a cache `max_seqlen_q` helps to choose a kernel.
    The LSE is float32 in natural logarithms, (batch, heads, seq_q) or (heads, total_q). A row that sees no key gives
    zeros and an LSE of -inf. With `deterministic`, gradients repeat bit for bit, as the output always does.
    `sinks` has a logit for each head, which joins its softmax. v may have another last dim than q and k.
    `bias` and the boolean `mask` broadcast to (batch, heads, seq_q, seq_k). `block_mask` and `score_mod` are
    FlexAttention's.

    With `cache_seqlens` or a `block_table`, k and v are a KV cache: (batch, capacity, heads, dim), or (pages,
    page_size, heads, dim). q may still be packed by `cu_seqlens_q`. The cache may be e4m3, to be multiplied by the
    float32 (batch, heads) `k_descale` and `v_descale`. With `batch_invariant`, a sequence of a cache gets the same
    bits alone and in any batch, unless it has more queries than `max_seqlen_q`.

    Raises ValueError for arguments that make no sense, and NotImplementedError for what the kernels can't do.
    """
    cache = side_tensors(
        cache_seqlens=cache_seqlens,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    options = Options(
        softmax_scale=None if softmax_scale is None else float(softmax_scale),
        causal=bool(causal),
        window_size=window_of(window_size),
        softcap=float(softcap),
        dropout_p=float(dropout_p),
        return_lse=bool(return_lse),
        impl=_flavour,
        cached=bool(cache or batch_invariant or q.shape[-1:] == LATENT_DIMS[:1]),
        batch_invariant=bool(batch_invariant),
        max_seqlen_q=as_query_hint(max_seqlen_q) if cache and cu_seqlens_q is not None else 0,
    )
    if not (bias is None and mask is None and block_mask is None and score_mod is None):
        others = {"a KV cache": options.cached, "cu_seqlens": cu_seqlens_q is not None, "sinks": sinks is not None}
        for name, given in (others | {"dropout_p": bool(dropout_p), "out": out is not None}).items():
            if given:
                raise NotImplementedError(f"tensorized takes no mask, bias or score_mod together with {name}")
        options = options._replace(deterministic=bool(deterministic))
        return attend_modified(q, k, v, options, Modifiers(bias, mask, block_mask, score_mod, alibi_slopes))
    seed = (draw_seed(q) if _dropout_seed is None else _dropout_seed) if dropout_p else None
    inputs = (q, k, v, alibi_slopes, sinks)
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if options.cached or out is not None:
        if trains:
            where = "over a KV cache" if options.cached else "into out"
            raise NotImplementedError(f"tensorized has no backward pass {where}: use torch.no_grad()")
    elif (watched := needs_operator(q, k, v)) or trains:
        refuse_tangents(inputs)
        arguments = OpArguments(
            q=q,
            k=k,
            v=v,
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            softmax_scale=options.softmax_scale,
            causal=options.causal,
            left=options.window_size[0],
            right=options.window_size[1],
            softcap=options.softcap,
            deterministic=bool(deterministic),
            impl=_flavour,
            # A traced graph may be trained later, whatever its example inputs were.
            with_lse=bool(trains or return_lse or is_recorded()),
            sinks=sinks,
            dropout_p=options.dropout_p,
            dropout_seed=seed,
        )
        result: tuple[Tensor, Tensor] = (forward_op if watched else eager_op)(*arguments)
        return result if return_lse else result[0]

    # The operator costs more than a launch, so a plain call goes around it.
    tensors = cache | side_tensors(
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        sinks=sinks,
        dropout_seed=seed,
    )
    tensors["q"], tensors["k"], tensors["v"] = q, k, v
    return dispatch.forward(tensors, options, out)


attention_off = functools.partial(attention, _flavour=OFF)
"""`attention` with all of softmax on the vector units, to show what tensorizing buys."""
attention_portable = functools.partial(attention, _flavour=PORTABLE)
"""`attention` on the kernels that GPUs other than Hopper get."""
