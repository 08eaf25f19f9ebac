"""Checks a call's arguments, and reduces them to what decides how the kernel is launched."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

MAX_HEAD_DIM = 256
OPEN = 2**29
"""A window's open side. Sequences are shorter, so that sums of three positions fit in 32 bits."""
_LOG2_E = math.log2(math.e)

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
"""A tensor's shape, strides, dtype and device: a plain tuple, since one is made for every input of every call."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Call(NamedTuple):
    """All of a call but the tensors' addresses and contents."""

    q: Layout
    k: Layout
    v: Layout
    slopes: Layout | None
    starts_q: Layout | None
    starts_k: Layout | None
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, ...]
    softcap: float
    return_lse: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    seq_q: int
    """Of all sequences together if they are packed, like seq_k."""
    seq_k: int
    bf16: bool = True
    packed: bool = False
    left: int = OPEN
    right: int = OPEN
    scale: float = 1.0
    softcap: float = 0.0
    alibi: bool = False
    slopes_per_batch: int = 0
    return_lse: bool = False

    @property
    def empty(self) -> bool:
        """Whether there is no query or no key, and so nothing to launch."""
        return 0 in (self.batch, self.heads, self.seq_q, self.seq_k)

    @property
    def factors(self) -> tuple[float, float]:
        """The scale and the cap as kernels take them: in log2 units, but under a cap the scale is tanh's."""
        return self.scale / self.softcap if self.softcap else self.scale * _LOG2_E, self.softcap * _LOG2_E


def fill_unattended(out: torch.Tensor, lse: torch.Tensor | None) -> None:
    """The results of an empty request."""
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf)


def check_inputs(*layouts: Layout, packed: bool) -> None:
    """Of q, k and v."""
    (q, _, dtype, device), (k, _, k_dtype, k_device), (v, _, v_dtype, v_device) = layouts
    shapes = f"q is {tuple(q)}, k is {tuple(k)} and v is {tuple(v)}"
    if not len(q) == len(k) == len(v) == (3 if packed else 4):
        wanted = "(total, heads, dim) with cu_seqlens" if packed else "(batch, seq, heads, dim)"
        raise ValueError(f"q, k and v must be {wanted}, but {shapes}")
    if not dtype == k_dtype == v_dtype:
        raise ValueError(f"q, k and v must have one dtype, not {dtype}, {k_dtype} and {v_dtype}")
    for name, own in (("k", k_device), ("v", v_device)):
        if own != device:
            raise ValueError(f"q is on {device}, but {name} is on {own}")
    if dtype not in (torch.float16, torch.bfloat16):
        raise NotImplementedError(f"tensorized takes float16 and bfloat16, not {dtype}")
    if k[:-1] != v[:-1] or q[:-3] != k[:-3] or q[-1] != k[-1]:
        raise ValueError(f"k must have q's batch and head dim, and v's length and heads, but {shapes}")
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(f"q's {q[-2]} heads must be a multiple of the {k[-2]} heads of k and v")
    if v[-1] != q[-1]:
        raise NotImplementedError(f"tensorized needs one head dim for q, k and v, but {shapes}")
    if q[-1] % 8 or not 0 < q[-1] <= MAX_HEAD_DIM:
        raise NotImplementedError(f"tensorized takes head dims that are multiples of 8 up to 256, not {q[-1]}")
    if max(q[-3], k[-3]) >= OPEN or math.prod(q[:-1]) >= 2**31:
        raise NotImplementedError(f"tensorized takes under 2^29 tokens, and 2^31 rows over all heads, but {shapes}")


def _count_sequences(starts_q: Layout | None, starts_k: Layout | None) -> int:
    if starts_q is None or starts_k is None:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be given together")
    for name, (shape, _, dtype, _) in (("cu_seqlens_q", starts_q), ("cu_seqlens_k", starts_k)):
        if dtype != torch.int32 or len(shape) != 1 or shape[0] == 0:
            raise ValueError(f"{name} must be int32 of shape (batch + 1,), not {dtype} of shape {tuple(shape)}")
    if starts_q[0] != starts_k[0]:
        raise ValueError(f"cu_seqlens_q has {starts_q[0][0]} entries, but cu_seqlens_k has {starts_k[0][0]}")
    return starts_q[0][0] - 1


def _slopes_per_batch(slopes: Layout, batch: int, heads: int) -> int:
    shape, _, dtype, _ = slopes
    if dtype != torch.float32 or shape not in ((heads,), (batch, heads)):
        wanted = f"float32 of shape ({heads},) or ({batch}, {heads})"
        raise ValueError(f"alibi_slopes must be {wanted}, not {dtype} of shape {tuple(shape)}")
    return heads if len(shape) == 2 else 0


def _window(call: Call, seq_k: int) -> tuple[int, int]:
    if len(call.window_size) != 2 or not all(isinstance(side, int) and side >= -1 for side in call.window_size):
        raise ValueError(f"window_size must be two integers, each -1 (open) or more, not {call.window_size}")
    left, right = (OPEN if side == -1 else min(side, OPEN) for side in call.window_size)
    return OPEN if left >= seq_k else left, 0 if call.causal else right


def read_request(call: Call) -> Request:
    packed = call.starts_q is not None or call.starts_k is not None
    check_inputs(call.q, call.k, call.v, packed=packed)
    (q, _, dtype, device), k = call.q, call.k[0]
    for name, layout in zip(("alibi_slopes", "cu_seqlens_q", "cu_seqlens_k"), call[3:6], strict=True):
        if isinstance(layout, tuple) and layout[3] != device:
            raise ValueError(f"q is on {device}, but {name} is on {layout[3]}")
    batch = _count_sequences(call.starts_q, call.starts_k) if packed else q[0]
    scale = q[-1] ** -0.5 if call.softmax_scale is None else call.softmax_scale
    if not math.isfinite(scale):
        raise ValueError(f"softmax_scale must be finite, not {scale}")
    if not 0 <= call.softcap < math.inf:
        raise ValueError(f"softcap must be finite, and positive or 0 (none), not {call.softcap}")
    left, right = _window(call, k[-3])
    return Request(
        batch=batch,
        heads=q[-2],
        kv_heads=k[-2],
        head_dim=q[-1],
        seq_q=q[-3],
        seq_k=k[-3],
        bf16=dtype == torch.bfloat16,
        packed=packed,
        left=left,
        right=right,
        scale=scale,
        softcap=call.softcap,
        alibi=call.slopes is not None,
        slopes_per_batch=_slopes_per_batch(call.slopes, batch, q[-2]) if call.slopes else 0,
        return_lse=call.return_lse,
    )
