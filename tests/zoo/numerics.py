"""Faults of range and rounding."""

import torch

from zoo.base import INF, Attention
from zoo.catalogue import fault, keys_over


def truncated(tensor):
    """To bf16, towards zero."""
    return (tensor.contiguous().view(torch.int32) & -65536).view(torch.float32)


def in_dtype(dtype, family=None):
    return lambda case: case.problem.dtype == dtype and family in (None, case.inputs.family)


@fault("numerics")
class maximum_is_not_subtracted(Attention):
    def peak(self, c, scores):
        return torch.zeros_like(super().peak(c, scores))


@fault("numerics")
class maximum_starts_at_zero(Attention):
    def peak(self, c, scores):
        return super().peak(c, scores).clamp(min=0)


@fault("numerics", where=keys_over(64))
class maximum_goes_stale(Attention):
    def peak(self, c, scores):
        first = super().peak(c, scores[..., :64])
        return torch.where(first > -1e29, first, super().peak(c, scores))


@fault("numerics")
class maximum_is_taken_before_masking(Attention):
    def peak(self, c, scores):
        return super().peak(c, self.logits(c))


@fault("numerics", where=lambda case: case.inputs.family == "abyss")
class masked_scores_are_minus_50000(Attention):
    """Empty rows are handled, so only logits below the sentinel show it."""

    def masked(self, c):
        visible = self.visible(c)
        return self.logits(c).masked_fill(~visible, -5e4).masked_fill(~visible.any(-1, keepdim=True), -INF)


@fault("numerics", where=in_dtype("fp16"))
class scores_overflow_fp16(Attention):
    def products(self, c):
        products = super().products(c)
        return torch.where(products.abs() > 65504, products * INF, products) if c.dtype == torch.float16 else products


@fault("numerics")
class scores_are_rounded(Attention):
    def products(self, c):
        return super().products(c).to(c.dtype).float()


@fault("numerics", where=in_dtype("bf16"))
class bf16_values_pass_through_fp16(Attention):
    def mix(self, c, weights):
        return weights @ (c.v.half().float() if c.dtype == torch.bfloat16 else c.v)


@fault("numerics", where=in_dtype("fp32"))
class fp32_weights_are_rounded_to_fp16(Attention):
    def mix(self, c, weights):
        return (weights.half().float() if c.dtype == torch.float32 else weights) @ c.v


@fault("numerics")
class small_weights_are_flushed(Attention):
    def exp(self, c, shifted):
        return shifted.exp() * (shifted > -12)


@fault("numerics")
class sum_gets_an_epsilon(Attention):
    def total(self, c, weights, peak):
        total = super().total(c, weights, peak)
        return total + 1e-4 * (total > 0)


@fault("numerics", where=keys_over(1024))
class row_sum_has_16_bits(Attention):
    def total(self, c, weights, peak):
        total = super().total(c, weights[..., :0], peak)
        for tile in weights.split(64, -1):
            total = (total + tile.sum(-1, keepdim=True)).to(c.dtype).float()
        return total


@fault("numerics", where=keys_over(1024))
class accumulator_has_16_bits(Attention):
    def mix(self, c, weights):
        out = 0
        for tile, values in zip(weights.split(64, -1), c.v.split(64, -2), strict=True):
            out = (out + tile @ values).to(c.dtype).float()
        return out


@fault("numerics", where=in_dtype("bf16"))
class weights_are_truncated(Attention):
    def mix(self, c, weights):
        return (truncated(weights) if c.dtype == torch.bfloat16 else weights) @ c.v


@fault("numerics", where=in_dtype("bf16"))
class output_is_truncated(Attention):
    def write(self, c, out):
        return super().write(c, truncated(out) if c.dtype == torch.bfloat16 else out)
