"""What a backend prepares on the host before it runs. It is kept, so that only the first call pays for it."""

import functools
import math

import torch
from torch import Tensor

from attnbench.impls import forms
from attnbench.impls.forms import Window

# CUTLASS attention wants a bias whose rows start at multiples of this.
_ALIGNMENT = 16


class Contents:
    """A cache key for what a tensor holds, made without reading it: equal until the tensor is written to."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._key = (id(tensor), tensor._version)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Contents) and self._key == other._key


def contents(tensor: Tensor | None) -> Contents | None:
    return None if tensor is None else Contents(tensor)


def mask_contents(mask: Tensor | None) -> Contents | None:
    """For a backend that plans from the mask. A CUDA graph would replay the old plan on a new mask."""
    if mask is not None and mask.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("its mask is planned on the host, outside a CUDA graph")
    return contents(mask)


@functools.lru_cache(maxsize=8)
def lengths_in(cu_seqlens: Contents) -> tuple[int, ...]:
    """The lengths of packed sequences, on the host."""
    return tuple(cu_seqlens.tensor.diff().tolist())


@functools.lru_cache(maxsize=16)
def even_offsets(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of sequences of one length."""
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length


def one_mask(
    q: Tensor, seq_q: int, seq_k: int, band: Window, bias: Tensor | None, mask: Tensor | None
) -> Tensor | None:
    """A window, a bias and a mask as one tensor: boolean if it is the mask alone, else additive."""
    left, right = band
    if 0 <= left < seq_k - 1 or 0 <= right < seq_q - 1:
        hidden = _band_bias(seq_q, seq_k, band, q.dtype, q.device)
        bias = hidden if bias is None else bias + hidden
    if bias is None or mask is None:
        return mask if bias is None else bias
    return bias.where(mask, -math.inf)


def aligned(bias: Tensor) -> Tensor:
    keys = bias.shape[-1]
    if all(stride % _ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    return torch.nn.functional.pad(bias, (0, -keys % _ALIGNMENT))[..., :keys]


@functools.lru_cache(maxsize=2)
def _band_bias(seq_q: int, seq_k: int, band: Window, dtype: torch.dtype, device: torch.device) -> Tensor:
    """0 inside the window and -inf outside. A boolean mask would be converted to this in every call."""
    keys = torch.arange(seq_k, dtype=torch.int32, device=device)
    diagonal = torch.arange(seq_k - seq_q, seq_k, dtype=torch.int32, device=device)
    bias = aligned(torch.zeros(1, 1, seq_q, seq_k, dtype=dtype, device=device))
    return bias.masked_fill_(forms.outside(keys - diagonal[:, None], band), -math.inf)
