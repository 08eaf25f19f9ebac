"""Judge a kernel's results against the oracle's."""

import math

import torch
from torch import Tensor

from attnbench.declaration import Precision
from attnbench.oracle import plan, scan
from attnbench.oracle.examine import GRADIENTS, examine, results_of
from attnbench.oracle.findings import Accuracy, Verdict
from attnbench.oracle.rounding import rounding_of
from attnbench.oracle.tally import Tally
from attnbench.problem import Problem
from attnbench.tensors import Outputs, Values


@torch.no_grad()
def judge(
    problem: Problem,
    values: Values,
    outputs: Outputs,
    *,
    precision: Precision = "fused",
    max_scores: int | None = None,
    diagnose: bool = True,
) -> Verdict:
    results = results_of(outputs)
    gradients = any(name in results for name in GRADIENTS)
    max_scores = max_scores or plan.default_scores(values.q.device.type, gradients)
    selections = plan.select(problem, max_scores, gradients)
    if len(selections) > 1 or selections[0].rows is not None:
        selections = plan.select(problem, max_scores, gradients, scan.suspect_groups(problem, results))
        selections += scan.suspect_rows(problem, values, results)
    tallies = examine(problem, values, results, rounding_of(problem.dtype, precision), selections)
    accuracy = _accuracy(problem, results, tallies)
    wrong = [name for name, tally in tallies.items() if tally.excess > 1]
    if not wrong:
        return Verdict(ok=True, accuracy=accuracy)
    return Verdict(
        ok=False, reason=f"{wrong[0]} is {accuracy.tensors[wrong[0]]:.3g} times its budget", accuracy=accuracy
    )


def _accuracy(problem: Problem, results: dict[str, Tensor], tallies: dict[str, Tally]) -> Accuracy:
    out = tallies["out"].rows
    queries = problem.heads * (sum(problem.q_lens) if problem.q_lens else problem.batch * problem.seq_q)
    ratios = {name: float(tally.rows.error_ratio.max(initial=0)) for name, tally in tallies.items()}
    return Accuracy(
        error_ratio=max(ratios.values()),
        row_ratio=max(float(tally.rows.row_ratio.max(initial=0)) for tally in tallies.values()),
        checked_share=min(1.0, len(out.row) / queries) if queries else 1.0,
        max_abs_error=float(out.max_error.max(initial=0)),
        rmse=math.sqrt(out.squared_error.sum() / max(1, len(out.row) * problem.value_dim)),
        tensors=ratios,
    )
