"""The compile-time switches of the FP8 kernels."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from attnbench.impls.tensorized.build import config_header
from attnbench.impls.tensorized.features import Features
from attnbench.impls.tensorized.instructions import fp8_header

DIM = 128
"""Narrower heads are padded with zeros."""
BLOCK_ROWS = 128
_KV_STAGES = 4

# As in cuda/blocks.cuh, for BLOCK_ROWS rows and their scales.
QUERY_BLOCK_BYTES = BLOCK_ROWS * (DIM + 4)
KEY_BLOCK_BYTES = BLOCK_ROWS * DIM + 128


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    package: ClassVar[str] = __package__
    main: ClassVar[str] = "quantize.cu"
    kernel: ClassVar[str] = "tensorized_quantize"
    architecture: ClassVar[str] = "sm_90a"
    threads: ClassVar[int] = 4 * BLOCK_ROWS
    shared_bytes: ClassVar[int] = 0

    bf16: bool = True

    def headers(self) -> dict[str, str]:
        return {"config.cuh": config_header(asdict(self))}


@dataclass(frozen=True, kw_only=True)
class Variant(Features):
    """One build of the forward kernel. Each field becomes a macro of the same name, in capitals."""

    package: ClassVar[str] = __package__
    main: ClassVar[str] = "forward_fp8.cu"
    kernel: ClassVar[str] = "tensorized_fp8"
    architecture: ClassVar[str] = "sm_90a"
    threads: ClassVar[int] = 384
    tile_rows: ClassVar[int] = BLOCK_ROWS
    box_rows: ClassVar[None] = None

    q_in_registers: bool = True
    row_sum: bool = True
    """On the tensor cores, from channels of ones beside V."""

    @property
    def shared_bytes(self) -> int:
        """An upper bound on sizeof(Storage), which the kernel asserts."""
        queries, stage, output, rest = 4 * 9, 2 * 17 + 1, 32, 1
        return 1024 * (queries + _KV_STAGES * stage + output + rest)

    def headers(self) -> dict[str, str]:
        tiling = {"dim": DIM, "block_keys": BLOCK_ROWS, "warpgroups": 2, "q_stages": 2, "kv_stages": _KV_STAGES}
        settings = asdict(self) | tiling | {"quantized": True, "staged_output": True, "shared_bytes": self.shared_bytes}
        return {"config.cuh": config_header(settings), "widths.cuh": fp8_header({BLOCK_ROWS, DIM + 8})}
