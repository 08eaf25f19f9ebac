"""The compile-time switches of the forward kernel."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from attnbench.impls.tensorized.build import config_header
from attnbench.impls.tensorized.features import Features
from attnbench.impls.tensorized.instructions import widths_header

MAX_SHARED_BYTES = 227 * 1024
PANEL_COLUMNS = 64


@dataclass(frozen=True, kw_only=True)
class Variant(Features):
    """One build of the kernel. Each field becomes a macro of the same name, in capitals."""

    package: ClassVar[str] = __package__
    main: ClassVar[str] = "forward.cu"
    kernel: ClassVar[str] = "tensorized_forward"
    architecture: ClassVar[str] = "sm_90a"

    dim: int
    """The head dimension, rounded up: the copy engine pads with zeros."""

    # How it is tiled.
    warpgroups: int = 2
    block_keys: int = 128
    q_stages: int = 1
    k_stages: int = 2
    v_stages: int = 2
    q_register_steps: int = 0
    """How many of Q's groups of 16 columns stay in registers."""
    early_weights: int = 0
    """How many of a thread's exponentials are taken before the previous product with V has finished."""
    staged_output: bool = True

    # How the softmax is done.
    row_sum: bool = True
    """On the tensor cores, from columns of ones beside V."""
    shift: bool = False
    """The peak is subtracted on the tensor cores, by one more step of the scores' product."""
    lazy_rescale: bool = True
    """Peaks are raised only when a weight overflows."""
    polynomial_every: int = 0
    """Every n-th exponential is a polynomial; 0 for none."""

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def box_rows(self) -> tuple[int, int, int]:
        return 64, self.block_keys, self.block_keys

    @property
    def shared_bytes(self) -> int:
        """An upper bound on sizeof(Storage), which the kernel asserts."""
        panels = -(-self.dim // PANEL_COLUMNS)
        query_rows = 64 * self.warpgroups * (self.q_stages + self.staged_output)
        key_rows = self.block_keys * (self.k_stages + self.v_stages)
        ones_rows = 16
        return 128 * (panels * (query_rows + key_rows) + ones_rows) + 1024

    def headers(self) -> dict[str, str]:
        producer, consumer = {2: (24, 240), 3: (32, 160)}[self.warpgroups]
        derived = {"shared_bytes": self.shared_bytes, "producer_registers": producer, "consumer_registers": consumer}
        widths = {self.block_keys, self.dim, PANEL_COLUMNS + 8, self.dim - PANEL_COLUMNS}
        return {
            "config.cuh": config_header(asdict(self) | derived | {"quantized": False}),
            "widths.cuh": widths_header((width for width in widths if width), bf16=self.bf16),
        }
