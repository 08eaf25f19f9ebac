"""The exact gradients and their budgets. See docs/verdict.md."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from attnbench.oracle.blocks import Block
from attnbench.oracle.budget import Estimate, ForwardBudget, dot_error, narrowed, underflow
from attnbench.oracle.exact import Backward, Forward
from attnbench.oracle.rounding import Rounding

_FP32_SMALLEST_NORMAL = 2.0**-126
# With lazy rescaling the running maximum may lag by 8, and a tile holds many keys, so this allows e^12.
_LONGEST_LAG = math.exp(12)
# The largest single weight of a kernel that rescales lazily in fp16.
_LAGGING_WEIGHT = 2.0**8
# Widens the error that passes through a row's maximum: it is a single draw, but the limit on a row's RMS assumes many.
_MAX_PATH_FACTOR = 2.0


@dataclass(frozen=True)
class Sum:
    """A sum over query rows, to which each block adds a part."""

    exact: Tensor
    variance: Tensor
    systematic: Tensor

    @classmethod
    def zeros(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        return cls(*torch.zeros((3, *shape), dtype=torch.float64, device=device))

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.exact, self.variance, self.systematic

    def estimate(self, rounding: Rounding, scale: float = 1.0, terms: int = 0) -> Estimate:
        """The sum times `scale`, rounded to the result's dtype. Tensor cores add `terms` of its terms."""
        exact = self.exact * scale
        size = exact.abs()
        noise = self.variance.sqrt().mul_(abs(scale)).add_(size, alpha=2 * rounding.result)
        systematic = (self.systematic * abs(scale)).add_(rounding.result_tiny * max(1.0, abs(scale)))
        return Estimate(
            exact, noise, systematic.add_(size, alpha=rounding.narrowing_bias + rounding.bias_of_sum(terms))
        )


class GradientBudget:
    """One block's part in each gradient. Those of Q and K leave out the softmax scale."""

    def __init__(
        self, block: Block, exact: Forward, budget: ForwardBudget, grad: Backward, out: Tensor, rounding: Rounding
    ) -> None:
        self.block, self.exact, self.budget, self.grad, self.rounding = block, exact, budget, grad, rounding
        weights, unit = exact.weights, rounding.weight
        values, v_abs = block.heads.values, block.heads.v_abs[:, block.keys]
        assert values.dout is not None
        self.inputs = {"q": values.q, "k": values.k, "dout": values.dout}
        dweights_error = dot_error(grad.dout, v_abs, (values.dout, values.v), 1.0, grad.dweights, rounding)
        dweights_error = exact.as_if_kept(dweights_error).mul_(weights)
        # A row's exact score gradients sum to 0. This is the typical sum of the rounded ones.
        self.row_sum_error = torch.linalg.vector_norm(budget.spread * grad.dweights, dim=-1, keepdim=True)
        self.delta_error = self._delta_error(out) + dweights_error.sum(-1, keepdim=True)
        # The backward pass recomputes the weights from the LSE, so its error scales a whole row.
        self.row_error = budget.lse.budget.clamp(max=1)

        self.sensitivity = (grad.dweights - grad.delta).abs_().add_(self.delta_error)
        if block.heads.problem.dropout:
            self.sensitivity += exact.as_if_kept((grad.dout @ block.v.mT).abs_())
        self.weight_error = weights.clamp(max=max(_FP32_SMALLEST_NORMAL, self._tiny / 2)).add_(budget.shift)
        self.weight_error.add_(weights, alpha=unit)
        # Autograd rounds dO @ V^T before it subtracts delta.
        error = dweights_error.addcmul_(self.weight_error, self.sensitivity).addcmul_(weights, unit * grad.delta.abs())
        self.step: Tensor | None = None
        if rounding.underflows:
            # Score gradients may be scaled before they are rounded.
            coarsest = self._tiny / min(abs(block.heads.problem.softmax_scale) or 1.0, 1.0)
            error += (weights * self.sensitivity).clamp_(max=coarsest / 2)
            self.step = self.sensitivity * self._tiny + coarsest
            if rounding.through_max:
                # Autograd rounds dP / sum, which may be subnormal, and multiplies it by a weight that a lag made large.
                lost = (weights * grad.dweights.abs()).clamp_(max=_LAGGING_WEIGHT * self._tiny / 2)
                error += lost
                self.row_sum_error = self.row_sum_error.hypot(torch.linalg.vector_norm(lost, dim=-1, keepdim=True))
        self.score_error = error
        # Autograd sends that sum to whichever keys held the running maximum, which depends on the tiling.
        self.may_be_max = self._may_be_maximum(weights + budget.shift) if rounding.through_max else None
        self.product_error = self._through_cap(error)
        for option in block.heads.options if grad.cap_slope is not None else ():
            if (slope_error := option.cap_slope_error(self)) is not None:
                self.product_error.addcmul_(slope_error, (weights + budget.shift) * self.sensitivity)

    @property
    def _tiny(self) -> float:
        return self.rounding.weight_tiny if self.rounding.underflows else 0.0

    def _delta_error(self, out: Tensor) -> Tensor:
        """The error of rowsum(dO * O), whether the kernel takes O from its own output or sums P * dP."""
        dout, exact, rounding = self.grad.dout, self.budget.out, self.rounding
        # The output's actual error is known. It is capped, so that a wrong output can't excuse a wrong gradient.
        allowed = 4 * exact.budget
        seen = (dout * (out - exact.exact).nan_to_num_(0.0).clamp_(-allowed, allowed)).sum(-1, keepdim=True).abs_()
        rounded = torch.linalg.vector_norm(dout * exact.exact, dim=-1, keepdim=True) + self.grad.delta.abs()
        systematic = torch.linalg.vector_norm(dout * exact.systematic, dim=-1, keepdim=True)
        return torch.add(seen + self.row_sum_error + systematic, rounded, alpha=rounding.result + rounding.score)

    def _may_be_maximum(self, weights: Tensor) -> Tensor:
        """Return 1 for keys that may hold a lagging maximum, and less for those whose weight is too small to matter."""
        largest = self.exact.weights.amax(-1, keepdim=True)
        return (weights / largest).mul_(_LONGEST_LAG).nan_to_num_(0.0).clamp_(max=1)

    def _through_cap(self, matrix: Tensor) -> Tensor:
        return matrix if self.grad.cap_slope is None else matrix * self.grad.cap_slope

    def row_errors(self) -> Tensor:
        """Errors that a row's score gradients share, but that are independent between rows."""
        shared = (self.sensitivity * self.row_error).hypot_(self.delta_error).mul_(self.exact.weights)
        if self.may_be_max is not None:
            shared.addcmul_(self.may_be_max, self.row_sum_error, value=_MAX_PATH_FACTOR)
        return shared

    def _product(self, matrix: Tensor, variance: Tensor, step: Tensor | float, name: str) -> Sum:
        """`matrix`, whose elements have `variance`, times the block's part of the input `name`."""
        rounding, block = self.rounding, self.block
        operand = {"q": block.q, "k": block.k, "dout": self.grad.dout}[name]
        terms = block.width if name == "k" else block.heads.problem.seq_q
        systematic = (matrix.abs() @ operand.abs()).mul_(rounding.of_sum(terms))
        if rounding.underflows:
            systematic += underflow(matrix, step, operand)
        variance = variance @ operand.square()
        if rounding.operand:
            variance.add_(matrix.square() @ narrowed(operand, self.inputs[name], rounding), alpha=rounding.operand**2)
        return Sum(matrix @ operand, variance, systematic)

    def dq(self) -> Sum:
        block, weights = self.block, self.exact.weights
        variance = (self.product_error * self.budget.tied).square_()
        step = 0.0 if self.step is None else self.step
        part = self._product(self.grad.dproducts, variance, step, "k")
        shared = (self._through_cap(weights) @ block.k).abs_().mul_(self.delta_error)
        shared.addcmul_(part.exact.abs(), self.row_error)
        if self.may_be_max is not None:
            # The 8-norm approximates the largest of the keys that may hold the maximum.
            largest = (self._through_cap(self.may_be_max).pow(8) @ block.k.pow(8)).pow_(1 / 8)
            shared.addcmul_(largest, self.row_sum_error, value=_MAX_PATH_FACTOR)
        return Sum(part.exact, part.variance.sqrt_().add_(shared).square_(), part.systematic)

    def dk(self, aligned: Tensor) -> Sum:
        """`aligned` counts, for each row, the rows whose errors add up with its own instead of cancelling."""
        variance = self._through_cap(self.row_errors()).hypot_(self.product_error).square_().mul_(aligned)
        step = 0.0 if self.step is None else self.step.mT
        return self._product(self.grad.dproducts.mT, variance.mT, step, "q")

    def dv(self, aligned: Tensor) -> Sum:
        exact = self.exact
        variance = exact.as_if_kept(self.weight_error.addcmul(exact.weights, self.row_error)).square_().mul_(aligned)
        return self._product(exact.dropped(exact.weights).mT, variance.mT, self._tiny, "dout")

    def dscores(self, aligned: Tensor) -> Sum:
        """The gradient of anything that is added to the scores."""
        dscores, problem = self.grad.dscores, self.block.heads.problem
        variance = self.row_errors().add_(self.score_error).square_().mul_(aligned)
        systematic = dscores.abs().mul_(self.rounding.of_sum(problem.batch * problem.heads * problem.seq_q))
        if self.step is not None:
            systematic += dscores.abs().minimum(self.step)
        return Sum(dscores, variance, systematic)

    def dextra_logit(self, aligned: Tensor) -> Sum:
        """The gradient of a logit that joins the softmax and has no value."""
        weight, delta, problem = self.exact.sink_weight, self.grad.delta, self.block.heads.problem
        assert weight is not None
        terms = -weight * delta
        # As with a key's weight, a large error in the LSE is not linear, and a weight may underflow.
        weight_error = (weight * self.budget.lse.budget.clamp(max=700).expm1()).clamp_(max=1)
        weight_error += weight * self.rounding.weight + weight.clamp(max=self.rounding.weight_tiny)
        error = weight_error * (delta.abs() + self.delta_error) + weight * self.delta_error
        # The sink may be the row's maximum.
        error += self.row_sum_error * self._may_be_maximum(weight)
        systematic = terms.abs() * self.rounding.of_sum(problem.batch * problem.seq_q)
        return Sum(terms, error.square() * aligned, systematic)
