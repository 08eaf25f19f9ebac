"""The entry point of the FP8 kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnbench.impls.tensorized.fp8.quantize import Quantized, quantize_fp8
from attnbench.impls.tensorized.fp8.tuning import choose_variant
from attnbench.impls.tensorized.launch import Launch
from attnbench.impls.tensorized.request import Call, fill_unattended, layout_of, read_request


@functools.lru_cache(maxsize=1024)
def _plan(*fields: Any) -> Launch | None:
    """None if there is no query or no key."""
    call = Call(*fields)
    request = read_request(call)
    if request.empty:
        return None
    return Launch(call, request, choose_variant(request))


def _quantized(q: Tensor | Quantized, k: Tensor | Quantized, v: Tensor | Quantized) -> tuple[Quantized, ...]:
    if isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor):
        return quantize_fp8(q, k, v)
    given = tuple(each for each in (q, k, v) if isinstance(each, Quantized))
    if [each.role for each in given] != ["q", "k", "v"]:
        raise ValueError("q, k and v must be three tensors, or the three results of quantize_fp8 in their order")
    return given


def attention_fp8(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Like `attention`, with both products in FP8. It takes 16-bit tensors, or what `quantize_fp8` made of them."""
    inputs = _quantized(q, k, v)
    slopes = None if alibi_slopes is None else alibi_slopes.contiguous()
    scale = None if softmax_scale is None else float(softmax_scale)
    options = (scale, bool(causal), tuple(window_size), float(softcap), bool(return_lse))
    launch = _plan(
        *(each.layout for each in inputs), None if slopes is None else layout_of(slopes), None, None, *options
    )

    (batch, seq_q, heads, _), _, dtype, device = inputs[0].layout
    out = torch.empty(inputs[0].layout[0], dtype=dtype, device=device)
    lse = out.new_empty((batch, heads, seq_q), dtype=torch.float32) if return_lse else None
    if launch:
        tensors = (*(each.blocks for each in inputs), out, lse, slopes, None, None)
        launch(*(0 if tensor is None else tensor.data_ptr() for tensor in tensors))
    else:
        fill_unattended(out, lse)
    return out if lse is None else (out, lse)
