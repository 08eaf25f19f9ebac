"""Each kernel's speed against a baseline, and against the best of the others."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from attnbench.reports.speed import speed_of
from attnbench.reports.text import times
from attnbench.reports.workloads import Workload


@dataclass(frozen=True)
class Means:
    """Geometric means of a speed ratio: a row for each kernel, a column for each slice of the workload."""

    # The column of `case_speedups` that is averaged.
    kind: str
    against: str
    ratios: pd.DataFrame
    # The cases that each mean covers.
    counts: pd.DataFrame

    def cell(self, impl: str, part: str) -> str:
        count = int(self.counts[part][impl])
        return f"{times(self.ratios[part][impl])} ({count})" if count else "-"


def case_speedups(workload: Workload) -> pd.DataFrame:
    """A row for each timed result. Above 1 is faster."""
    rows = []
    for case_id in workload.cases:
        timed = workload.fastest_first(case_id)
        baseline = next((entry for entry in timed if entry.impl == workload.baseline), None)
        for entry in timed:
            rivals = (baseline, next((other for other in timed if other is not entry), None))
            ratios = [speed_of(entry, rival).ratio if rival else np.nan for rival in rivals]
            keys = "paged" if entry.case.problem.page_size else "contiguous"
            rows.append((entry, entry.impl, entry.case.problem.head_dim, entry.case.pass_, keys, *ratios))
    return pd.DataFrame(rows, columns=["entry", "impl", "head_dim", "pass", "keys", "vs_baseline", "vs_best"])


def mean_speedups(speedups: pd.DataFrame, workload: Workload) -> list[Means]:
    if speedups["vs_best"].isna().all():
        return []
    parts = {"all": speedups}
    for column, prefix in (("head_dim", "dim "), ("pass", ""), ("keys", "")):
        if speedups[column].nunique() > 1:
            parts |= {f"{prefix}{value}": part for value, part in speedups.groupby(column)}
    tables = []
    for column, against in (("vs_baseline", workload.baseline), ("vs_best", "the best other kernel on each case")):
        if against:
            logs = {name: part[column].map(np.log).groupby(part["impl"]) for name, part in parts.items()}
            ratios = pd.DataFrame({name: np.exp(by_kernel.mean()) for name, by_kernel in logs.items()})
            counts = pd.DataFrame({name: by_kernel.count() for name, by_kernel in logs.items()}).fillna(0)
            # However fast it is elsewhere, a kernel that fails goes last.
            order = sorted(ratios["all"].sort_values(ascending=False).index, key=workload.faults.__contains__)
            tables.append(Means(column, against, ratios.loc[order], counts))
    return tables
