"""The compile-time switches of the forward kernel, and the tuned choices among them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from attnbench.impls.tensorized.common.features import ForwardFeatures
from attnbench.impls.tensorized.common.request import OPEN, Request
from attnbench.impls.tensorized.common.wgmma import count_panels, forward_widths, wgmma_header
from attnbench.impls.tensorized.runtime.params import F32, I32, POINTER, TENSOR_MAP, U32, c_struct

PARAMS = c_struct(
    "Params",
    (TENSOR_MAP, "q k v o"),
    (POINTER, "out lse alibi_slopes cu_seqlens_q cu_seqlens_k tile_counter"),
    (I32, "batch heads group head_dim seq_q seq_k left right slopes_per_batch section_keys"),
    (F32, "scale cap"),
    (POINTER, "sinks dropout_seed"),
    (I32, "value_dim"),
    (U32, "dropout_threshold"),
    (F32, "keep_rate"),
)


@dataclass(frozen=True, kw_only=True)
class ForwardVariant(ForwardFeatures):
    source, entry, params = "sm90_forward/forward.cu", "tensorized_forward", PARAMS

    dim: int
    """The head dimension, rounded up. TMA pads with zeros."""
    narrow_values: int = 0
    """The same for V, if it is narrower."""

    # How it is tiled.
    warpgroups: int = 2
    block_keys: int = 128
    q_stages: int = 1
    k_stages: int = 2
    v_stages: int = 2
    q_register_steps: int = 0
    """How many of Q's groups of 16 columns stay in registers."""
    early_exps: int = 0
    """How many of a thread's exponentials are taken before the previous product with V has finished."""
    staged_output: bool = True
    """The output leaves through shared memory and TMA, not straight from registers."""
    ones_panel: bool = False
    """The row sum's ones follow each stage of V, which must fill its panels. That takes more shared memory."""

    # How the softmax is done.
    shift: bool = False
    """The row maximum is subtracted on the tensor cores, by one more step of the scores' product."""
    lazy_rescale: bool = True
    """Row maxima are updated only when a weight overflows."""
    checks_by_sum: bool = False
    """An overflow is found by summing the weights on the vector units, and not by their maximum."""
    polynomial_every: int = 0
    """Every n-th exponential is a polynomial; 0 for none."""

    @property
    def value_dim(self) -> int:
        return self.narrow_values or self.dim

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def shared_bytes(self) -> int:
        key_rows = self.tile_rows * self.q_stages + self.block_keys * self.k_stages
        value_rows = self.tile_rows * self.staged_output + self.block_keys * self.v_stages
        ones_rows = 16 + self.block_keys * self.v_stages * self.ones_panel
        return 128 * (count_panels(self.dim) * key_rows + count_panels(self.value_dim) * value_rows + ones_rows) + 1024

    def macros(self) -> dict[str, int]:
        producer, consumer = {2: (24, 240), 3: (32, 160)}[self.warpgroups]
        registers = {"producer_registers": producer, "consumer_registers": consumer}
        return (
            super().macros()
            | registers
            | {"quantized": False, "value_dim": self.value_dim, "ones_panel": self.ones_panel and self.row_sum}
        )

    def generated(self) -> dict[str, str]:
        widths = forward_widths(self.block_keys, self.value_dim, ones_panel=self.ones_panel)
        return {"generated/wgmma.cuh": wgmma_header(widths, bf16=self.bf16)}


_TILINGS = (
    ForwardVariant(dim=64, k_stages=4, v_stages=4, q_register_steps=4, early_exps=64),
    ForwardVariant(dim=80, q_register_steps=5, early_exps=64),
    ForwardVariant(dim=96, q_register_steps=6, early_exps=64),
    ForwardVariant(dim=128, q_register_steps=8, early_exps=48, ones_panel=True),
    ForwardVariant(dim=192, narrow_values=128, q_register_steps=8, staged_output=False),
    ForwardVariant(dim=192, block_keys=96, staged_output=False),
    # Here the row sum costs 1%. It stays because dividing by the rounded weights' sum undoes a stale maximum's error.
    ForwardVariant(dim=256, block_keys=64, q_register_steps=8, k_stages=3, staged_output=False),
)
_LONG_64 = ForwardVariant(dim=64, warpgroups=3, q_stages=2, k_stages=3, v_stages=3, early_exps=8)


def choose_variant(request: Request) -> ForwardVariant:
    tiling = next(each for each in _TILINGS if each.dim >= request.head_dim and each.value_dim >= request.value_dim)
    keys_seen = min(request.seq_q, 2 * (request.left + request.right))
    if tiling.dim == 64 and keys_seen >= (1024 if request.right == OPEN else 2048) and not request.options.dropout_p:
        tiling = _LONG_64
    elif tiling.dim == 64 and request.left < OPEN:
        # Tiles are short, so the next queries must come early. For tiles of two blocks the sum is the quicker check.
        tiling = replace(tiling, q_stages=2, checks_by_sum=request.left + request.right <= tiling.block_keys)
    return _fit_registers(tiling.for_request(request))


def _fit_registers(variant: ForwardVariant) -> ForwardVariant:
    """Registers that would hold Q go to the early exponentials beside a vector sum, and to softcap and ALiBi."""
    if variant.ones_panel and variant.dropout:
        return replace(variant, ones_panel=False, k_stages=3, early_exps=16)
    has_vector_sum = variant.write_lse or variant.checks_by_sum or not variant.row_sum
    if variant.ones_panel and has_vector_sum:
        variant = replace(variant, q_register_steps=4, early_exps=32)
    elif has_vector_sum:
        variant = replace(variant, early_exps=0)  # Here they gain nothing.
    if variant.softcap:
        # Its tanh is work enough to overlap the product with V, and needs more registers than three warpgroups have.
        variant = replace(variant, early_exps=0, warpgroups=min(variant.warpgroups, 2))
    crowded = variant.dim >= 192 and (variant.softcap or variant.alibi)
    return replace(variant, q_register_steps=0) if crowded else variant


_FEATURES = [field.name for field in fields(ForwardFeatures) if field.type is bool and field.name != "dropout"]


def _with_features(tiling: ForwardVariant, present: Iterable[str]) -> ForwardVariant:
    features: dict[str, Any] = dict.fromkeys(_FEATURES, False) | dict.fromkeys(present, True)
    return _fit_registers(replace(tiling, **features))


def covering_set() -> list[ForwardVariant]:
    """Each tiling as it is mostly used, and with the features that need the most registers."""
    mixes = (("bf16", "row_sum"), ("row_sum", "write_lse", "packed", "left_window"), _FEATURES)
    others = [
        *(replace(tiling, row_sum=False) for tiling in (*_TILINGS, _LONG_64) if tiling.dim in (64, 128, 256)),
        replace(_TILINGS[0], row_sum=False, dropout=True, write_lse=True),
        replace(_TILINGS[0], shift=True),
        replace(_TILINGS[0], lazy_rescale=False, polynomial_every=8),
    ]
    return [*(_with_features(tiling, mix) for tiling in (*_TILINGS, _LONG_64) for mix in mixes), *others]


def every_variant() -> list[ForwardVariant]:
    mixes = [mix for size in range(len(_FEATURES) + 1) for mix in itertools.combinations(_FEATURES, size)]
    return [_with_features(tiling, mix) for tiling in (*_TILINGS, _LONG_64) for mix in mixes]
