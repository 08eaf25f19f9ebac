"""The host's side of the fixed-point sums of gradients.cuh, which make a captured tensor's gradient deterministic."""

from enum import IntEnum

import torch
from torch import Tensor


class Summing(IntEnum):
    FLOATS, FIND_LARGEST, FIXED_POINT = range(3)


def fraction_bits(most_terms: int) -> int:
    """How many bits a sum keeps below its largest term, so that this many terms can't overflow it."""
    return 63 - most_terms.bit_length()


def empty_sums(gradient: Tensor) -> Tensor:
    return gradient.new_zeros((*gradient.shape, 2), dtype=torch.int64)


def to_floats(sums: Tensor, bits: int) -> Tensor:
    """A sum with an infinite term is NaN."""
    total, exponent = sums.unbind(-1)
    unit = ((exponent + (1023 - 126 - bits)) << 52).view(torch.float64)
    return (total * unit).float().masked_fill(exponent == 255, torch.nan)
