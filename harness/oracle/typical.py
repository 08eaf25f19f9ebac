"""The size that a row's error typically has, as opposed to the most that it can have. See docs/verdict.md.

The budget must cover the worst element of the worst row, which in a coarse class or a long row is as large as the
output itself. A whole row's or head's error varies far less, so it can be held to a much tighter limit.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnbench.oracle.blocks import Block, Heads
from attnbench.oracle.budget import largest_weight, score_error
from attnbench.oracle.exact import Backward, Forward, Rules
from attnbench.oracle.rounding import FP32_EPSILON, NEGLIGIBLE, Rounding
from attnbench.oracle.ties import alignment, copies, effective_rank, similarity

# The RMS error of rounding to nearest, as a share of the unit roundoff, over evenly spread exponents.
_RMS = 0.425
# An 8-bit integer's RMS error is that of an e4m3 number of this share of the largest value.
_INT8_FLOOR = 1 / 12
# With fewer keys than this, the budget of the `fused` class is tight enough by itself.
_LONG_ROW = 2048
# A kernel's partial sums are taken to be no larger than if it cut the keys into this many runs.
_RUNS = 8
# Truncation makes a number smaller by this share of its last place, on average.
_TRUNCATION_BIAS = 0.36
# A backward pass in FP8 scales its largest weight to at least this.
_SCALED_TOP = 128
# Random vectors have an alignment of about 1.
_MOST_ALIGNMENT = 4
# A bias may be this many times the unit roundoff times the `similarity` of the numbers, and is at most the unit.
_BIAS_MARGIN = 1.5


@dataclass(frozen=True)
class TypicalError:
    """Each field is (heads, rows, 1)."""

    # The row's error as a multiple of its typical size. It is NaN where the scores' errors are too large to tell.
    ratio: Tensor
    # How many independent errors the row holds, and at most how many rows have errors independent of each other.
    in_row: Tensor
    in_head: Tensor


def is_needed(rounding: Rounding, keys: int) -> bool:
    return bool(rounding.operand or rounding.score or rounding.weight > rounding.result or keys >= _LONG_ROW)


class TypicalModel:
    """Holds what the blocks of some heads share."""

    def __init__(self, heads: Heads, rounding: Rounding, v_rank: Tensor) -> None:
        self.rounding, self.v_rank = rounding, v_rank
        # The RMS error of each score of the block that was last compared. It is NaN in rows that aren't tested.
        self.of_score = v_rank.new_empty(0)
        # Truncation has the noise of rounding to nearest with half the unit. Its bias is allowed for separately.
        share = _RMS / 2 if rounding.truncates else _RMS
        self.operand, self.weight, self.score = share * rounding.operand, share * rounding.weight, _RMS * rounding.score
        self.q_rank = effective_rank(heads.whole(heads.values.q, heads.head, heads.q_len))
        self.v_squared = heads.v_squared * copies(heads.v)[..., None]
        if rounding.operand_floor:
            self.k_alike, self.v_alike = (
                similarity(x.flatten(1)[:, None], rounding.operand) for x in (heads.k, heads.v)
            )
        if rounding.operand or rounding.score:
            self.k_squared = self.squares(heads.k, heads.for_scale("k"))
            self.v_operand = self.squares(heads.v, heads.for_scale("v")) * copies(heads.v)[..., None]
            count = heads.k_len.clamp(min=1)[..., None]
            k_sum, v_sum = heads.k.sum(1, keepdim=True), heads.v.sum(1, keepdim=True)
            self.covariance_squared = ((heads.k.mT @ heads.v - k_sum.mT @ v_sum / count) / count).square_()

    def squares(self, part: Tensor, whole: Tensor) -> Tensor:
        """The squares of the magnitudes that the errors of `part` of an input are relative to."""
        if not self.rounding.operand_floor:
            return part.square()
        return part.abs().clamp_(min=whole.abs().max().double() * _INT8_FLOOR).square_()

    def compare(
        self, block: Block, exact: Forward, tied: Tensor, out: Tensor, lse: Tensor | None
    ) -> dict[str, TypicalError]:
        """`tied` is the budget's: the square root of the number of weights that round as each one does."""
        rounding, weights = self.rounding, exact.weights
        of_score, through_q = self._score_noise(block, exact)
        # A sink may leave the keys any share of the weight.
        of_keys = weights.sum(-1, keepdim=True)
        # Beyond this, the exponential magnifies the errors that are unlucky, and no typical size describes them.
        is_linear = (4 * of_score - exact.neg_log_weights).exp_().sum(-1, keepdim=True) < 2.5 * of_keys
        # A hypothesis may rescale the rows through `kept`, which this model leaves out.
        is_linear &= exact.kept is None
        self.of_score = of_score.masked_fill(~is_linear, math.nan)
        variance = (of_score.square() + self.weight**2).mul_(weights.square())
        subnormal = torch.zeros_like(weights)
        if rounding.underflows:
            # An fp16 kernel may divide by the sum before it rounds, as in the budget.
            step = rounding.weight_tiny * (largest_weight(exact, rounding) if rounding.weight > rounding.result else 1)
            subnormal = weights.clamp(max=step / 2).masked_fill_(weights > step / rounding.weight, 0)
            variance.addcmul_(subnormal, subnormal, value=1 / 3)
        expected = self._variance_of_output(block, exact, variance) + through_q + (subnormal @ block.v).square_()

        in_underflow, in_scores = subnormal.sum(-1, keepdim=True), (weights * of_score).sum(-1, keepdim=True)
        in_sum = in_underflow + in_scores + self.weight
        of_output, of_scores = self._biases(block, exact, tied, in_scores / of_keys.clamp(min=NEGLIGIBLE))
        gain = of_output + in_underflow + rounding.result + rounding.of_sum(block.width)
        gain += rounding.bias_of_sum(block.width)
        slope = Rules().cap_slope(block, exact.capped)
        by_score = weights * (exact.products if slope is None else exact.products * slope)
        mean_score = by_score.sum(-1, keepdim=True)
        with_scale = by_score @ block.v - mean_score * exact.out
        error = _without((out - exact.out).nan_to_num_(0.0, 0.0, 0.0), exact.out, gain, with_scale, of_scores)

        ratio = (error.square().sum(-1, keepdim=True) / expected.sum(-1, keepdim=True)).sqrt_()
        keys = (variance.sum(-1, keepdim=True).square() / variance.square().sum(-1, keepdim=True)).nan_to_num_(1.0, 1.0)
        in_row, in_head = keys.minimum(self.v_rank[..., None]), self.q_rank[..., None].expand_as(keys)
        found = {"out": TypicalError(ratio.masked_fill_(~is_linear, math.nan), in_row, in_head)}
        if lse is not None and rounding.weight > math.sqrt(rounding.result) / 2:
            size = in_sum.hypot(1.5 * self.operand * mean_score) + rounding.lse * exact.lse.abs()
            ratio = ((lse - exact.lse).abs_() / size).masked_fill_(~is_linear, math.nan)
            found["lse"] = TypicalError(ratio, torch.ones_like(keys), torch.ones_like(keys))
        return found

    def _biases(self, block: Block, exact: Forward, tied: Tensor, in_scores: Tensor) -> tuple[Tensor, Tensor]:
        """The most that biased rounding can scale the output by, through V and the weights, and the scores by."""
        rounding = self.rounding
        if not rounding.operand_floor:
            return in_scores + self.weight + rounding.operand, torch.full_like(in_scores, 2 * rounding.operand)
        # FP8's whole units would excuse an error of a fifth. Rounding to nearest is biased only on similar numbers.
        of_weights = torch.linalg.vector_norm(exact.weights * tied, dim=-1, keepdim=True)
        alike = (of_weights, self.v_alike, self.k_alike, similarity(block.q, rounding.operand))
        weights, v, k, q = (rounding.operand * (_BIAS_MARGIN * share).clamp(max=1) for share in alike)
        # An error common to a row's scores cancels, unless a sink has some of the weight.
        return weights + v + (0 if exact.sink_weight is None else in_scores), q + k

    def _score_noise(self, block: Block, exact: Forward) -> tuple[Tensor, Tensor | float]:
        """Each score's RMS error, and the output's variance from Q's errors where V is correlated with K."""
        heads, rounding, scale = block.heads, self.rounding, abs(block.heads.problem.softmax_scale)
        noise = (block.q.abs() * (scale * _RMS * rounding.of_dot(block.q.shape[-1]))) @ heads.k_abs[:, block.keys].mT
        through_q: Tensor | float = 0.0
        if unit := math.hypot(self.operand, self.score) * scale:
            q_squared, k_squared = self.squares(block.q, heads.values.q), self.k_squared[:, block.keys]
            terms = q_squared @ k_squared.mT
            if rounding.operand_floor:
                # A kernel may rotate Q and K first, which spreads every channel's error over all of them.
                terms = terms.maximum(q_squared.mean(-1, keepdim=True) * k_squared.sum(-1)[:, None])
            terms.mul_(unit**2 + (self.operand * scale) ** 2).add_(exact.products.square(), alpha=2 * self.score**2)
            noise = noise.hypot_(terms.sqrt_())
            through_q = (q_squared @ self.covariance_squared).mul_(unit**2)
        typical = replace(rounding, score=self.score, tanh=_RMS * rounding.tanh)
        of_products, noise = noise, score_error(block, exact, noise, typical)
        if heads.problem.softcap or heads.problem.score_mod:
            # An unlucky error can carry a product from a flat part of the function to a steep one.
            noise = noise.maximum(score_error(block, exact, 4 * of_products, typical) / 4)
        return noise.add_(exact.neg_log_weights.clamp(max=1e3), alpha=FP32_EPSILON), through_q

    def _variance_of_output(self, block: Block, exact: Forward, of_weights: Tensor) -> Tensor:
        rounding, weights, v_squared = self.rounding, exact.weights, self.v_squared[:, block.keys]
        squares, size = weights.square(), exact.out.abs()
        variance = (of_weights @ v_squared).addcmul_(of_weights.sum(-1, keepdim=True), size.square())
        if rounding.operand:
            variance.add_(squares @ self.v_operand[:, block.keys], alpha=self.operand**2)
        # The part of the output that is no accident of sampling comes from similar values, which may round alike.
        by_chance = (squares @ v_squared).sqrt_()
        variance.add_((size - 3 * by_chance).clamp_(min=0).square_(), alpha=self.operand**2 + self.weight**2)
        variance += (size * (_RMS * rounding.result) + rounding.result_tiny).square_()

        runs = zip(weights.chunk(_RUNS, -1), block.v.chunk(_RUNS, -2), strict=True)
        partial_sums = torch.stack([(part @ values).abs_() for part, values in runs]).sum(0)
        # Tensor cores truncate every sum. Elsewhere, a sum's errors add up only if its terms have one sign.
        biased = partial_sums / 4 if weights.is_cuda else (partial_sums - 6 * by_chance).clamp_(min=0)
        unbiased = FP32_EPSILON * math.sqrt(block.width)
        of_sum = (weights @ block.heads.v_abs[:, block.keys]).mul_(FP32_EPSILON).add_(partial_sums, alpha=unbiased)
        return variance.add_(of_sum.add_(biased, alpha=rounding.of_sum(block.width) - unbiased).square_())


class TypicalGradients:
    """The same for dQ, dK and dV, in the classes that round their operands.

    It covers heads whose inputs have no common direction. In others, errors add up in ways that only the budget covers.
    """

    def __init__(self, heads: Heads, model: TypicalModel) -> None:
        self.model, values = model, heads.values
        assert values.dout is not None
        self.dout = values.dout
        inputs = (heads.k, heads.v, *(heads.whole(tensor, heads.head, heads.q_len) for tensor in (values.q, self.dout)))
        covered = torch.stack([alignment(tensor).mean(-1) for tensor in inputs]).amax(0) < _MOST_ALIGNMENT
        self.untested = torch.where(covered, 0.0, math.nan)[:, None, None]
        self.variance = {"dk": torch.zeros_like(heads.k), "dv": torch.zeros_like(heads.v)}
        self.independent = (model.q_rank * model.v_rank)[..., None]
        # With one scale for a whole tensor, the weights and the score gradients underflow below these.
        self.weight_step = model.rounding.weight_tiny / _SCALED_TOP
        largest = self.dout.abs().max().double() * values.v.abs().max().double()
        self.score_step = self.weight_step * largest * math.sqrt(heads.problem.value_dim) / 4

    def add(self, block: Block, exact: Forward, grad: Backward, out: Tensor) -> Tensor:
        """Add a block's part to the variances of dK and dV, and return the RMS error of its dQ."""
        model, weights, rounding = self.model, exact.weights, self.model.rounding
        scale, dout_squared = block.heads.problem.softmax_scale, model.squares(grad.dout, self.dout)
        # The error of the LSE is common to a row, and the product's other operand is rounded too.
        relative = model.of_score.square() + (weights * model.of_score).sum(-1, keepdim=True).square()
        relative += model.weight**2 + model.operand**2 + self.untested
        if rounding.truncates:
            centred = exact.products - (weights * exact.products).sum(-1, keepdim=True)
            relative.addcmul_(centred, centred, value=(_TRUNCATION_BIAS * 2 * rounding.operand) ** 2)
        of_weights = (relative * weights.square()).add_(weights.clamp(max=self.weight_step / 2).square_())
        self.variance["dv"][:, block.keys] += of_weights.mT @ dout_squared

        of_dweights = (dout_squared @ model.v_operand[:, block.keys].mT).mul_(2 * model.operand**2)
        of_scores = of_weights.mul_((grad.dweights - grad.delta).square_()).addcmul_(weights.square(), of_dweights)
        of_scores += grad.dscores.abs().clamp_(max=self.score_step / 2).square_()
        # Delta inherits the output's error, and misses the errors of dO and V that dO @ V^T has.
        of_delta = (grad.dout * (out - exact.out).nan_to_num_(0.0, 0.0, 0.0)).sum(-1, keepdim=True).square_()
        of_delta += (dout_squared * exact.out.square()).sum(-1, keepdim=True) * (2 * model.operand**2)
        of_delta += (grad.delta * rounding.operand).square_() + (weights.square() * of_dweights).sum(-1, keepdim=True)
        with_delta = of_scores.addcmul(weights.square(), of_delta)
        self.variance["dk"][:, block.keys] += with_delta.mT @ model.squares(block.q, block.heads.values.q) * scale**2
        of_dq = (of_scores @ model.k_squared[:, block.keys]).addcmul_((weights @ block.k).square_(), of_delta)
        return of_dq.sqrt_().mul_(abs(scale))

    def compare(self, got: Tensor, exact: Tensor, noise: Tensor, independent: Tensor) -> TypicalError:
        rounding, size = self.model.rounding, exact.square().sum(-1, keepdim=True)
        limit = torch.full_like(size, 3 * rounding.operand)
        error = _without((got - exact).nan_to_num_(0.0, 0.0, 0.0), exact, limit, exact, torch.zeros_like(limit))
        expected = (
            (noise + rounding.result_tiny).square_().sum(-1, keepdim=True).add_(size, alpha=self.model.operand**2)
        )
        ratio = (error.square().sum(-1, keepdim=True) / expected).sqrt_()
        return TypicalError(ratio, torch.ones_like(ratio), independent.expand_as(ratio))


def _without(error: Tensor, first: Tensor, first_limit: Tensor, second: Tensor, second_limit: Tensor) -> Tensor:
    """Subtract from each row of `error` the multiples of two vectors that fit best, each within its limit."""

    def multiple(vector: Tensor, of: Tensor) -> Tensor:
        return ((vector * of).sum(-1, keepdim=True) / of.square().sum(-1, keepdim=True)).nan_to_num_(0.0, 0.0, 0.0)

    # The two vectors may be nearly parallel, so each multiple is fitted again once the other has been limited.
    b = multiple(error, second - multiple(second, first) * first).clamp_(-second_limit, second_limit)
    a = multiple(error - b * second, first).clamp_(-first_limit, first_limit)
    b = multiple(error - a * first, second).clamp_(-second_limit, second_limit)
    return error - a * first - b * second
