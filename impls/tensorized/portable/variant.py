"""The compile-time switches of the kernels on mma.sync."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from attnbench.impls.tensorized.build import config_header
from attnbench.impls.tensorized.features import Features


@dataclass(frozen=True, kw_only=True)
class Variant(Features):
    """One build of the portable kernel. Each field but the architecture becomes a macro, in capitals."""

    package: ClassVar[str] = "attnbench.impls.tensorized.portable"
    main: ClassVar[str] = "portable.cu"
    kernel: ClassVar[str] = "tensorized_portable"

    architecture: str = "sm_80"

    # What it computes.
    dim: int
    """The head dimension, rounded up: the loads pad with zeros."""
    paged: bool = False
    block_in_page: bool = False
    """No block of keys crosses from one page into the next."""

    # How it is tiled.
    row_warps: int = 4
    key_warps: int = 1
    """How many warps take the same rows, each with a share of every block of keys."""
    strips: int = 1
    """How many times 16 rows a warp takes."""
    block_keys: int = 64
    stages: int = 1
    q_in_registers: bool = False
    resident: int = 1
    """How many blocks a multiprocessor must have registers for."""

    # How the softmax is done.
    row_sum: bool = True
    lazy_rescale: bool = True

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    @property
    def tile_rows(self) -> int:
        return 16 * self.strips * self.row_warps

    @property
    def shared_bytes(self) -> int:
        """The layout in cuda/staging.cuh."""
        return 128 * -(-self.dim // 64) * (self.tile_rows + 2 * self.stages * self.block_keys)

    def headers(self) -> dict[str, str]:
        settings = asdict(self) | {"shared_bytes": self.shared_bytes, "polynomial_every": 0}
        del settings["architecture"]
        return {"config.cuh": config_header(settings)}
