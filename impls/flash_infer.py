"""FlashInfer's batch wrappers. Each case is planned once, as a server plans once for all its layers."""

import functools
import math
import os
import shutil
from dataclasses import dataclass
from importlib import util
from typing import Any

import torch
from torch import Tensor

from attnbench.impls import forms, plans
from attnbench.impls.backends import decline_or_raise, lazy_import, needs_gpu, needs_package
from attnbench.impls.forms import HALF, NO_WINDOW, Output, Window
from attnbench.impls.plans import TensorKey, key_of
from attnbench.kernels.declaration import register

# What FlashInfer's documentation recommends.
_WORKSPACE_BYTES = 128 << 20
_LARGEST_PAGE = 64


_backend = lazy_import("flashinfer")


def _why_not(device: torch.device) -> str | None:
    check = needs_package("flashinfer-python", "pip install flashinfer-python", _backend, needs_gpu((7, 5)))
    return check(device) or _missing_compiler()


def _missing_compiler() -> str | None:
    """FlashInfer compiles its kernels in their first call, unless they are installed ready-made."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc") or util.find_spec("flashinfer_jit_cache"):
        return None
    return "needs nvcc, on PATH or under CUDA_HOME, or else the flashinfer-jit-cache package"


@dataclass(frozen=True)
class _PlanKey:
    """All that a plan depends on."""

    q: torch.Size
    v: torch.Size
    dtype: torch.dtype
    device: torch.device
    scale: float | None
    band: Window
    softcap: float
    # Of a paged cache, or of the pages that a contiguous one is viewed as.
    page_size: int
    mask: TensorKey | None
    cu_seqlens_q: TensorKey | None
    cu_seqlens_k: TensorKey | None
    cache_seqlens: TensorKey | None
    block_table: TensorKey | None
    cache_batch_idx: TensorKey | None

    @property
    def decodes(self) -> bool:
        plain = self.cu_seqlens_q is None and self.mask is None and self.dtype.itemsize == 2
        return plain and self.q[1] == 1 and self.q[-1] == self.v[-1]

    @property
    def paged(self) -> bool:
        """Whether K and V go to a paged wrapper, which takes a contiguous cache as pages too."""
        return self.decodes or self.cache_seqlens is not None


@register(
    "flashinfer",
    lse_base="2",
    dtypes=(*HALF, "fp8"),
    lacks=["backward"],
    unavailable=_why_not,
)
def flashinfer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    return_lse: bool = False,
) -> Output:
    """FlashInfer's batch prefill, or its tensor-core decode for a single query."""
    indices = (cu_seqlens_q, cu_seqlens_k, cache_seqlens, block_table, cache_batch_idx)
    keys = plans.mask_key(mask), *map(key_of, indices)
    band = forms.effective_window(causal, window_size)
    # FlashInfer splits a sequence's keys between its blocks only at page boundaries, so one long page would be slow.
    splittable = block_table is None and all(len(t) == 1 or t.stride(0) == t.shape[1] * t.stride(1) for t in (k, v))
    page_size = math.gcd(k.shape[1], _LARGEST_PAGE) if splittable else k.shape[1]
    key = _PlanKey(q.shape, v.shape, q.dtype, q.device, softmax_scale, band, softcap, page_size, *keys)
    if key.paged:
        kv: list[Any] = [tuple(t.view(-1, page_size, *t.shape[2:]) if splittable else t for t in (k, v))]
    else:
        kv = [k.flatten(0, -3), v.flatten(0, -3)]
    try:
        returned = _plan(key).run(q.flatten(0, -3), *kv, return_lse=return_lse)
    except RuntimeError as error:
        decline_or_raise(error)
    out: Tensor = (returned[0] if return_lse else returned).unflatten(0, q.shape[:-2])
    # Its LSE is (tokens, heads).
    return (out, returned[1].unflatten(0, q.shape[:-2]).mT) if return_lse else out


@functools.lru_cache(maxsize=2)
def _plan(key: _PlanKey) -> Any:
    package, (left, right) = _backend(), key.band
    if right > 0:
        raise NotImplementedError("its window has no right edge but the causal one")
    # The decode wrapper needs a zeroed workspace.
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=key.device)
    sizes = (key.q[-2], key.v[-2], key.q[-1])
    options: dict[str, Any] = {
        "sm_scale": key.scale,
        "window_left": left,
        "logits_soft_cap": key.softcap,
        "q_data_type": key.dtype,
        "kv_data_type": key.dtype,
    }
    if key.dtype.itemsize == 1:
        options["o_data_type"] = torch.bfloat16
    if key.decodes:
        wrapper = package.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*_pages(key), *sizes, key.page_size, **options)
        return wrapper
    options.update(head_dim_vo=key.v[-1], causal=right == 0, custom_mask=_custom_mask(key))
    q_starts = _starts(key.cu_seqlens_q, key.q, key.device)
    if key.paged:
        wrapper = package.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(q_starts, *_pages(key), *sizes, key.page_size, **options)
    else:
        wrapper = package.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(q_starts, _starts(key.cu_seqlens_k, key.v, key.device), *sizes, **options)
    return wrapper


def _starts(cu_seqlens: TensorKey | None, shape: torch.Size, device: torch.device) -> Tensor:
    return (
        plans.uniform_cu_seqlens(shape[0], shape[1], device)
        if cu_seqlens is None
        else cu_seqlens.tensor.int().contiguous()
    )


def _pages(key: _PlanKey) -> tuple[Tensor, Tensor, Tensor]:
    page_size, slots = key.page_size, torch.arange(key.v[0], dtype=torch.int32, device=key.device)
    lengths = torch.full_like(slots, key.v[1]) if key.cache_seqlens is None else key.cache_seqlens.tensor.int()
    if key.block_table is None:
        slots, pages = slots if key.cache_batch_idx is None else key.cache_batch_idx.tensor, key.v[1] // page_size
        table = (slots[:, None] * pages + torch.arange(pages, device=key.device)).int()
    else:
        table = key.block_table.tensor.int()
    return _compress_table(table, lengths, page_size)


def _compress_table(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in the list of used pages, that list, and the keys in each last page."""
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    return starts, table[used], lengths - (counts - 1).clamp(min=0) * page_size


def _custom_mask(key: _PlanKey) -> Tensor | None:
    """One flat (queries, keys) mask after another. It takes the place of the causal mask."""
    if key.mask is None:
        return None
    mask = key.mask.tensor
    if mask.shape[1] > 1 or key.paged:
        raise NotImplementedError("its mask is the same for all heads, and is given here only to a dense batch")
    mask = mask.expand(key.q[0], 1, key.q[1], key.v[1])
    return (mask.tril(key.v[1] - key.q[1]) if key.band[1] == 0 else mask).flatten()
