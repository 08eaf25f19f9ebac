"""The backward pass on mma.sync: its compile-time switches, and the choices among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from attnbench.impls.tensorized.common.backward.launches import prepare_passes
from attnbench.impls.tensorized.common.backward.variant import PassVariant, choose_tilings, features_of
from attnbench.impls.tensorized.common.layouts import Tensors
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.common.wgmma import count_panels
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.gpu import EXAMPLES, RESERVED_BYTES, GpuSpec

SCALAR_ATOMICS = ("sm_80", "sm_86", "sm_87", "sm_88", "sm_89")


@dataclass(frozen=True, kw_only=True)
class PortableBackwardVariant(PassVariant):
    source, entry = "sm80/backward.cu", "tensorized_portable_backward"
    persistent = False

    stages: int = 2
    s_register_steps: int = 0
    """How many groups of 16 columns of the scores' resident operand stay in registers."""
    dp_register_steps: int = 0
    dq_register_steps: int = 0
    """The same for the groups of 16 keys that a warp multiplies dS with."""
    dq_strips: int = 1
    """The height of a warp's part of dQ."""

    @property
    def threads(self) -> int:
        return 2 * self.slot_rows

    @property
    def shared_bytes(self) -> int:
        panels = count_panels(self.dim)
        resident = self.slot_rows * (panels + (panels if self.dq or self.dk else 1) + 2 * self.fused)
        return 128 * resident + self.stages * self.block_rows * (256 * panels + 8) + 256


_TALL = PortableBackwardVariant
_SHORT = functools.partial(PortableBackwardVariant, slot_rows=64, block_rows=32)

# Of each dim's tilings, the first that fits the GPU's shared memory is taken.
_KEYS_AND_VALUES = (
    _TALL(dim=64, s_register_steps=4, dp_register_steps=4, dq_register_steps=6),
    _TALL(dim=96, s_register_steps=6),
    _SHORT(dim=96, s_register_steps=6),
    _TALL(dim=128, s_register_steps=2, dq_strips=2),
    _SHORT(dim=128),
)
_WIDE = (_SHORT(dim=192), _SHORT(dim=192, stages=1), _SHORT(dim=256, stages=1))
_CHOICES = (
    *((replace(each, dq=True, dk=True, dv=True),) for each in _KEYS_AND_VALUES),
    *((replace(each, dk=True, dv=True), replace(each, dq=True)) for each in _KEYS_AND_VALUES),
    *((replace(each, dv=True), replace(each, dk=True), replace(each, dq=True)) for each in _WIDE),
)


def _specialise(tiling: PortableBackwardVariant, gpu: GpuSpec, **features: Any) -> PortableBackwardVariant:
    variant = replace(
        tiling, architecture=gpu.architecture, scalar_accum=gpu.architecture in SCALAR_ATOMICS, **features
    )
    if not (variant.softcap or variant.alibi or variant.dropout):
        return variant
    return replace(variant, dq_register_steps=0, s_register_steps=variant.s_register_steps * (variant.dim == 64))


def prepare(request: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    fit = [each for each in _CHOICES if all(one.shared_bytes + RESERVED_BYTES <= gpu.shared_bytes for one in each)]
    passes = [_specialise(tiling, gpu, **features_of(request)) for tiling in choose_tilings(request, fit)]
    return prepare_passes(request, gpu, passes)


def covering_set() -> list[Variant]:
    """The fused tilings, on an old and a new GPU, and the widest passes with the features that need most registers."""
    usual = [_specialise(each, EXAMPLES["A100"]) for each, *others in _CHOICES if not others]
    loaded = [_specialise(each, EXAMPLES["RTX 5090"], packed=True, softcap=True, alibi=True) for each in _CHOICES[-1]]
    return [*usual, *loaded]
