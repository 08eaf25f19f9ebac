"""What a paged KV cache costs each kernel, where a run holds the same shape both paged and contiguous."""

from attnbench.reports.entries import Entry
from attnbench.reports.series import fills_its_cache, label_of
from attnbench.reports.sheet import Sheet
from attnbench.reports.speed import speed_of
from attnbench.reports.text import figure, length, times
from attnbench.reports.workloads import Workload

_HEADERS = ("kernel", "batch x keys", "page", "contiguous ms", "paged ms", "ratio")
_REMARK = "ratio: paged time over contiguous. The two are different cases, so their timings aren't paired."


def paging_sheets(workload: Workload) -> list[Sheet]:
    """One for each kind of case, whose rows differ in kernel, batch, length and page size."""
    rows: dict[str, list[tuple[str, ...]]] = {}
    for paged in sorted(workload.entries(), key=lambda entry: entry.impl):
        if paged.time_ms and (plain := _contiguous_twin(paged, workload)) and plain.time_ms:
            problem = paged.case.problem
            shape = (f"{problem.batch} x {length(problem.seq_k)}", str(problem.page_size))
            figures = (figure(plain.time_ms), figure(paged.time_ms), times(speed_of(plain, paged).ratio))
            rows.setdefault(label_of(plain.case), []).append((paged.impl, *shape, *figures))
    return [
        Sheet(f"Paged against contiguous: {kind} [{workload.title}]", _HEADERS, own, (_REMARK,))
        for kind, own in rows.items()
    ]


def _contiguous_twin(entry: Entry, workload: Workload) -> Entry | None:
    case = entry.case
    if not (case.problem.page_size and fills_its_cache(case.problem)):
        return None
    twin = case.but(problem=case.problem.but(k_lens=None, page_size=None))
    return workload.cases.get(twin.id, {}).get(entry.impl)
