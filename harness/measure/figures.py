"""What measuring a kernel yields. These are stored, and load no torch. None means not measured."""

import statistics

from attnbench.frozen import Frozen


class Timing(Frozen):
    regime: str
    method: str
    # Raw samples. Within a timing group, block i of every kernel comes from the same round of turns.
    blocks_ms: list[list[float]]
    # False when the kernel had to be timed apart from the rest of its group.
    paired: bool = True
    host_ms: float | None = None
    first_call_ms: float | None = None
    sm_clock_mhz: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    joules: float | None = None

    @property
    def time_ms(self) -> float:
        return statistics.median(sample for block in self.blocks_ms for sample in block)


class Memory(Frozen):
    # Beyond the inputs.
    peak_bytes: int
    method: str


class Counters(Frozen):
    """From hardware counters, for one call."""

    read_bytes: int
    written_bytes: int
    tensor_pipe_share: float | None = None
    method: str


class Ceilings(Frozen):
    """The roofline, as measured on one device."""

    # By dtype.
    matmul_tflops: dict[str, float]
    copy_bytes_per_s: float
    method: str
