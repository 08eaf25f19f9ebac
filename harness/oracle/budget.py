"""How much error honest rounding can cause in each element of the output and the LSE. See docs/verdict.md."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench.oracle.blocks import Block
from attnbench.oracle.exact import Forward
from attnbench.oracle.rounding import FP32_EPSILON, Rounding
from attnbench.oracle.ties import copies, tied_weights

# Above this error in a score, the exponential is no longer linear in it.
_LINEAR_UP_TO = 0.05


@dataclass(frozen=True)
class Estimate:
    """Exact values, and the two parts of their budget."""

    exact: Tensor
    # The error from roundings that are as likely to go up as down.
    noise: Tensor
    # The error from roundings that may all go the same way.
    systematic: Tensor

    @property
    def budget(self) -> Tensor:
        return self.noise + self.systematic


@dataclass(frozen=True)
class ForwardBudget:
    out: Estimate
    lse: Estimate
    # The error that each weight inherits from its score.
    shift: Tensor
    # The square root of the number of weights that round as this one does.
    tied: Tensor
    # The error of each weight, widened by `tied` so that all can be treated as independent.
    spread: Tensor
    product_error: Tensor


def narrowed(part: Tensor, whole: Tensor, rounding: Rounding) -> Tensor:
    """The squares of the magnitudes that the rounding errors of `part` of an input are relative to."""
    if not rounding.operand_floor:
        return part.square()
    return part.abs().clamp_(min=whole.abs().max().double() * rounding.operand_floor).square_()


def dot_error(
    left: Tensor, right_abs: Tensor, wholes: tuple[Tensor, Tensor], scale: float, exact: Tensor, rounding: Rounding
) -> Tensor:
    """The error of `exact`, which is scale * left @ right^T. `wholes` are the inputs that those are parts of."""
    error = (left.abs() * (abs(scale) * rounding.of_dot(left.shape[-1]))) @ right_abs.mT
    # Narrowing rounds both factors of each term. Eager attention may scale one of them in its own dtype.
    if unit := rounding.operand + rounding.score:
        terms = narrowed(left, wholes[0], rounding) @ narrowed(right_abs, wholes[1], rounding).mT
        error.add_(terms.sqrt_(), alpha=(unit + rounding.operand) * abs(scale)).add_(exact.abs(), alpha=unit)
    # Model code stores the product and then its scaled value. A power of two scales without rounding.
    if rounding.score and abs(math.frexp(scale)[0]) != 0.5:
        error.add_(exact.abs(), alpha=rounding.score)
    return error


def underflow(matrix: Tensor, step: Tensor | float, operand: Tensor) -> Tensor:
    """What rounding `matrix` to multiples of `step` can do to matrix @ operand, beyond independent noise."""
    size = matrix.abs()
    flushed = size.masked_fill_(size > 2 * step, 0) @ operand.abs()
    return flushed.add_((matrix.clamp(-step, step) @ operand).abs_(), alpha=0.5)  # type: ignore[arg-type]


def forward_budget(block: Block, exact: Forward, rounding: Rounding) -> ForwardBudget:
    heads, weights, values = block.heads, exact.weights, block.heads.values
    k_abs, scale = heads.k_abs[:, block.keys], heads.problem.softmax_scale
    product_error = dot_error(block.q, k_abs, (values.q, heads.for_scale("k")), scale, exact.products, rounding)
    shift, lse_shift = _weight_shift(exact, score_error(block, exact, product_error, rounding))
    tied = tied_weights(exact.neg_log_weights, rounding.weight).sqrt_()
    step = rounding.weight_tiny * largest_weight(exact, rounding) if rounding.underflows else None
    spread = _weight_error(weights, shift, step, rounding).mul_(tied)
    if exact.addend is not None:
        # Copies of a key share the error of their product, though a bias sets their scores apart.
        spread = spread.maximum(shift * copies(block.k).sqrt_()[:, None])
    variance = spread.square()

    # The relative error that the sum of the weights has if all of theirs go one way.
    sum_error, lse_size = shift.sum(-1, keepdim=True), exact.lse.abs().nan_to_num_(posinf=0.0)
    if exact.sink_weight is not None:
        sum_error += exact.sink_weight * rounding.lse * (lse_size + 1)
    if step is not None:
        subnormal = weights <= step / (2 * rounding.weight)
        sum_error += weights.clamp(max=step).mul_(subnormal).sum(-1, keepdim=True)
    # The sum may be one of rounded weights, from an exponential that is good to a sixteenth of their rounding.
    lse_noise = variance.sum(-1, keepdim=True).sqrt_().add_(lse_size, alpha=rounding.lse)
    lse_floor = rounding.of_sum(block.width) + rounding.weight / 16 + rounding.operand + rounding.score
    lse = Estimate(exact.lse, lse_noise, sum_error + lse_shift + lse_floor)
    out = _output(block, exact, variance, sum_error, step, rounding)
    return ForwardBudget(out, lse, shift, tied, spread, product_error)


def _weight_error(weights: Tensor, shift: Tensor, step: Tensor | None, rounding: Rounding) -> Tensor:
    error = torch.add(shift, weights, alpha=rounding.weight)
    if step is None:
        return error
    if rounding.weight > rounding.result:
        return error.add_(weights.minimum(step / 2))
    # An fp16 kernel may divide by the sum before it rounds, which makes the steps coarser.
    return error.add_(weights.clamp(max=rounding.weight_tiny / 2))


def _output(
    block: Block, exact: Forward, variance: Tensor, sum_error: Tensor, step: Tensor | None, rounding: Rounding
) -> Estimate:
    heads, size, used = block.heads, exact.out.abs(), exact.as_if_kept(exact.weights)
    noise = (exact.as_if_kept(exact.as_if_kept(variance)) @ heads.v_squared[:, block.keys]).sqrt_()
    noise.add_(size, alpha=2 * rounding.result)
    systematic = (used @ heads.v_abs[:, block.keys]).mul_(rounding.of_sum(block.width))
    bias = rounding.narrowing_bias + rounding.bias_of_sum(block.width)
    systematic.addcmul_(size, sum_error + bias).add_(rounding.result_tiny)
    if rounding.operand:
        v_error = narrowed(block.v, heads.for_scale("v"), rounding) * copies(block.v)[..., None]
        noise.add_((used.square() @ v_error).sqrt_(), alpha=rounding.operand)
    if step is not None:
        systematic += underflow(used, step, block.v)
    return Estimate(exact.out, noise, systematic)


def score_error(block: Block, exact: Forward, product_error: Tensor, rounding: Rounding) -> Tensor:
    error = product_error
    for option in block.heads.options:
        error = option.score_error(block, exact, error, rounding)
    if exact.addend is not None:
        size = exact.addend.abs().nan_to_num_(posinf=0.0) + exact.capped.abs().nan_to_num_(posinf=0.0)
        # A kernel that stores its scores rounds them again after each addition.
        additions = sum(option.adds_to_scores for option in block.heads.options)
        error = torch.add(error, size, alpha=FP32_EPSILON + rounding.score * max(1, additions))
    return error


def _weight_shift(exact: Forward, of_score: Tensor) -> tuple[Tensor, Tensor | float]:
    """How far each weight may move, and how much further than their sum says the LSE may."""
    shift = torch.add(of_score, exact.neg_log_weights, alpha=FP32_EPSILON).mul_(exact.weights)
    if of_score.max().item() <= _LINEAR_UP_TO:
        return shift, 0.0
    # A key gains on the others by its own error and theirs, and no weight moves by more than 1.
    gain = of_score + shift.sum(-1, keepdim=True)
    beyond_linear = (gain - exact.neg_log_weights).exp_() - exact.weights * (1 + gain)
    lse_shift = (of_score - exact.neg_log_weights).logsumexp(-1, keepdim=True).clamp_(min=0)
    return shift.add_(beyond_linear.clamp_(min=0)).clamp_(max=1), lse_shift


def largest_weight(exact: Forward, rounding: Rounding) -> Tensor:
    """The exact weight that the kernel holds as 1 when it rounds the weights."""
    if rounding.normalised:
        return torch.ones_like(exact.lse)
    largest = exact.weights.amax(-1, keepdim=True)
    return largest if exact.sink_weight is None else largest.maximum(exact.sink_weight)
