"""What the oracle says of a kernel's results. These are stored, and load no torch."""

from pydantic import Field

from attnbench.frozen import Frozen


class Accuracy(Frozen):
    """The worst over all checked tensors."""

    error_ratio: float
    row_ratio: float | None = None
    checked_share: float
    max_abs_error: float
    rmse: float
    # Each checked tensor's own error ratio: out, lse, dq, dk, dv, dbias, dsinks.
    tensors: dict[str, float] = Field(default_factory=dict)


class HeatMap(Frozen):
    """The largest error ratio in each cell of a coarse grid; None where nothing was checked."""

    row_label: str
    column_label: str
    row_starts: list[int]
    column_starts: list[int]
    ratios: list[list[float | None]]


class Diagnosis(Frozen):
    tensor: str
    where: str
    # None when no rival explanation fits.
    cause: str | None = None
    heat_map: HeatMap | None = None


class Verdict(Frozen):
    ok: bool
    # One line for people; empty when ok.
    reason: str = ""
    accuracy: Accuracy | None = None
    diagnosis: Diagnosis | None = None
