"""Equal numbers round alike, so their errors add up instead of cancelling. This counts them."""

import torch
from torch import Tensor

# Keys whose weight is below e^-100 count for nothing in any dtype.
_DEEPEST = 100.0
# Unrelated numbers that may share a slot of the table by chance.
_COLLISIONS = 2


def count_alike(bins: Tensor, counted: Tensor) -> Tensor:
    """For each whole number in `bins`, how many `counted` ones along the last axis equal it. At least 1.

    A hash table for each row takes a few passes, where sorting would take dozens.
    """
    size = bins.shape[-1] | 1
    slots = bins.long().remainder_(size)
    table = torch.zeros((*bins.shape[:-1], size), dtype=torch.float32, device=bins.device)
    table.scatter_add_(-1, slots, counted.float())
    return table.sub_(_COLLISIONS).clamp_(min=1).gather(-1, slots)


def tied_weights(depth: Tensor, unit: float) -> Tensor:
    """For each weight, how many in its row lie within a quarter of a rounding error of it."""
    return count_alike(depth.clamp(max=_DEEPEST).mul_(4 / unit), depth < _DEEPEST)


def copies(vectors: Tensor) -> Tensor:
    """For each of (heads, seq, dim), how many vectors of its head are the same: (heads, seq)."""
    mixer = torch.arange(1, vectors.shape[-1] + 1, dtype=torch.float64, device=vectors.device).sin_()
    signature = (vectors * mixer).sum(-1)
    return count_alike(torch.frexp(signature).mantissa * 2.0**40, signature != 0)


def alignment(vectors: Tensor) -> Tensor:
    """How many of a head's vectors act as one: near 1 for random ones, and all when they point one way."""
    energy = vectors.square().sum((1, 2))
    common = (vectors.sum(1).square().sum(-1) / energy).nan_to_num_(1.0)
    return copies(vectors).maximum(common[:, None])


def effective_rank(vectors: Tensor) -> Tensor:
    """In how many independent directions a random mix of (heads, seq, dim) varies: (heads, 1)."""
    scaled = (vectors / vectors.square().sum(1, keepdim=True).sqrt_()).nan_to_num_(0.0)
    # Both Gram matrices have the same spectrum.
    gram = scaled.mT @ scaled if scaled.shape[1] > scaled.shape[2] else scaled @ scaled.mT
    rank = gram.diagonal(dim1=1, dim2=2).sum(-1).square() / gram.square().sum((1, 2))
    return rank.nan_to_num_(1.0)[:, None]
