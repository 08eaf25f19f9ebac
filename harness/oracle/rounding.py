"""The roundings that an honest kernel of each precision class may make."""

import math
from dataclasses import dataclass, replace
from functools import cache

from attnbench.kernels.declaration import DType, Precision

FP32_EPSILON = 2.0**-23
# Stands in for the smallest subnormal of fp32 and bf16, which kernels may flush along with its neighbours.
NEGLIGIBLE = 2.0**-100

_UNIT: dict[DType, float] = {"fp32": 2.0**-24, "fp16": 2.0**-11, "bf16": 2.0**-8, "fp8": 2.0**-4}
_TINY: dict[DType, float] = {"fp32": NEGLIGIBLE, "fp16": 2.0**-24, "bf16": NEGLIGIBLE, "fp8": 2.0**-9}
# Tensor cores truncate to TF32, so the error reaches a whole last place.
_TF32_UNIT = 2.0**-10
# Hopper's FP8 products keep 13 bits after the point.
_FP8_PRODUCT_EPSILON = 2.0**-13
# The relative error of the tanh.approx instruction, which 16-bit kernels use for softcap.
_FAST_TANH = 2.0**-11


def _truncation(terms: int) -> float:
    """Tensor cores truncate their fp32 sum towards zero once in 16 terms, and so take up to a last place off it."""
    return FP32_EPSILON * terms / 16


@dataclass(frozen=True)
class Rounding:
    """The size of each rounding, or 0 if the class doesn't make it. `*_tiny` are absolute; the rest are relative."""

    result: float
    result_tiny: float
    # Attention weights and score gradients are rounded this much before they enter a matrix product.
    weight: float
    weight_tiny: float
    tanh: float
    # The rounding of one addition inside a dot product.
    product: float = FP32_EPSILON
    lse: float = 2 * FP32_EPSILON
    # The rounding of the scores and of dO @ V^T, if the kernel stores them in the input's dtype.
    score: float = 0.0
    # The rounding of Q, K, V and dO, if the kernel converts them to a narrower type before use.
    operand: float = 0.0
    # With one scale for a whole tensor, values below this share of the largest have the error of that share.
    operand_floor: float = 0.0
    # Whether operands and weights may be truncated instead of rounded to nearest.
    truncates: bool = False
    # Whether weights are divided by their sum before they are rounded, so that they underflow sooner.
    normalised: bool = False
    # Whether gradients come from autograd, which also differentiates the row maximum.
    through_max: bool = False

    @property
    def underflows(self) -> bool:
        return self.weight_tiny > NEGLIGIBLE

    @property
    def must_not_drift(self) -> bool:
        """Whether rounding to nearest in 16 bits is the only visible error, so that errors must average to zero."""
        return self.weight == self.result > FP32_EPSILON and not self.score

    @property
    def narrowing_bias(self) -> float:
        """The relative bias that a result may have when its factors are rounded to a narrower type than it is."""
        return self.weight / 4 + self.operand if self.weight > self.result else 0.0

    @property
    def typical_limit(self) -> float:
        """How many times its typical size the error of a large head may be."""
        # The typical error counts every rounding of the class, so an FP8 kernel stays below 1. With e5m2 it has 1.4.
        if self.operand_floor:
            return 1.2
        if self.operand or self.weight > self.result:
            return 1.5
        # A 16-bit kernel may also round Q after scaling it, and round its partial results before it merges them.
        return 2.5 if self.score or self.result < FP32_EPSILON else 4.5

    def of_sum(self, terms: int) -> float:
        """The error of an fp32 sum, relative to the sum of its terms' magnitudes."""
        truncation = _truncation(terms) if self.result < FP32_EPSILON else 0.0
        return FP32_EPSILON * math.sqrt(terms) + truncation

    def bias_of_sum(self, terms: int) -> float:
        """The relative bias that a long sum gives a 16-bit result. `of_sum` has it for an fp32 result."""
        return 0.0 if self.result < FP32_EPSILON else _truncation(terms)

    def of_dot(self, dim: int) -> float:
        """The error of a dot product over `dim`, relative to the sum of its terms' magnitudes."""
        return self.product * max(1.0, math.sqrt(dim) / 2)


@cache
def rounding_of(dtype: DType, precision: Precision) -> Rounding:
    out: DType = "bf16" if dtype == "fp8" else dtype
    fused = Rounding(
        result=_UNIT[out],
        result_tiny=_TINY[out],
        weight=_UNIT[dtype],
        weight_tiny=_TINY[dtype],
        tanh=2 * FP32_EPSILON if dtype == "fp32" else _FAST_TANH,
        product=_FP8_PRODUCT_EPSILON if dtype == "fp8" else FP32_EPSILON,
    )
    if precision == "eager":
        return replace(fused, score=_UNIT[out], lse=fused.lse + _UNIT[out], normalised=True)
    if precision == "tf32" and dtype == "fp32":
        return replace(fused, weight=_TF32_UNIT, operand=_TF32_UNIT, tanh=_FAST_TANH, truncates=True)
    if precision == "fp8" and dtype != "fp8":
        narrow = rounding_of("fp8", "fused")
        return replace(
            narrow, result=fused.result, result_tiny=fused.result_tiny, operand=narrow.weight, operand_floor=1 / 32
        )
    return fused


def looser_classes(dtype: DType, precision: Precision) -> list[Precision]:
    """The classes that allow more than `precision` does on `dtype`, tightest first."""
    ladder: list[Precision] = ["fused", "tf32" if dtype == "fp32" else "eager"]
    if dtype != "fp8":
        ladder.append("fp8")
    return ladder[ladder.index(precision) + 1 if precision in ladder else 1 :]
