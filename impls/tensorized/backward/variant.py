"""The compile-time switches of the backward kernels."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from attnbench.impls.tensorized.build import config_header
from attnbench.impls.tensorized.instructions import transposed_header, widths_header

SLOT_ROWS = 128
STRIP_ROWS = 16
PANEL_COLUMNS = 64
_WARPGROUPS = 2


@dataclass(frozen=True, kw_only=True)
class _Common:
    """Each field becomes a macro of the same name, in capitals."""

    package: ClassVar[str] = __package__
    architecture: ClassVar[str] = "sm_90a"

    dim: int
    """The head dimension, rounded up: the copy engine pads with zeros."""
    bf16: bool = True
    packed: bool = False

    @property
    def panels(self) -> int:
        return -(-self.dim // PANEL_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class Rows(_Common):
    """One build of the kernels that run before and after the passes."""

    main: ClassVar[str] = "rows.cu"
    threads: ClassVar[int] = 32 * SLOT_ROWS // STRIP_ROWS
    shared_bytes: ClassVar[int] = 0

    def headers(self) -> dict[str, str]:
        return {"config.cuh": config_header(asdict(self)), "widths.cuh": ""}


@dataclass(frozen=True, kw_only=True)
class Pass(_Common):
    """One build of the kernel that does the products. cuda/backward.cu explains held and passing rows."""

    main: ClassVar[str] = "backward.cu"
    threads: ClassVar[int] = 128 * (_WARPGROUPS + 1)

    # What it computes.
    dq: bool = False
    dk: bool = False
    dv: bool = False
    softcap: bool = False
    alibi: bool = False

    # How it is tiled. `s` is Q or K, and `p` is dO or V.
    block_rows: int = 64
    held_s_stages: int = 1
    held_p_stages: int = 1
    passing_s_stages: int = 2
    passing_p_stages: int = 2
    held_s_register_steps: int = 0
    """How many groups of 16 columns stay in registers."""
    held_p_register_steps: int = 0
    early_pass: bool = False
    """A turn on the tensor cores is passed on before dP is started."""
    staged_sums: bool = False
    """dQ's parts go to the workspace through shared memory and the copy engine, not from registers."""
    staged_output: bool = False

    @property
    def holds_keys(self) -> bool:
        return self.dk or self.dv

    @property
    def fused(self) -> bool:
        return self.dq and self.dk

    @property
    def shared_bytes(self) -> int:
        """An upper bound on sizeof(Storage), which the kernel asserts."""
        held_rows = SLOT_ROWS * (self.held_s_stages + self.held_p_stages * (self.dq or self.dk))
        passing_rows = self.block_rows * (self.passing_s_stages + self.passing_p_stages)
        ds = 2 * 2 * SLOT_ROWS * self.block_rows * self.fused
        staging = 4 * SLOT_ROWS * PANEL_COLUMNS * (self.staged_sums or self.staged_output)
        statistics = 8 * self.block_rows * self.passing_s_stages * self.holds_keys
        return 128 * self.panels * (held_rows + passing_rows) + ds + staging + statistics + 1024

    def headers(self) -> dict[str, str]:
        fixed = {"shared_bytes": self.shared_bytes, "warpgroups": _WARPGROUPS}
        return {
            "config.cuh": config_header(asdict(self) | fixed),
            "widths.cuh": widths_header({self.block_rows, self.dim}, bf16=self.bf16)
            + transposed_header(PANEL_COLUMNS, bf16=self.bf16),
        }
