"""The backward pass on Hopper: its compile-time switches, and the tuned choices among them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attnbench.impls.tensorized.common.backward.launches import prepare_passes
from attnbench.impls.tensorized.common.backward.variant import (
    STRIP_ROWS,
    PassVariant,
    RowsVariant,
    choose_tilings,
    features_of,
)
from attnbench.impls.tensorized.common.layouts import Tensors
from attnbench.impls.tensorized.common.request import PORTABLE, Request
from attnbench.impls.tensorized.common.wgmma import PANEL_COLUMNS, count_panels, transposed_header, wgmma_header
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.tensor_map import TensorMap

_WARPGROUPS = 2
FUSED_WIDE_KEYS = 1536
"""Above dim 128, one pass repays its accumulator's traffic only if a query sees this many keys on average."""


@dataclass(frozen=True, kw_only=True)
class BackwardVariant(PassVariant):
    source, entry = "sm90_backward/backward.cu", "tensorized_backward"
    threads = 128 * (_WARPGROUPS + 1)

    # `s` is an operand of the scores (Q or K), and `dp` is one of dP (dO or V).
    resident_s_stages: int = 1
    resident_dp_stages: int = 1
    streamed_s_stages: int = 2
    streamed_dp_stages: int = 2
    resident_s_register_steps: int = 0
    """How many groups of 16 columns stay in registers."""
    resident_dp_register_steps: int = 0
    early_pass: bool = False
    """A warpgroup passes on its turn at the tensor cores before it starts dP."""
    staged_dq: bool = False
    """dQ's parts go to the accumulator through shared memory and TMA, not straight from registers."""
    staged_output: bool = False

    @property
    def wide_helpers(self) -> bool:
        """Whether the consumers can spare registers, with which the helpers keep twice as many loads in flight."""
        crowded = self.softcap or self.alibi or self.dropout or (self.resident_s_register_steps > 2 and self.dim == 128)
        return self.background and self.block_rows == 64 and not crowded

    @property
    def helper_rows(self) -> int:
        return (700 if self.wide_helpers else 1100) // (1 + self.dropout) if self.background else 0

    @property
    def shared_bytes(self) -> int:
        s_rows = self.resident_rows * self.resident_s_stages + self.block_rows * self.streamed_s_stages
        dp_rows = (
            self.resident_rows * self.resident_dp_stages * (self.dq or self.dk)
            + self.block_rows * self.streamed_dp_stages
        )
        operands = 128 * (count_panels(self.dim) * s_rows + count_panels(self.value_dim) * dp_rows)
        ds = 2 * 2 * self.resident_rows * max(self.block_rows, PANEL_COLUMNS) * self.fused
        staging = 4 * self.resident_rows * PANEL_COLUMNS * (self.staged_dq or self.staged_output)
        statistics = 8 * self.block_rows * self.streamed_s_stages * self.keys_resident
        return operands + ds + staging + statistics + 1024

    def macros(self) -> dict[str, int]:
        helpers = {"producer_registers": 40 if self.wide_helpers else 24, "helper_loads": 1 + self.wide_helpers}
        return super().macros() | helpers | {"warpgroups": _WARPGROUPS}

    def generated(self) -> dict[str, str]:
        plain = wgmma_header({self.block_rows, self.dim, self.value_dim}, bf16=self.bf16)
        return {"generated/wgmma.cuh": plain + transposed_header(PANEL_COLUMNS, bf16=self.bf16)}

    def tensor_maps(self, request: Request) -> dict[str, TensorMap]:
        resident, streamed = (("k", "v"), ("q", "dout")) if self.keys_resident else (("q", "dout"), ("k", "v"))
        layouts, maps = request.layouts, {}
        for side, names, rows in (("resident", resident, self.resident_rows), ("streamed", streamed, self.block_rows)):
            maps[f"{side}_s"], maps[f"{side}_dp"] = (TensorMap(name, layouts[name], rows) for name in names)
        if self.staged_output:
            for field, name in (("grad_s_map", resident[0]), ("dv_map", "v")):
                maps[field] = TensorMap(f"d{name}", layouts[name].contiguous(), STRIP_ROWS)
        if self.background:
            maps["out_map"] = TensorMap("out", request.out_layout, self.block_rows)
        return maps


@dataclass(frozen=True, kw_only=True)
class DkDvVariant(BackwardVariant):
    """One warpgroup gives dV and the other dK, of the same keys."""

    source, entry = "sm90_backward/dk_dv.cu", "tensorized_dk_dv"

    dk: bool = True
    dv: bool = True

    @property
    def resident_rows(self) -> int:
        return 64


_DEEP = functools.partial(BackwardVariant, streamed_s_stages=3, streamed_dp_stages=3, early_pass=True)
_ALL = functools.partial(BackwardVariant, dq=True, dk=True, dv=True, early_pass=True, staged_output=True)
_WIDE = functools.partial(_ALL, streamed_s_stages=3, streamed_dp_stages=3, staged_dq=True)
_DK_DV = functools.partial(DkDvVariant, resident_s_register_steps=8, resident_dp_register_steps=8)

# One pass needs the fewest products, five, but dQ's sum has no fixed order. Wider heads leave no registers for it.
_FUSED = (
    _ALL(dim=64, block_rows=128, resident_s_stages=2, resident_dp_stages=2, resident_s_register_steps=4),
    _WIDE(dim=80, resident_s_register_steps=5, resident_dp_register_steps=5),
    _WIDE(dim=96, resident_s_register_steps=6),
    _WIDE(dim=128, resident_s_register_steps=2, staged_dq=False),
    _WIDE(dim=192, narrow_values=128, block_rows=32, streamed_s_stages=4, streamed_dp_stages=4, staged_output=False),
)

# In separate passes, each gradient is summed by one warp, in one order. That takes seven products.
_SEPARATE = (
    (
        _DEEP(dim=64, dk=True, dv=True, block_rows=128, staged_output=True),
        _DEEP(dim=64, dq=True, block_rows=128, resident_s_register_steps=4, staged_output=True),
    ),
    (
        _DEEP(dim=128, dk=True, dv=True, resident_s_register_steps=4, staged_output=True),
        BackwardVariant(dim=128, dq=True, block_rows=128, early_pass=True),
    ),
    (
        _DK_DV(dim=192, narrow_values=128, resident_s_register_steps=12, streamed_s_stages=4, streamed_dp_stages=4),
        _DEEP(dim=192, narrow_values=128, dq=True, resident_s_register_steps=12),
    ),
    (
        _DK_DV(
            dim=192,
            resident_s_register_steps=12,
            resident_dp_register_steps=12,
            streamed_s_stages=4,
            streamed_dp_stages=3,
        ),
        _DEEP(dim=192, dq=True, streamed_dp_stages=2, resident_s_register_steps=8),
    ),
    (
        _DK_DV(dim=256, streamed_s_stages=3),
        BackwardVariant(dim=256, dq=True, streamed_dp_stages=1, early_pass=True),
    ),
)


_CHOICES = (*((fused,) for fused in _FUSED), *_SEPARATE)


def serves(request: Request, gpu: GpuSpec) -> bool:
    return gpu.is_hopper and request.options.impl != PORTABLE


def prepare(request: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    choices = _SEPARATE if request.head_dim > 128 and _keys_seen(request) < FUSED_WIDE_KEYS else _CHOICES
    return prepare_passes(request, gpu, _with_features(choose_tilings(request, choices), **features_of(request)))


def _keys_seen(r: Request) -> int:
    """About the mean over the queries. Packed sequences are taken to have the mean length."""
    queries, keys = (length // (r.batch if r.packed else 1) for length in (r.seq_q, r.seq_k))
    return min(keys, keys - min(queries, keys) // 2 + r.right, r.left + r.right + 1)


def _with_features(tilings: Sequence[BackwardVariant], **features: Any) -> tuple[BackwardVariant, ...]:
    first, *others = (_fit_registers(replace(tiling, **features)) for tiling in tilings)
    # Beside separate passes above dim 128, the work on rows is too small a share to gain from the background.
    return replace(first, background=first.fused or first.dim <= 128), *others


def _fit_registers(variant: BackwardVariant) -> BackwardVariant:
    """Softcap, ALiBi and dropout need the registers that would hold resident rows or a wide block."""
    crowded = variant.softcap or variant.alibi or variant.dropout
    if not crowded or variant.dim > 128:
        return variant
    if variant.dim == 128 and not variant.keys_resident:
        narrow = replace(variant, block_rows=64, streamed_s_stages=3, streamed_dp_stages=3)
        return replace(narrow, resident_s_register_steps=8, resident_dp_register_steps=8)
    variant = replace(variant, resident_s_register_steps=0)
    if variant.dim > 64:
        return replace(variant, staged_dq=variant.fused)
    return replace(variant, early_pass=False, staged_dq=variant.fused, staged_output=variant.fused)


def covering_set() -> list[Variant]:
    """Each pass as it is mostly used, and with the features that need the most registers."""
    loaded = {"bf16": False, "packed": True, "softcap": True, "alibi": True}
    # To save compile time, the tilings of dims 80, 96 and 192 are covered in only one of the two ways.
    usual = [each for tilings in _CHOICES for each in _with_features(tilings) if each.value_dim not in (96, 192)]
    crowded = [each for tilings in _CHOICES for each in _with_features(tilings, **loaded) if each.dim != 80]
    passes = [*usual, *crowded]
    dropping = [each for tilings in (_FUSED[:1], _FUSED[3:4]) for each in _with_features(tilings, dropout=True)]
    return [*passes, *dropping, RowsVariant.beside(passes[0]), RowsVariant.beside(passes[-1])]
