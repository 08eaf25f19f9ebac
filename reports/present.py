"""From stored runs to results.csv, report.html and the terminal."""

from collections.abc import Sequence
from pathlib import Path

from attnbench.reports.entries import standing_results
from attnbench.reports.files import write_atomically
from attnbench.reports.table import results_frame, to_csv
from attnbench.reports.text import printable
from attnbench.store import Run


def write_files(runs: Sequence[Run], folder: Path) -> None:
    write_atomically(folder / "results.csv", to_csv(results_frame(standing_results(runs))).encode())


def present(runs: Sequence[Run], folder: Path) -> None:
    write_files(runs, folder)
    frame = results_frame(standing_results(runs))
    print(printable(frame[["impl", "seq_k", "status", "time_ms", "tflops", "error_ratio", "reason"]].to_string()))
