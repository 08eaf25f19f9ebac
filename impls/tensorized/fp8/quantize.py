"""Rounds q, k and v to the blocks that the FP8 kernel reads."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench.impls.tensorized.driver import require_hopper, start
from attnbench.impls.tensorized.fp8.variant import BLOCK_ROWS, DIM, KEY_BLOCK_BYTES, QUERY_BLOCK_BYTES, Quantizer
from attnbench.impls.tensorized.layouts import aligned, byte_strides
from attnbench.impls.tensorized.request import Layout, check_inputs, layout_of

_PARAMS = struct.Struct(3 * "2Q3q2i" + "2i")  # Params in cuda/quantize.cu


@dataclass(frozen=True)
class Quantized:
    """One of the results of `quantize_fp8`. Its fields are private to the kernels."""

    role: str
    layout: Layout
    """Of the tensor that it was made from."""
    blocks: Tensor


def quantize_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Quantized, Quantized, Quantized]:
    """q, k and v in e4m3, for `attention_fp8`. Results of different calls can be mixed, as their tensors could be."""
    check_inputs(layout_of(q), layout_of(k), layout_of(v), packed=False)
    batch, _, _, head_dim = q.shape
    if head_dim > DIM:
        raise NotImplementedError(f"tensorized's FP8 kernel takes head dims up to {DIM}, not {head_dim}")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise NotImplementedError("tensorized's FP8 kernel has no backward pass: use torch.no_grad()")
    require_hopper(q.device, "FP8 kernel")

    sources = [aligned(tensor) for tensor in (q, k, v)]
    results, fields, total = [], [], 0
    for role, source in zip("qkv", sources, strict=True):
        layout, (_, rows, heads, _) = layout_of(source), source.shape
        count = batch * heads * -(-rows // BLOCK_ROWS)
        blocks = source.new_empty((count, QUERY_BLOCK_BYTES if role == "q" else KEY_BLOCK_BYTES), dtype=torch.uint8)
        results.append(Quantized(role, layout, blocks))
        fields += [source.data_ptr(), blocks.data_ptr(), *byte_strides(layout), rows, heads]
        total += count
    if total:
        start(Quantizer(bf16=q.dtype == torch.bfloat16), q.device, total, _PARAMS.pack(*fields, batch, head_dim))
    return results[0], results[1], results[2]
