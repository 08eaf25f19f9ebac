"""The figures that the page's scripts draw from."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from attnbench.measure.traffic import Traffic, modelled_traffic
from attnbench.reports.entries import Entry
from attnbench.reports.report import Report
from attnbench.reports.text import one_line

_COLUMNS = (
    *("impl", "device", "pass", "dtype", "batch", "heads", "kv_heads", "seq_q", "seq_k", "head_dim", "causal"),
    *("options", "inputs", "probe", "status", "reason", "error_ratio", "max_abs_error", "rmse", "regime", "time_ms"),
    *("tflops", "tb_per_s", "peak_memory_bytes", "hbm_bytes", "hbm_min_bytes"),
    *("roofline_share", "tensor_pipe_share", "joules", "host_ms", "first_call_ms", "sm_clock_mhz"),
    *("throttle_reasons", "stale", "case_id", "prepared_time_ms", "prepared_tflops", "copy_share", "checked_rows"),
)


def page_data(report: Report, models: Sequence[Traffic | None]) -> dict[str, Any]:
    entries = report.standing.entries
    series_of = {case_id: place for place, series in enumerate(report.series) for case_id in series.cases}
    columns = {name: report.frame[name].tolist() for name in _COLUMNS}
    columns["hbm_modelled_bytes"] = [model and model.bytes for model in models]
    columns["series"] = [None if entry.is_check else series_of[entry.case_id] for entry in entries]
    for name in ("vs_baseline", "vs_best"):
        ratios = {e: r for c in report.contests for e, r in zip(c.speedups["entry"], c.speedups[name], strict=True)}
        columns[name] = [ratios.get(entry) for entry in entries]
    ceilings = {start.environment.device: start.ceilings for start in report.standing.starts if start.ceilings}
    peaks: dict[str, dict[str, float]] = {}
    for start in report.standing.starts:
        peaks.setdefault(start.environment.device, {}).update(start.ceilings.matmul_tflops if start.ceilings else {})
    return {
        "columns": {name: [_plain(value) for value in values] for name, values in columns.items()},
        "kernels": [one_line(impl) for impl in kernels_of(report)],
        "series": [{"label": one_line(series.label), "decode": series.is_decode} for series in report.series],
        "workloads": [
            {
                "title": one_line(workload.title),
                "device": one_line(workload.device),
                "regime": _plain(workload.regime),
                "baseline": _plain(workload.baseline),
                "peaks": {dtype: _plain(peak) for dtype, peak in peaks[workload.device].items()},
                "bandwidth": _plain(roof.copy_bytes_per_s) if (roof := ceilings.get(workload.device)) else None,
            }
            for workload in (contest.workload for contest in report.contests)
        ],
    }


def traffic_models(report: Report) -> list[Traffic | None]:
    """For each entry that ran on a GPU without counters, its modelled traffic. It stays out of the CSV."""

    def model(entry: Entry) -> Traffic | None:
        if not entry.timing or entry.result.counters or entry.start.environment.device_type != "cuda":
            return None
        info = next((info for info in entry.start.kernels if info.name == entry.impl), None)
        return modelled_traffic(info, entry.case) if info else None

    return [model(entry) for entry in report.standing.entries]


def kernels_of(report: Report) -> list[str]:
    """The kernels that ran, fastest first, so that the closest rivals get the clearest colours."""
    by_speed = [impl for contest in report.contests for means in contest.means[-1:] for impl in means.ratios.index]
    ran = [entry.impl for entry in report.standing.entries if entry.was_attempted and not entry.is_check]
    return list(dict.fromkeys([*by_speed, *ran]))


def _plain(value: Any) -> Any:
    """JSON has no infinity, and a page no use for 17 digits."""
    if isinstance(value, str):
        return one_line(value)
    if isinstance(value, float):
        rounded = float(f"{value:.5g}")
        return rounded if math.isfinite(rounded) else None if math.isnan(rounded) else "inf"
    return None if value is pd.NA else value
