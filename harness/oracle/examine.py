"""Walks over the selected rows in blocks, and gathers the errors of each of a kernel's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnbench.cases.inputs.buffers import send
from attnbench.cases.problem import Problem
from attnbench.cases.tensors import Outputs, Values
from attnbench.errors import UsageError
from attnbench.features import GRADIENT_OPTIONS
from attnbench.features.score_mod import ScoreMod
from attnbench.oracle import exact
from attnbench.oracle.blocks import Block, Heads, Indices, lengths_of, pick
from attnbench.oracle.budget import Estimate, forward_budget
from attnbench.oracle.drift import DRIFT_ROWS
from attnbench.oracle.error_stats import ErrorStats, fetch
from attnbench.oracle.gradient_budget import GradientBudget, Sum
from attnbench.oracle.rounding import Rounding
from attnbench.oracle.sampling import Selection, pieces
from attnbench.oracle.ties import alignment, effective_rank
from attnbench.oracle.typical import TypicalGradients, TypicalModel, is_needed

# The gradients of the options' tensors. Several heads or rows may contribute to each of their elements.
OPTION_GRADIENTS = {f"d{option.keyword}": option for option in GRADIENT_OPTIONS}
# The gradients of all the learned tensors that a score function captures, flattened and joined.
OPTION_GRADIENTS["dcaptured"] = ScoreMod()
GRADIENTS = ("dq", "dk", "dv", *OPTION_GRADIENTS)


def results_of(problem: Problem, values: Values, outputs: Outputs) -> dict[str, Tensor]:
    """Return the tensors to check by name, or raise UsageError if one has the wrong shape."""
    results = {name: tensor for name, tensor in vars(outputs).items() if tensor is not None}
    shapes = {"out": (*values.q.shape[:3], problem.value_dim), "lse": problem.shape_of("bhq")}
    for name in filter(results.__contains__, GRADIENTS):
        if name == "dcaptured":
            shapes[name] = (results[name].numel(),)
            continue
        if (source := getattr(values, name[1:])) is None or values.dout is None:
            raise UsageError(f"{name} can't be checked without {name[1:] if source is None else 'dout'}.")
        shapes[name] = tuple(source.shape)
    for name, tensor in results.items():
        if tensor.shape != shapes[name]:
            raise UsageError(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}.")
    return results


@dataclass(frozen=True)
class Examination:
    """Compares `results` with the attention that `rules` define. Only the first selection may be of whole heads."""

    problem: Problem
    values: Values
    results: dict[str, Tensor]
    rounding: Rounding
    selections: Sequence[Selection]
    rules: exact.Rules = field(default_factory=exact.Rules)
    _stats: dict[str, ErrorStats] = field(default_factory=dict, init=False)

    @cached_property
    def errors(self) -> dict[str, ErrorStats]:
        """The errors of each result that the selections cover."""
        for selection in self.selections:
            self._visit(selection)
        fetch(list(self._stats.values()))
        return self._stats

    @property
    def device(self) -> torch.device:
        return self.values.q.device

    def _stats_of(self, name: str) -> ErrorStats:
        if name not in self._stats:
            rows, result = math.prod(self.problem.shape_of("bhq")), self.results[name]
            drifts = self.rounding.must_not_drift and rows >= DRIFT_ROWS and name in ("out", "dq", "dk", "dv")
            result = result.reshape(self._shape_of(name)) if name in OPTION_GRADIENTS else result
            self._stats[name] = ErrorStats(
                name, result, self.rounding.result if drifts else None, self.rounding.typical_limit
            )
        return self._stats[name]

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """The gradient as it broadcasts to the scores. Rows may share a bias, and captured tensors are one row."""
        size, shape = (
            self.results[name].numel(),
            self.problem.shape_of(OPTION_GRADIENTS[name].gradient_axes(self.problem)),
        )
        return (1, 1, 1, size) if name == "dcaptured" else (size // math.prod(shape[1:]), *shape[1:])

    def _visit(self, selection: Selection) -> None:
        problem, whole = self.problem, selection.rows is None
        by_key = [name for name in ("dk", "dv") if whole and name in self.results]
        shared: dict[str, Sum] = {
            name: Sum.zeros(self._shape_of(name), self.device)
            for name in OPTION_GRADIENTS
            if whole and name in self.results
        }
        # A GQA group may straddle two pieces. This holds the partial sums of its dK and dV meanwhile.
        pending: dict[str, list[Tensor]] = {}
        for numbers, row_blocks in pieces(problem, selection, self.device.type):
            heads = Heads(problem, self.values, numbers)
            sums: dict[str, Sum] = {
                name: Sum.zeros(tuple((heads.k if name == "dk" else heads.v).shape), self.device) for name in by_key
            }
            ranks, aligned = {"out": effective_rank(heads.v)}, None
            if "dq" in self.results:
                ranks["dq"] = effective_rank(heads.k)
            if sums or shared:
                assert self.values.dout is not None
                dout = heads.whole(self.values.dout, heads.head, heads.q_len)
                aligned = alignment(dout)
                ranks["dv"] = effective_rank(dout)
                ranks["dk"] = effective_rank(heads.whole(self.values.q, heads.head, heads.q_len))
            tests_total = "out" in self.results and not problem.dropout and is_needed(self.rounding, problem.seq_k)
            model = TypicalModel(heads, self.rounding, ranks["out"]) if tests_total else None
            narrows = self.rounding.operand and (sums or "dq" in self.results)
            gradients = TypicalGradients(heads, model) if model and narrows else None
            for rows in row_blocks:
                self._visit_block(Block.of(heads, rows), ranks, aligned, sums | shared, model, gradients)
            for name, total in sums.items():
                scale = problem.softmax_scale if name == "dk" else 1.0
                estimate = total.estimate(self.rounding, scale, terms=problem.seq_q * problem.group)
                self._add_groups(name, numbers, estimate, ranks[name], gradients, pending)
        for name, total in shared.items():
            self._add_shared(name, selection.heads, total)

    def _visit_block(
        self,
        block: Block,
        ranks: dict[str, Tensor],
        aligned: Tensor | None,
        sums: dict[str, Sum],
        model: TypicalModel | None,
        gradients: TypicalGradients | None,
    ) -> None:
        heads, results = block.heads, self.results
        place = (heads.numbers, block.rows, block.real)
        forward = exact.forward(block, self.rules)
        budget = forward_budget(block, forward, self.rounding)
        out = block.rows_of(results["out"]) if "out" in results else forward.out
        lse = block.rows_of(results["lse"].mT[..., None]) if "lse" in results else None
        typical = {} if model is None else model.compare(block, forward, budget.tied, out, lse)
        if "out" in results:
            self._stats_of("out").add(*place, out, budget.out, ranks["out"], typical.get("out"))
        if lse is not None:
            self._stats_of("lse").add(*place, lse, budget.lse, typical=typical.get("lse"))
        if not sums and "dq" not in results:
            return
        assert self.values.dout is not None
        backward = exact.backward(block, self.rules, forward, block.rows_of(self.values.dout))
        parts = GradientBudget(block, forward, budget, backward, out, self.rounding)
        dq_noise = gradients.add(block, forward, backward, out) if gradients else None
        if "dq" in results:
            got = block.rows_of(results["dq"])
            estimate = parts.dq().estimate(self.rounding, self.problem.softmax_scale, terms=block.width)
            if gradients and dq_noise is not None:
                typical["dq"] = gradients.compare(got, estimate.exact, dq_noise, gradients.independent)
            self._stats_of("dq").add(*place, got, estimate, ranks["dq"], typical.get("dq"))
        for name, total in sums.items():
            assert aligned is not None
            of_rows = aligned.gather(1, block.rows)[..., None]
            if name in OPTION_GRADIENTS:
                _scatter(block, OPTION_GRADIENTS[name].gradient(parts, of_rows), total)
                continue
            part = parts.dk(of_rows) if name == "dk" else parts.dv(of_rows)
            for into, addend in zip(total.parts, part.parts, strict=True):
                into[:, block.keys] += addend

    def _add_groups(
        self,
        name: str,
        numbers: Indices,
        estimate: Estimate,
        rank: Tensor,
        gradients: TypicalGradients | None,
        pending: dict[str, list[Tensor]],
    ) -> None:
        """Sum dK or dV over query heads, budgets included: a kernel may round each head's part."""
        problem = self.problem
        groups, slots = np.unique(numbers // problem.group, return_inverse=True)
        parts = [estimate.exact, estimate.noise, estimate.systematic, rank / problem.group]
        if gradients:
            parts += [gradients.variance[name].sqrt(), gradients.independent / problem.group]
        if problem.group > 1:
            index = send(torch.from_numpy(slots), self.device)
            parts = [part.new_zeros((len(groups), *part.shape[1:])).index_add_(0, index, part) for part in parts]
            for part, earlier in zip(parts, pending.pop(name, ()), strict=False):
                part[0] += earlier
            if (numbers[-1] + 1) % problem.group:
                pending[name] = [part[-1] for part in parts]
                groups, parts = groups[:-1], [part[:-1] for part in parts]
        if not len(groups):
            return
        sequences, kv_heads = np.divmod(groups, problem.kv_heads)
        arrays = sequences, kv_heads, lengths_of(problem, sequences)[1]
        sequence, kv_head, k_len = (send(torch.from_numpy(array), self.device) for array in arrays)
        keys = torch.arange(problem.seq_k, device=self.device).expand(len(groups), -1)
        got = pick(self.results[name], sequence, slice(None), kv_head)
        typical = gradients.compare(got, parts[0], *parts[4:]) if gradients else None
        self._stats_of(name).add(groups, keys, keys < k_len, got, Estimate(*parts[:3]), parts[3], typical)

    def _add_shared(self, name: str, whole_heads: Indices, total: Sum) -> None:
        """Check those elements of an option's gradient to which only visited heads contribute."""
        problem, estimate = self.problem, total.estimate(self.rounding)
        got, shape = self.results[name].double(), self._shape_of(name)
        visited = np.isin(np.arange(problem.batch * problem.heads), whole_heads)
        visited = visited.reshape(shape[0], -1, problem.heads)
        complete = visited.all((1, 2) if shape[1] == 1 else 1).reshape(-1, 1)
        if not complete.any():
            return
        got, *parts = (part.reshape(-1, *shape[2:]) for part in (got, *vars(estimate).values()))
        rows = torch.arange(shape[2], device=self.device).expand(len(got), -1)
        real = send(torch.from_numpy(complete), self.device).expand_as(rows)
        self._stats_of(name).add(np.arange(len(got)), rows, real, got, Estimate(*parts))


def _scatter(block: Block, part: Sum, total: Sum) -> None:
    """Add a block's part to a gradient that broadcasts to (batch, heads, seq_q, seq_k)."""
    sequence = block.heads.problem.share_of(block.heads.sequence, len(total.exact))
    axes = (sequence[:, None], block.heads.head[:, None], block.rows)
    # The remainder sends every index of a broadcast axis to 0.
    index = tuple(axis % size for axis, size in zip(axes, total.exact.shape, strict=False))
    for into, addend in zip(total.parts, part.parts, strict=True):
        if addend.dim() == 1:
            into += addend
        elif into.shape[-1] == 1:
            into.index_put_(index, addend.sum(-1, keepdim=True), accumulate=True)
        else:
            into[..., block.keys].index_put_(index, addend, accumulate=True)
