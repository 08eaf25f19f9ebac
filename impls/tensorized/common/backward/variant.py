"""The parameters and the compile-time switches that all backward kernels have."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.params import (
    DIVIDER,
    F32,
    I32,
    I64,
    POINTER,
    STRIDES,
    TENSOR_MAP,
    U32,
    c_struct,
)
from attnbench.impls.tensorized.runtime.tensor_map import TensorMap

STRIP_ROWS = 16
MAPS = ("resident_s", "resident_dp", "streamed_s", "streamed_dp", "grad_s_map", "dv_map", "out_map")
_SCHEDULE = c_struct(
    "Schedule",
    (U32, "blocks numbers paired section_heads last_section first_split most_parts part_by_head"),
    (DIVIDER, "by_section_pieces by_most_parts by_least_part_blocks"),
)
PARAMS = c_struct(
    "Params",
    (TENSOR_MAP, " ".join(MAPS)),
    (POINTER, "grad_s dv dq out dout q_data k_data v_data lse dlse alibi_slopes sinks dropout_seed dsinks"),
    (POINTER, "statistics dq_accum parts split_tiles counters converted progress"),
    (c_struct("SeqInfo", (POINTER, "cu_seqlens"), (I32, "length slots")), "q k"),
    (I64, "dout_batch_step dout_row_step dout_head_step"),
    (STRIDES, "q_strides k_strides v_strides"),
    (I32, "batch heads group head_dim value_dim left right slopes_per_batch grad_heads"),
    (_SCHEDULE, "schedule"),
    (U32, "units prepared_units background_units lookahead_units"),
    (DIVIDER, "by_unit_strips by_head_strips by_heads"),
    (U32, "dropout_threshold"),
    (F32, "keep_rate scale cap grad_s_scale dv_scale"),
)


@dataclass(frozen=True, kw_only=True)
class PassVariant(Variant):
    """One pass of a kernel that does the products. tile.cuh explains resident and streamed rows."""

    params = PARAMS
    persistent: ClassVar[bool] = True

    dim: int
    """The head dimension, rounded up. The loads pad with zeros."""
    narrow_values: int = 0
    """The same for V, if it is narrower."""
    dq: bool = False
    dk: bool = False
    dv: bool = False
    bf16: bool = True
    packed: bool = False
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False

    slot_rows: int = 128
    block_rows: int = 64
    scalar_accum: bool = False
    """dQ's accumulator is ordered by single registers, since only Hopper and later can add four floats at once."""
    background: bool = False
    """Spare warps do the work on single rows: see sm90_backward/background.cuh. Only a first pass may have this."""

    @property
    def value_dim(self) -> int:
        return self.narrow_values or self.dim

    @property
    def resident_rows(self) -> int:
        return self.slot_rows

    @property
    def keys_resident(self) -> bool:
        return self.dk or self.dv

    @property
    def fused(self) -> bool:
        return self.dq and self.dk

    @property
    def helper_rows(self) -> int:
        """The helpers prepare a slot in the time that the products take for this many streamed rows. 0 without any."""
        return 0

    def macros(self) -> dict[str, int]:
        return super().macros() | {"value_dim": self.value_dim, "resident_rows": self.resident_rows}

    def generated(self) -> dict[str, str]:
        return {"generated/wgmma.cuh": ""}

    def tensor_maps(self, request: Request) -> dict[str, TensorMap]:
        return {}


@dataclass(frozen=True, kw_only=True)
class RowsVariant(Variant):
    """The kernels that run before and after the products."""

    source, entry, params = "common/backward/rows.cu", "tensorized_prepare", PARAMS

    dim: int
    value_dim: int
    bf16: bool
    packed: bool
    slot_rows: int
    scalar_accum: bool

    @classmethod
    def beside(cls, variant: PassVariant) -> Self:
        shared = ("architecture", "dim", "value_dim", "bf16", "packed", "slot_rows", "scalar_accum")
        return cls(**{name: getattr(variant, name) for name in shared})

    @property
    def threads(self) -> int:
        return 32 * self.slot_rows // STRIP_ROWS

    def macros(self) -> dict[str, int]:
        return super().macros() | {"resident_rows": self.slot_rows}

    def generated(self) -> dict[str, str]:
        return {"generated/wgmma.cuh": ""}


Pass = TypeVar("Pass", bound=PassVariant)


def choose_tilings(r: Request, choices: Iterable[tuple[Pass, ...]]) -> tuple[Pass, ...]:
    """Returns the first set of passes that can serve the request."""
    # dQ's accumulator takes whole slots, which for short sequences would be mostly padding.
    short = r.seq_q < 64 * (r.batch if r.packed else 1)
    allowed = (passes for passes in choices if not (passes[0].fused and (short or r.options.deterministic)))
    return next(passes for passes in allowed if passes[0].dim >= r.head_dim and passes[0].value_dim >= r.value_dim)


def features_of(r: Request) -> dict[str, Any]:
    softcap, dropout = r.options.softcap > 0, r.options.dropout_p > 0
    return {"bf16": r.bf16, "packed": r.packed, "softcap": softcap, "alibi": r.alibi, "dropout": dropout}
