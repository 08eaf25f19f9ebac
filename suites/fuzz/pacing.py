"""Keeps a slow or hanging kernel from using up a search's time."""

import math
import time

from attnbench.cases.case import Case
from attnbench.cases.inputs.names import is_far
from attnbench.cases.problem import Problem
from attnbench.store.records import Result
from attnbench.worker.runner import Runner

# While a hang is being shrunk, this much silence counts as one, or twice the longest answer if that is more.
_SHORTEST_TIMEOUT_S = 5.0
# Cases with this many heads and sequences are first tried at a fraction of their size, to estimate their time.
_MANY_HEADS, _FRACTION = 65536, 128
_MANY_HEADS_LIMIT_S = 5.0


def _fraction_of(problem: Problem) -> Problem:
    batch, heads, kv_heads = (max(1, size // _FRACTION) for size in (problem.batch, problem.heads, problem.kv_heads))
    lengths = {name: own[:batch] for name in ("q_lens", "k_lens") if (own := getattr(problem, name))}
    bias_rows = problem.bias_rows and math.gcd(problem.bias_rows, batch)
    return problem.but(batch=batch, heads=heads - heads % kv_heads, kv_heads=kv_heads, bias_rows=bias_rows, **lengths)


class PacedRunner:
    """A kernel in a worker, as the search's `KernelUnderTest`."""

    def __init__(self, runner: Runner, *, load_s: float) -> None:
        self._runner = runner
        # What was left out.
        self.notes: list[str] = []
        self._longest_s = load_s
        self._takes_many_heads: bool | None = None

    def check(self, case: Case, *, impatient: bool = False, diagnose: bool = False) -> Result:
        worker = self._runner.worker
        timeout_s, began = worker.timeout_s, time.monotonic()
        if impatient:
            worker.timeout_s = min(timeout_s, max(_SHORTEST_TIMEOUT_S, 2 * self._longest_s))
        try:
            result = self._runner.check(case, diagnose=diagnose, shares_device=is_far(case))
        finally:
            worker.timeout_s = timeout_s
        if result.status != "timeout":
            self._longest_s = max(self._longest_s, time.monotonic() - began)
        return result

    def forget(self) -> None:
        self._runner.worker.stop()

    def affords(self, case: Case) -> bool:
        """False for a case that would time out only because the kernel loops over 65,536 heads in Python."""
        problem = case.problem
        if problem.batch * problem.heads < _MANY_HEADS:
            return True
        if self._takes_many_heads is None:
            sample = case.but(problem=_fraction_of(problem), probe=None)
            # The first call may compile.
            if self.check(sample).first_call_ms is None or (spent_ms := self.check(sample).first_call_ms) is None:
                return True
            self._takes_many_heads = spent_ms * _FRACTION < 1000 * _MANY_HEADS_LIMIT_S
            if not self._takes_many_heads:
                self.notes.append("Cases with over 65,535 heads or sequences are left out: the kernel is too slow.")
        return self._takes_many_heads
