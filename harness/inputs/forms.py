"""From padded sequences to the form that a kernel takes them in, and back: packed, cached or paged."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attnbench.inputs.buffers import BITS
from attnbench.problem import Problem

_SPARE_PAGES = 3


class Form:
    """Dense tensors, which need no change."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        # What tells the kernel of the form.
        self.keywords: dict[str, Any] = {}

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.problem.batch, self.problem.heads, self.problem.seq_q)

    def store_queries(self, padded: Tensor) -> Tensor:
        return padded

    def store_keys(self, padded: Tensor) -> Tensor:
        return padded

    def load_queries(self, stored: Tensor) -> Tensor:
        return stored

    def load_keys(self, stored: Tensor) -> Tensor:
        return stored

    def load_lse(self, stored: Tensor) -> Tensor:
        return stored

    def _integers(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def _within(self, lengths: list[int], bound: int) -> Tensor:
        return torch.arange(bound, device=self.device) < self._integers(lengths)[:, None]


class Packed(Form):
    """Sequences end to end, as `flash_attn_varlen_func` takes them."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(problem, device)
        q_lens, k_lens = (list(lengths) for lengths in zip(*problem.lengths, strict=True))
        self._queries, self._keys = self._within(q_lens, problem.seq_q), self._within(k_lens, problem.seq_k)
        self._total_queries = sum(q_lens)
        self.keywords = {
            "cu_seqlens_q": self._integers([0, *itertools.accumulate(q_lens)]),
            "cu_seqlens_k": self._integers([0, *itertools.accumulate(k_lens)]),
            "max_seqlen_q": problem.seq_q,
            "max_seqlen_k": problem.seq_k,
        }

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.problem.heads, self._total_queries)

    def store_queries(self, padded: Tensor) -> Tensor:
        return _bits(padded)[self._queries].view(padded.dtype)

    def store_keys(self, padded: Tensor) -> Tensor:
        return _bits(padded)[self._keys].view(padded.dtype)

    def load_queries(self, stored: Tensor) -> Tensor:
        return _pad(stored, self._queries)

    def load_keys(self, stored: Tensor) -> Tensor:
        return _pad(stored, self._keys)

    def load_lse(self, stored: Tensor) -> Tensor:
        return _pad(stored.T, self._queries).transpose(1, 2)


class Cached(Form):
    """Keys with room to spare, as `flash_attn_with_kvcache` takes them. The spare room is NaN."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(problem, device)
        k_lens = [k_len for _, k_len in problem.lengths]
        self._keys = self._within(k_lens, problem.seq_k)
        self.keywords = {"cache_seqlens": self._integers(k_lens)}

    def store_keys(self, padded: Tensor) -> Tensor:
        bits = _bits(padded)
        return torch.where(self._keys[..., None, None], bits, _poison_like(bits, ())).view(padded.dtype)


class Paged(Cached):
    """A cache in shuffled pages. Entries of the table past a sequence's end name a page of NaN."""

    def __init__(self, problem: Problem, device: torch.device, page_size: int, seed: int) -> None:
        super().__init__(problem, device)
        self._page_size = page_size
        width = math.ceil(problem.seq_k / page_size)
        used = self._within([math.ceil(k_len / page_size) for _, k_len in problem.lengths], width).cpu()
        self._pages = int(used.sum()) + _SPARE_PAGES
        order = torch.randperm(self._pages, generator=torch.Generator().manual_seed(seed))
        table = order[-1].repeat(problem.batch, width)
        table[used] = order[:-_SPARE_PAGES]
        positions = torch.arange(problem.seq_k)
        self._slots = (table[:, positions // page_size] * page_size + positions % page_size).to(device)
        self.keywords["block_table"] = table.to(device, torch.int32)

    def store_keys(self, padded: Tensor) -> Tensor:
        bits = _bits(padded)
        slots = _poison_like(bits, (self._pages * self._page_size, *bits.shape[2:]))
        slots[self._slots[self._keys]] = bits[self._keys]
        return slots.view(padded.dtype).unflatten(0, (self._pages, self._page_size))

    def load_keys(self, stored: Tensor) -> Tensor:
        return _bits(stored).flatten(0, 1)[self._slots].view(stored.dtype)


def _bits(tensor: Tensor) -> Tensor:
    """As integers, since torch can index those in every width."""
    return tensor.view(BITS[tensor.element_size()])


def _poison_like(bits: Tensor, shape: tuple[int, ...]) -> Tensor:
    return bits.new_zeros(shape).bitwise_not_()


def _pad(stored: Tensor, within: Tensor) -> Tensor:
    padded = _bits(stored).new_zeros((*within.shape, *stored.shape[1:]))
    padded[within] = _bits(stored)
    return padded.view(stored.dtype)
