"""FlexAttention, compiled for each shape, with a block mask that is built once."""

import functools
import os
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnbench.impls import forms
from attnbench.impls.backends import needs_gpu
from attnbench.impls.fa4 import fa4
from attnbench.impls.forms import HALF, NO_WINDOW, Output, Window
from attnbench.impls.plans import TensorKey, key_of, mask_key
from attnbench.kernels.declaration import declaration_of, register
from attnbench.masks import planning

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Words in the compiler's error that mean that FlexAttention doesn't support the case.
_REFUSALS = ("NotImplementedError", "NYI", "out of resource", "No valid triton configs")


def _why_not(device: torch.device) -> str | None:
    if device.type == "cuda":
        return needs_gpu((8, 0))(device)
    compiler = os.environ.get("CXX", "g++")
    return None if shutil.which(compiler) else f"needs a C++ compiler on the CPU: install {compiler}, or set CXX"


@dataclass(frozen=True)
class _MaskPlan:
    """Which keys each query sees. Packed sequences run as one long sequence with a block-diagonal mask."""

    block_mask: "BlockMask | None"
    # For each packed query, its sequence and the key on its diagonal.
    sequence: Tensor | None = None
    diagonal: Tensor | None = None


def _why_not_flash(device: torch.device) -> str | None:
    from torch.nn.attention import flex_attention

    if "BACKEND" not in getattr(getattr(flex_attention, "FlexKernelOptions", None), "__annotations__", ()):
        return f"torch {torch.__version__} can't run FlexAttention on FlashAttention-4"
    why_not = declaration_of(fa4).unavailable
    return needs_gpu((9, 0))(device) or (why_not(device) if why_not else None)


def _flex_on(backend: str | None, summary: str) -> Callable[..., Output]:
    """`backend` is one of FlexAttention's, or None for its own choice."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Window = NO_WINDOW,
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        mask_mod: Callable[..., Tensor] | None = None,
        block_mask: "BlockMask | None" = None,
        score_mod: Callable[..., Tensor] | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        return_lse: bool = False,
    ) -> Output:
        if not q.is_cuda and forms.needs_gradient(q, k, v, bias):
            raise NotImplementedError("it has no backward on the CPU")
        if q.numel() == 0 or k.numel() == 0:
            raise NotImplementedError("it takes no empty tensors")
        if cu_seqlens_q is not None:
            q, k, v = q[None], k[None], v[None]
        # The FlashAttention backend refuses to compile a backward if the LSE is returned.
        has_lse = q.is_cuda and not (backend == "FLASH" and forms.needs_gradient(q, k, v))
        band, with_lse = forms.effective_window(causal, window_size), return_lse and has_lse
        shape, offsets = (len(q), q.shape[1], q.shape[2], k.shape[2]), (key_of(cu_seqlens_q), key_of(cu_seqlens_k))
        if mask_mod is not None and block_mask is None:
            block_mask = planning.block_mask(mask_mod, shape, q.device)
        plan = _mask_plan(shape, band, q.device, mask_key(mask), block_mask, *offsets)
        tensors = (q, k, v, alibi_slopes, bias, mask, cu_seqlens_q)
        layouts = tuple(t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors)
        functions = score_mod, block_mask and block_mask.mask_mod
        compiled = _compiled((layouts, softmax_scale, band, softcap, with_lse, functions, backend))
        if alibi_slopes is not None:
            alibi_slopes = alibi_slopes.expand(len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1, -1)
        out, lse = compiled(q, k, v, plan, softmax_scale, softcap, score_mod, alibi_slopes, bias, with_lse, backend)
        if cu_seqlens_q is not None:
            out, lse = out.squeeze(0), None if lse is None else lse.squeeze(0)
        return out if lse is None else (out, lse)

    attention.__doc__ = summary
    return attention


flex = register("flex", layout="bhsd", dtypes=("fp32", *HALF), unavailable=_why_not)(
    _flex_on(None, "PyTorch's FlexAttention, compiled for each shape.")
)
flex_fa4 = register("flex-fa4", layout="bhsd", dtypes=HALF, unavailable=_why_not_flash)(
    _flex_on("FLASH", "FlexAttention on FlashAttention-4's kernels, compiled for each shape.")
)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: _MaskPlan,
    scale: float | None,
    softcap: float,
    given_mod: Callable[..., Tensor] | None,
    slopes: Tensor | None,
    bias: Tensor | None,
    with_lse: bool,
    backend: Any,
) -> tuple[Tensor, Tensor | None]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    shift, sequence, diagonal = k.shape[2] - q.shape[2], plan.sequence, plan.diagonal
    # Read through an expanded batch axis, a shared bias would get a gradient for each sequence, to be summed later.
    wide_bias = None if bias is None else bias.expand(-1, *q.shape[1:3], k.shape[2])
    rows_per_bias = 1 if bias is None else len(q) // len(bias)

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if softcap:
            score = (score / softcap).tanh() * softcap
        if given_mod is not None:
            score = given_mod(score, batch, head, row, key)
        if wide_bias is not None:
            score = score + wide_bias[batch // rows_per_bias, head, row, key]
        if slopes is not None and sequence is not None and diagonal is not None:
            score = score - slopes[sequence[row], head] * (diagonal[row] - key).abs()
        elif slopes is not None:
            score = score - slopes[batch, head] * (row + shift - key).abs()
        return score

    modified = softcap or given_mod is not None or bias is not None or slopes is not None
    grouped, request = q.shape[1] != k.shape[1], AuxRequest(lse=with_lse)
    options: Any = {"BACKEND": backend} if backend else None
    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod if modified else None,
        plan.block_mask,
        scale,
        grouped,
        kernel_options=options,
        return_aux=request,
    )
    return out, aux.lse


# A variant holds its functions, and so the tensors that they capture.
@functools.lru_cache(maxsize=256)
def _compiled(variant: Hashable) -> Callable[..., tuple[Tensor, Tensor | None]]:
    function = planning.compile_apart(_attend)
    ready = False

    def call(*arguments: Any) -> Any:
        nonlocal ready
        if ready:
            return function(*arguments)
        from torch._functorch import config

        try:
            # Donated buffers would allow only one backward pass for each forward.
            with config.patch(donated_buffer=False):
                returned = function(*arguments)
        except RuntimeError as error:
            if reason := next((line for line in str(error).splitlines() if any(r in line for r in _REFUSALS)), None):
                raise NotImplementedError(reason.strip()) from error
            raise
        ready = True
        return returned

    return call


@functools.lru_cache(maxsize=4)
def _mask_plan(
    shape: tuple[int, int, int, int],
    band: Window,
    device: torch.device,
    mask: TensorKey | None,
    given: "BlockMask | None",
    cu_seqlens_q: TensorKey | None,
    cu_seqlens_k: TensorKey | None,
) -> _MaskPlan:
    (left, right), (_, _, seq_q, seq_k) = band, shape
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        starts = cu_seqlens_k.tensor
        sequence, diagonal = forms.packed_diagonal(cu_seqlens_q.tensor, starts, seq_q)
        first, stop, diagonal = starts[sequence], starts[sequence + 1], starts[sequence] + diagonal
        first = first.maximum(diagonal - left) if left >= 0 else first
        stop = stop.minimum(diagonal + right + 1) if right >= 0 else stop
        # Rows past the last sequence see no key.
        stop = stop.where(torch.arange(seq_q, device=device) < cu_seqlens_q.tensor[-1], 0)

        def in_span(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return (key >= first[row]) & (key < stop[row])

        return _MaskPlan(planning.block_mask(in_span, (1, 1, seq_q, seq_k), device), sequence, diagonal)
    if mask is None and not (0 <= left < seq_k - 1 or 0 <= right < seq_q - 1):
        return _MaskPlan(given)
    wide_mask = None if mask is None else mask.tensor.expand(shape)

    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        inside = ~forms.outside_window(key - row - (seq_k - seq_q), band)
        inside = inside if given is None else inside & given.mask_mod(batch, head, row, key)
        return inside if wide_mask is None else inside & wide_mask[batch, head, row, key]

    batch, heads = given.shape[:2] if given else (1, 1) if mask is None else mask.tensor.shape[:2]
    return _MaskPlan(planning.block_mask(visible, (batch, heads, seq_q, seq_k), device))
